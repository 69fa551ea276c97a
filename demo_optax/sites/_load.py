"""A run's weights, from its store alone."""

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _checks, _host
from demo_optax._base._types import ArrayOrShape
from demo_optax.rounds.equations import Shared
from demo_optax.sites import _parts, _runner, _settings, _snapshots, _store, _tx
from demo_optax.sites._follower import Follower
from demo_optax.sites._learner import JaxReader
from demo_optax.sites._store import Location


def _in_float32(leaf: ArrayOrShape) -> jax.Array:
    """A copy. If it holds what a snapshot does, that part is not downloaded."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, jnp.float32, device=leaf.sharding)
    return jnp.array(leaf, jnp.float32)


def load(store: Location, tx: optax.GradientTransformation, params: optax.Params) -> optax.Params:
    """The run's latest shared weights, from its store alone. It only reads.

    Args:
        store: As for `join`.
        tx: The run's optimizer, with which the rounds since the last snapshot are replayed.
        params: Arrays or `jax.ShapeDtypeStruct`s, shaped and sharded as the result should be.

    Returns:
        A tree like `params`, in float32.
    """
    recipe_for = _tx.recipe_of(tx)
    _checks.floating(params)
    objects = _store.Store(_store.connect(store, create=False), _store.Runtime())
    run = _host.lead(lambda: _snapshots.read_run(objects))
    if run is None:
        raise ValueError(f"store {store} holds no run. Give the one that the sites joined.")
    weights = jax.tree.map(_in_float32, params)
    recipe = recipe_for(weights)
    if _settings.differences(settings := _settings.describe(recipe, weights), run):
        recipe = recipe_for(weights, _settings.labels(run, weights))
        settings = _settings.describe(recipe, weights)
    _settings.compare(settings, run)
    outer = jax.tree.map(jnp.array, recipe.outer.init(weights))
    with jax.set_mesh(None):
        programs = _parts.choose(recipe, _tx.whole_tensors(weights), _runner.Runner(), donate=True)
        reader = JaxReader(programs, Shared(weights, outer, jnp.zeros((), jnp.int32)))
        follower = Follower(objects, run, _tx.payload_bytes(recipe, weights), _host.lead)
        follower.reach(reader, lambda: max(0, follower.sealed(0) - recipe.timing.delay), True)
        return reader.shared.weights
