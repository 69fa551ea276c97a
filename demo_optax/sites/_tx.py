"""A site's optimizer, which takes local steps and leaves the rounds to `sync`."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax import hooks
from demo_optax._base import _checks, _trees
from demo_optax._base._types import PyTree, Tree
from demo_optax._layout import _devices, _labels, _shards, _specs
from demo_optax.optimizers import _local_recipe
from demo_optax.optimizers.local_steps import LocalSteps, RecipeFor
from demo_optax.rounds import codec, equations
from demo_optax.rounds.equations import Own, Recipe, Shared
from demo_optax.sites import _format

Splits = dict[_trees.Names, _shards.DimAxes]


class SiteState(NamedTuple):
    """State of `Site.tx`.

    Attributes:
        run: The run's id, or 0 before the first `sync`.
        round: The round that this site is computing.
        steps: Its steps in that round so far.
        applied: How many rounds `shared` holds.
        rounds: How many of those had a site in them.
        contributors: How many sites the last one had.
        lookahead: The share of `progress` that the parameters hold. Once the run's rate is amended,
            it is minus this round's rate, since released checkpoints have no other place for that.
        shared: The shared weights, in float32.
        outer: The state of the shared optimizer.
        progress: What this site has done that is not in the shared weights, sent or not.
        inner: The state of this site's own optimizer.
        outbox: With an overlap, the payload that is on its way, or zeros.
    """

    run: jax.Array
    round: jax.Array
    steps: jax.Array
    applied: jax.Array
    rounds: jax.Array
    contributors: jax.Array
    lookahead: jax.Array
    shared: optax.Params
    outer: optax.OptState
    progress: optax.Updates
    inner: optax.OptState
    outbox: jax.Array


@hooks.metrics.register(SiteState)
def _metrics(state: SiteState) -> dict[str, jax.Array]:
    return {
        "local/progress_norm": jnp.sqrt(_trees.squared_norm(state.progress)),
        "local/rounds": state.rounds,
        "local/contributors": state.contributors,
    }


def views(state: SiteState, lookahead: jax.Array) -> tuple[Own, Shared]:
    own = Own(state.progress, state.inner, lookahead)
    return own, Shared(state.shared, state.outer, state.rounds)


def with_views(state: SiteState, own: Own, shared: Shared) -> SiteState:
    state = state._replace(progress=own.progress, inner=own.inner)
    return state._replace(shared=shared.weights, outer=shared.outer, rounds=shared.rounds)


def whole_tensors(weights: optax.Params) -> _shards.Layout:
    """Tiles cover whole tensors, so that a payload does not depend on a site's sharding."""
    return _shards.Layout(1, _shards.layout(weights, None).splits)


def payload_bytes(recipe: Recipe, weights: optax.Params) -> int:
    return _format.HEADER_BYTES + codec.payload_bytes(recipe.exchange, whole_tensors(weights))


def specs_of(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)


def mesh_of(tree: PyTree) -> jax.sharding.AbstractMesh:
    """The mesh that is set, or else the one that the arrays lie on. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def on_any_mesh(fn: Callable[..., Tree], out_specs: PyTree, *args: PyTree) -> Tree:
    """`fn(*args)`, left to XLA's partitioner even where the axes are Explicit."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next(filter(_specs.explicit_axes, meshes), None)
    if mesh is None:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return _specs.as_auto(fn, mesh, _specs.explicit_axes(mesh), out_specs)(*args)


def recipe_of(tx: optax.GradientTransformation) -> RecipeFor:
    if not isinstance(tx, LocalSteps):
        raise ValueError(
            "tx must be the result of demo_optax.local_demo or local_steps, with nothing around "
            "it. Put chains and wrappers around site.tx instead."
        )

    def recipe(params: optax.Params, labels: _labels.Labels = ()) -> Recipe:
        found = tx.recipe(params, labels)
        if found.axis_name is not None:
            raise ValueError(
                f"tx has axis_name={found.axis_name!r}, but a site has none. Remove it."
            )
        return found

    return recipe


def splits_of(weights: optax.Params) -> Splits:
    leaves = jax.tree.leaves_with_path(weights)
    return {_trees.param_name(path): _specs.known_axes(leaf) for path, leaf in leaves}


def site_tx(recipe_for: RecipeFor, splits: Splits) -> optax.GradientTransformationExtraArgs:
    """`splits` are read when a step is traced. They spare it collectives, and change no value."""

    def init(params: optax.Params) -> SiteState:
        _checks.floating(params)
        # A copy, since a step may donate both the parameters and the state.
        weights = jax.tree.map(lambda x: jnp.array(x, "float32"), params)
        recipe = recipe_for(params)
        shared, own = equations.start(recipe, weights)
        # Orbax cannot save an empty array.
        outbox = payload_bytes(recipe, weights) if recipe.timing.overlap else 1
        counters = ("run", "round", "steps", "applied", "contributors")
        return SiteState(
            **{name: jnp.zeros((), jnp.int32) for name in counters},
            rounds=shared.rounds,
            lookahead=own.lookahead,
            shared=shared.weights,
            outer=shared.outer,
            progress=own.progress,
            inner=own.inner,
            outbox=jnp.zeros(outbox, jnp.uint8),
        )

    def update(
        updates: optax.Updates,
        state: SiteState,
        params: optax.Params | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, SiteState]:
        _checks.has_params("site.tx", params)
        recipe = recipe_for(params, _labels.find(state.inner))
        if extra.get("worker_weights") is not None:
            warnings.warn(
                "A site ignores worker_weights. Give its weight to site.sync, as tokens=.",
                stacklevel=2,
            )

        def step(
            grads: optax.Updates, state: SiteState, params: optax.Params
        ) -> tuple[optax.Updates, SiteState]:
            lookahead = jnp.where(state.lookahead < 0, recipe.lookahead, state.lookahead)
            (own, shared), now = (
                views(state, lookahead),
                recipe.timing.step(state.round, state.steps),
            )
            amended = {"amended_rate": -state.lookahead} if _local_recipe.of(recipe) else {}
            with _devices.using(mesh_of(state), splits):
                own = equations.step(recipe, own, shared, grads, now, extra | amended)
            # From where the parameters really are, so that their rounding never adds up.
            moves = optax.tree.sub(equations.own_weights(own, shared), _trees.float32(params))
            state = with_views(state, own, shared)._replace(steps=state.steps + 1)
            return _trees.as_updates(moves, grads), state

        return on_any_mesh(step, specs_of((params, state)), updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)
