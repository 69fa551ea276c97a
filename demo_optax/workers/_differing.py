"""Which results of a traced step differ between workers, given which of its inputs do.

The answer is that of `vmap`, with the differing inputs batched and the worker axis as its name. To
batch a whole step takes as long as to trace it, so `vmap` is only asked about those equations that
have no simple rule.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from demo_optax._base._types import Leaves


def results(jaxpr: core.Jaxpr, inputs: Sequence[bool], axis_name: str, workers: int) -> list[bool]:
    """Returns whether each result of a jaxpr differs, given that for each of its inputs."""
    differing = {var for var, differs in zip(jaxpr.invars, inputs, strict=True) if differs}

    def differs(x: core.Var | core.Literal) -> bool:
        return isinstance(x, core.Var) and x in differing

    for equation in jaxpr.eqns:
        given = list(map(differs, equation.invars))
        flags = _equation_results(equation, given, axis_name, workers)
        differing.update(var for var, flag in zip(equation.outvars, flags, strict=True) if flag)
    return list(map(differs, jaxpr.outvars))


def _equation_results(
    equation: core.JaxprEqn, given: list[bool], axis_name: str, workers: int
) -> list[bool]:
    """Returns whether each result of one equation differs."""
    name = equation.primitive.name
    params = equation.params
    called = list(core.jaxprs_in_params(params))
    if name == "optimization_barrier":
        return given
    if name == "jit":
        return results(called[0], given, axis_name, workers)
    if name == "cond" and not given[0]:
        branches = [results(branch, given[1:], axis_name, workers) for branch in called]
        return list(map(any, zip(*branches, strict=True)))
    is_collective = axis_name in jax.tree.leaves(params.get("axes", params.get("axis_name")))
    is_simple = not called and not is_collective and 1 in (len(given), len(equation.outvars))
    if is_simple or name == "reduce":
        return [any(given)] * len(equation.outvars)
    return _batched_results(equation, given, axis_name, workers)


def _batched_results(
    equation: core.JaxprEqn, given: list[bool], axis_name: str, workers: int
) -> list[bool]:
    """Returns which results of an equation `vmap` batches, if the flagged inputs are batched."""
    seen: list[bool] = []

    @jax.custom_batching.custom_vmap
    def report(outputs: Leaves) -> Leaves:
        return outputs

    @report.def_vmap
    def _(size: int, batched: list[list[bool]], outputs: Leaves) -> tuple[Leaves, list[bool]]:
        seen[:] = batched[0]
        return outputs, batched[0]

    def run(marker: jax.Array, inputs: Leaves) -> Leaves:
        primitive = equation.primitive
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        # The marker is passed on so that the rule runs even when nothing else is batched.
        return report([*jax.tree.leaves(outputs), marker])

    inputs = []
    for x, is_batched in zip(equation.invars, given, strict=True):
        aval: Any = x.aval
        shape = (workers, *aval.shape) if is_batched else aval.shape
        inputs.append(jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type))
    axes = [0 if is_batched else None for is_batched in given]
    marker = jax.ShapeDtypeStruct((workers,), bool)
    jax.eval_shape(jax.vmap(run, (0, axes), axis_name=axis_name), marker, inputs)
    return seen[:-1]
