"""A site's optimizer, which takes local steps and leaves the rounds to `sync`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax import _checks, _shards, _specs, _trees, hooks
from demo_optax.exchange import _rounds
from demo_optax.optimizers.local_steps import LocalSteps, Recipe
from demo_optax.sites import _format


class SiteState(NamedTuple):
    """State of `Site.tx`.

    Attributes:
        run: The run's id, or 0 before the first `sync`.
        round: The round that this site is computing.
        steps: Its steps in that round so far.
        applied: How many rounds `shared` holds.
        rounds: How many of those had a site in them.
        contributors: How many sites the last one had.
        lookahead: The share of `progress` that the parameters hold.
        shared: The shared weights, in float32.
        outer: The state of the shared optimizer.
        progress: What this site has done that is not in the shared weights, sent or not.
        inner: The state of this site's own optimizer.
        outbox: With a delay, the payload that is on its way, or zeros.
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


def only(state: SiteState, *fields: str) -> SiteState:
    """The state with None in its other fields, which a program then neither reads nor copies."""
    unused: dict[str, Any] = {name: None for name in state._fields if name not in fields}
    return state._replace(**unused)


def whole_tensors(shared: optax.Params, senders: int = 1) -> _shards.Layout:
    """Tiles cover whole tensors, so that a payload does not depend on a site's sharding."""
    return _shards.Layout(senders, _shards.layout(shared, None).splits)


def payload_shapes(recipe: Recipe, shared: optax.Params) -> Any:
    return _rounds.Rounds(recipe.exchange, whole_tensors(shared), None, recipe.every).payload


def payload_bytes(shapes: Any) -> int:
    return _format.HEADER_BYTES + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def local_weights(state: SiteState) -> optax.Params:
    return optax.tree.add_scale(state.shared, state.lookahead, state.progress)


def specs_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)


def on_any_mesh(fn: Callable[..., Any], out_specs: Any, *args: Any) -> Any:
    """`fn(*args)`, left to XLA's partitioner even where the axes are Explicit."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next(filter(_specs.explicit_axes, meshes), None)
    if mesh is None:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return _specs.as_auto(fn, mesh, _specs.explicit_axes(mesh), out_specs)(*args)


def recipe_of(tx: Any) -> Callable[[optax.Params], Recipe]:
    if not isinstance(tx, LocalSteps):
        raise ValueError(
            "tx must be the result of demo_optax.local_demo or local_steps, with nothing around "
            "it. Put chains and wrappers around site.tx instead."
        )

    def recipe(params: optax.Params) -> Recipe:
        found = tx.recipe(params)
        if found.axis_name is not None:
            raise ValueError(
                f"tx has axis_name={found.axis_name!r}, but a site has none. Remove it."
            )
        return found

    return recipe


def site_tx(recipe_for: Callable[[optax.Params], Recipe]) -> optax.GradientTransformationExtraArgs:
    def init(params: optax.Params) -> SiteState:
        _checks.floating(params)
        # A copy, since a step may donate both the parameters and the state.
        recipe, shared = recipe_for(params), jax.tree.map(lambda x: jnp.array(x, "float32"), params)
        outbox = recipe.delay and payload_bytes(payload_shapes(recipe, shared))
        counters = ("run", "round", "steps", "applied", "rounds", "contributors")
        return SiteState(
            **{name: jnp.zeros((), jnp.int32) for name in counters},
            lookahead=jnp.array(recipe.lookahead, jnp.float32),
            shared=shared,
            outer=recipe.outer.init(shared),
            progress=optax.tree.zeros_like(shared),
            inner=recipe.inner.init(shared),
            # Orbax cannot save an empty array.
            outbox=jnp.zeros(max(1, outbox), jnp.uint8),
        )

    def update(
        updates: optax.Updates, state: SiteState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, SiteState]:
        _checks.has_params("site.tx", params)
        recipe = recipe_for(params)

        def step(grads: Any, state: Any, params: Any) -> Any:
            run_step = {"run_step": state.round * recipe.every + state.steps}
            state = recipe.local_step(_trees.float32(grads), state, state.shared, run_step | extra)
            # From where the parameters really are, so that their rounding never adds up.
            moves = optax.tree.sub(local_weights(state), _trees.float32(params))
            return _trees.as_updates(moves, grads), state._replace(steps=state.steps + 1)

        return on_any_mesh(step, specs_of((params, state)), updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)
