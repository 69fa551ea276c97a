"""DiLoCo and PowerSGD, written from their papers. Both send bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax


def _mean_in_bfloat16(x: jax.Array, axis_name: str) -> jax.Array:
    return lax.pmean(x.astype(jnp.bfloat16).astype(jnp.float32), axis_name)


def diloco(
    inner: optax.GradientTransformation,
    *,
    every: int,
    outer_rate: float,
    outer_momentum: float,
    axis_name: str,
) -> optax.GradientTransformation:
    """Local steps, then Nesterov momentum on the mean displacement (arXiv 2311.08105).

    The workers' parameters differ between exchanges, so this runs under vmap or pmap only.
    """
    outer = optax.sgd(outer_rate, momentum=outer_momentum, nesterov=True)

    def init(params: optax.Params) -> Any:
        return jnp.int32(0), inner.init(params), params, outer.init(params)

    def update(grads: optax.Updates, state: Any, params: optax.Params) -> Any:
        count, inner_state, shared, outer_state = state
        updates, inner_state = inner.update(grads, inner_state, params)

        def exchange() -> Any:
            moved = optax.tree.sub(shared, optax.apply_updates(params, updates))
            moved = jax.tree.map(lambda leaf: _mean_in_bfloat16(leaf, axis_name), moved)
            step, new_outer_state = outer.update(moved, outer_state)
            new_shared = optax.apply_updates(shared, step)
            return optax.tree.sub(new_shared, params), new_shared, new_outer_state

        result, *rest = lax.cond(
            (count + 1) % every == 0, exchange, lambda: (updates, shared, outer_state)
        )
        return result, (count + 1, inner_state, *rest)

    return optax.GradientTransformation(init, update)


def power_sgd_mean(rank: int, axis_name: str) -> optax.GradientTransformation:
    """One warm-started power iteration a step, with error feedback (arXiv 1905.13727)."""

    def init(params: optax.Params) -> Any:
        def basis(leaf: jax.Array) -> jax.Array:
            return jax.random.normal(jax.random.key(0), (leaf.shape[-1], rank))

        return optax.tree.zeros_like(params), jax.tree.map(basis, params)

    def one(grad: jax.Array, error: jax.Array, right: jax.Array) -> Any:
        if grad.ndim < 2:
            return _mean_in_bfloat16(grad, axis_name), error, right
        owed = grad + error
        left = jnp.linalg.qr(_mean_in_bfloat16(owed @ right, axis_name))[0]
        right = _mean_in_bfloat16(owed.T @ left, axis_name)
        return left @ right.T, owed - left @ right.T, right

    def update(grads: optax.Updates, state: Any, params: Any = None) -> Any:
        results = jax.tree.map(one, grads, *state)
        mean, *state = jax.tree.transpose(jax.tree.structure(grads), None, results)
        return mean, tuple(state)

    return optax.GradientTransformation(init, update)


def power_sgd_bytes(params: optax.Params, rank: int) -> int:
    leaves = jax.tree.leaves(params)
    return 2 * sum(leaf.size if leaf.ndim < 2 else rank * sum(leaf.shape) for leaf in leaves)
