"""Finding out, without running it, which parts of a state differ between workers.

vmap tracks exactly that: with batched gradients and the worker axis as its name, whatever comes
out batched depends on a worker's own data. This covers stock transformations too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from demo_optax import _trees


def per_worker_leaves(
    tx: optax.GradientTransformationExtraArgs,
    params: Any,
    state: Any,
    axis_name: str,
    workers: int,
    extra_args: dict[str, Any],
) -> list[bool]:
    """A flag for each leaf of `state`. Refuses a `tx` whose updates would differ."""
    flags = [False] * len(jax.tree.leaves(state))
    # A leaf that differs after one step can make others differ in the next.
    while True:
        update_flags, state_flags = _trace(tx, params, state, flags, axis_name, workers, extra_args)
        paths = [path for path, _ in jax.tree.leaves_with_path(params)]
        for path, differs in zip(paths, update_flags, strict=True):
            if differs:
                raise ValueError(
                    f"The update of params{jax.tree_util.keystr(path)} would differ between "
                    f"workers, so their weights would diverge. Pass axis_name={axis_name!r} to the "
                    f"optimizer; put demo_optax.dense_mean({axis_name!r}) before a stock "
                    "optimizer, in every branch of optax.partition and for leaves that "
                    "optax.masked leaves out; and use demo_optax.apply_if_all_finite, not "
                    "optax.apply_if_finite."
                )
        grown = [old or new for old, new in zip(flags, state_flags, strict=True)]
        if grown == flags:
            return flags
        flags = grown


def _trace(
    tx: optax.GradientTransformationExtraArgs,
    params: Any,
    state: Any,
    flags: list[bool],
    axis_name: str,
    workers: int,
    extra_args: dict[str, Any],
) -> tuple[list[bool], list[bool]]:
    seen = []

    @jax.custom_batching.custom_vmap
    def report(outputs: Any) -> Any:
        return outputs

    @report.def_vmap
    def _(size: int, batched: list[Any], outputs: Any) -> Any:
        seen.append(batched[0])
        return outputs, batched[0]

    def step(marker: jax.Array, params: Any, state: Any) -> Any:
        def own(leaf: jax.Array) -> jax.Array:
            return jnp.where(marker, leaf, leaf)

        leaves = zip(jax.tree.leaves(state), flags, strict=True)
        state = _trees.refill(state, [own(leaf) if flag else leaf for leaf, flag in leaves])
        updates, state = tx.update(jax.tree.map(own, params), state, params, **extra_args)
        # The marker is passed on so that the rule runs even when nothing else is batched.
        return report((jax.tree.leaves(updates), jax.tree.leaves(state), marker))

    mapped = jax.vmap(step, (0, None, None), axis_name=axis_name)
    try:
        jax.eval_shape(mapped, jax.ShapeDtypeStruct((workers,), bool), params, state)
    except TypeError as error:
        error.add_note(
            "If the optimizer's update requires extra arguments, give distribute an example of "
            "each: example_extra_args={'value': 0.0}."
        )
        raise
    return seen[0][0], seen[0][1]
