"""A trainer's parameters and state: finding the site's part of them, and putting it back."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _trees
from demo_optax._base._types import Leaves, PyTree
from demo_optax.rounds import equations
from demo_optax.rounds.equations import Own, Shared
from demo_optax.sites import _learner
from demo_optax.sites._learner import JaxLearner
from demo_optax.sites._tx import SiteState

# Of a leaf's largest weight. Rounding to bfloat16 moves one by less.
_NOTICEABLE = 0.01


def _is_state(node: object) -> bool:
    """`nnx.split` turns a NamedTuple into a mapping, and leaves out the fields that are empty."""
    marks = ("run", "round", "applied", "contributors", "shared", "outbox")
    return isinstance(node, SiteState) or (
        isinstance(node, Mapping) and all(x in node for x in marks)
    )


def _by_name(tree: PyTree) -> dict[_trees.Names, jax.Array]:
    return {_trees.param_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _filled(like: PyTree, tree: PyTree) -> PyTree:
    """With the leaves that have the same names in `tree`."""
    leaves = _by_name(tree)
    return jax.tree.map_with_path(lambda path, _: leaves[_trees.param_name(path)], like)


def _held(opt_state: optax.OptState) -> PyTree:
    found = [node for _, node in _trees.find(opt_state, _is_state)]
    if len(found) != 1:
        raise ValueError(
            f"opt_state holds {len(found)} states of site.tx, and must hold one. Create it with "
            "site.tx.init(params), or with the init of a chain that has site.tx in it once."
        )
    return found[0]


class Finder:
    """Gives the site's state with plain arrays, however the trainer holds it."""

    def __init__(self, init: Callable[[optax.Params], SiteState]) -> None:
        self._init = init
        self._shapes: SiteState | None = None

    def __call__(self, opt_state: optax.OptState) -> SiteState:
        state = _held(opt_state)
        if not isinstance(state, SiteState):
            if self._shapes is None:
                self._shapes = _trees.unwrap(jax.eval_shape(self._init, state["shared"]))
            state = _filled(self._shapes, state)
        elif not jax.tree_util.all_leaves([state.run]):  # nnx.Optimizer wraps every array.
            state = _trees.unwrap(state)
        if isinstance(state.run, jax.core.Tracer):
            raise ValueError(
                "opt_state is traced, but a site waits for others. Call it outside jit."
            )
        return state


def covered(params: optax.Params, state: SiteState) -> dict[_trees.Names, jax.Array]:
    """The parameters that the site's optimizer trains."""
    leaves, found = _by_name(params), {}
    for path, shared in jax.tree.leaves_with_path(state.shared):
        name = _trees.param_name(path)
        if name not in leaves or jnp.shape(leaves[name]) != shared.shape:
            raise ValueError(
                f"opt_state holds weights of shape {shared.shape} for {'/'.join(name)!r}, and "
                "params does not. Pass the tree of parameters that the optimizer's init got."
            )
        found[name] = jnp.asarray(leaves[name])
    return found


def _weights_alone(learner: JaxLearner) -> tuple[Own, Shared]:
    return learner.own._replace(inner=None), learner.shared._replace(outer=None)


def own_weights(dtypes: list[_trees.Static], own: Own, shared: Shared) -> Leaves:
    leaves = jax.tree.leaves(equations.own_weights(own, shared))
    return [x.astype(dtype) for x, dtype in zip(leaves, _trees.reveal(dtypes), strict=True)]


def _are_changed(given: Leaves, own: Own, shared: Shared) -> jax.Array:
    def is_changed(x: jax.Array, expected: jax.Array) -> jax.Array:
        gap, size = (jnp.abs(y).max(initial=0) for y in (x - expected, expected))
        resolution = jnp.finfo(x.dtype)
        return gap > max(_NOTICEABLE, 2 * float(resolution.eps)) * size + float(resolution.tiny)

    expected = jax.tree.leaves(equations.own_weights(own, shared))
    return jnp.array(list(map(is_changed, given, expected)))


def changed(given: dict[_trees.Names, jax.Array], learner: JaxLearner) -> _trees.Names | None:
    """A parameter that is not where the site's optimizer left it."""
    args = (list(given.values()), *_weights_alone(learner))
    flags = learner.programs.runner.fetch(_are_changed, *args)
    return next((name for name, flag in zip(given, flags, strict=True) if flag), None)


def put_back(
    params: optax.Params,
    opt_state: optax.OptState,
    given: dict[_trees.Names, jax.Array],
    learner: JaxLearner,
) -> tuple[optax.Params, optax.OptState]:
    """With the learner's state, and its own weights in place of the `given` ones."""
    state, like = learner.state(), list(given.values())
    make = learner.programs.runner.jitted(own_weights, like, donate=False)
    dtypes = _trees.hide([x.dtype for x in like])
    if learner.programs.donate:
        state = _learner.set_aside(state)
        _learner.use_up(like, keep=(state, opt_state))
    weights = dict(zip(given, make(dtypes, *_weights_alone(learner)), strict=True))
    params = jax.tree.map_with_path(lambda path, x: weights.get(_trees.param_name(path), x), params)
    held = _held(opt_state)
    is_whole = isinstance(held, SiteState)
    fresh = _trees.refill(held, jax.tree.leaves(state)) if is_whole else _filled(held, state)
    opt_state = jax.tree.map(
        lambda x: fresh if x is held else x, opt_state, is_leaf=lambda x: x is held
    )
    # The clock of the next step starts when this work is done.
    jax.block_until_ready((weights, state))
    return params, opt_state
