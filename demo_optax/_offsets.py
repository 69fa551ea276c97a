"""Workers' own progress: adding it to the weights, and keeping it true to the updates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from demo_optax import _trees, hooks

Offsets = dict[_trees.Names, jax.Array]

_FINAL = "demo_optax_final_update"
_COPIES = ("convert_element_type", "copy", "name", "broadcast_in_dim", "pvary")


def of(opt_state: optax.OptState) -> Offsets:
    total: Offsets = {}
    for _, state in _trees.hooked(opt_state, hooks.offset):
        for path, leaf in jax.tree.leaves_with_path(hooks.offset(state)):
            name = _trees.param_name(path)
            total[name] = total[name] + leaf if name in total else leaf
    return total


def shift(params: optax.Params, offsets: Offsets) -> optax.Params:
    unknown = offsets.keys() - {_trees.param_name(p) for p, _ in jax.tree.leaves_with_path(params)}
    if unknown:
        raise ValueError(
            f"opt_state holds local progress for {'/'.join(min(unknown))!r}, which is not among "
            "the parameters. Pass the same tree of parameters as the optimizer's init got."
        )

    def add(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        offset = offsets.get(_trees.param_name(path))
        if offset is None:
            return leaf
        return (leaf.astype(offset.dtype) + offset.reshape(leaf.shape)).astype(leaf.dtype)

    return jax.tree.map_with_path(add, params)


def final(updates: optax.Updates) -> optax.Updates:
    """Marks updates that a later link must not change, since it would not see the offset."""
    return checkpoint_name(updates, _FINAL)


def marked(opt_state: optax.OptState) -> set[_trees.Names]:
    """The parameters that have an offset in a state of this library, whose updates are marked."""
    states = (state for _, state in _trees.hooked(opt_state, hooks.offset))
    ours = [state for state in states if type(state).__module__.startswith("demo_optax.")]
    return set(jax.eval_shape(of, ours))


def unchanged(jaxpr: core.Jaxpr) -> list[bool]:
    """For each result, whether it is a marked update, or zeros in the steps that skip one."""
    return [kind == "final" for kind in _follow(jaxpr, ["other"] * len(jaxpr.invars))]


def _either(kinds: Any) -> str:
    left = set(kinds) - {"zero"}
    return "zero" if not left else left.pop() if len(left) == 1 else "other"


def _follow(jaxpr: core.Jaxpr, inputs: list[str]) -> list[str]:
    """Labels each result "final", "zero", "flag" (0 or 1) or "other"."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def kind(x: Any) -> str:
        if isinstance(x, core.Literal):
            return "other" if np.any(x.val) else "zero"
        return "flag" if getattr(x.aval, "dtype", None) == jnp.bool else known.get(x, "other")

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(kind, equation.invars))
        called = list(core.jaxprs_in_params(equation.params))
        if name == "name" and equation.params["name"] == _FINAL:
            results = ["final"]
        elif name in _COPIES:
            results = given
        elif name == "select_n":
            results = [_either(given[1:])]
        elif name == "mul" and "flag" in given:  # as in optax.MultiSteps
            results = [given[given[0] == "flag"]]
        elif name in ("cond", "jit"):
            each = [_follow(inner, given[name == "cond" :]) for inner in called]
            results = list(map(_either, zip(*each, strict=True)))
        else:
            continue
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(kind, jaxpr.outvars))
