"""A linear layer and an attention, written so that XLA runs them well on a CPU too."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")
# A block of queries skips the keys after it, which saves up to half of the scores.
_QUERY_BLOCKS = 4
_SHORTEST_BLOCK = 64


def stored(tree: Tree) -> Tree:
    """Keeps a CPU from fusing elementwise work into a copy, where it is not vectorised."""
    return lax.platform_dependent(tree, cpu=lax.optimization_barrier, default=lambda same: same)


@jax.custom_vjp
def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, whose gradient transposes the narrower of its input and its output."""
    return x @ kernel


def _linear_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = saved
    inputs, outputs = kernel.shape
    dy = stored(dy)
    flat_x = stored(x).reshape(-1, inputs)
    flat_dy = dy.reshape(-1, outputs)
    gradient = flat_x.T @ flat_dy if inputs <= outputs else (flat_dy.T @ flat_x).T
    return dy @ kernel.T, gradient


linear.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _linear_backward)


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    documents: jax.Array | None,
    window: jax.Array | None,
) -> jax.Array:
    """What `demo_optax.nn.causal_attention` computes, a block of queries at a time."""
    rows, length, _, head_size = query.shape
    kv_heads = key.shape[2]
    grouped = (query / math.sqrt(head_size)).reshape(rows, length, kv_heads, -1, head_size)
    grouped, key, value = stored((grouped, key, value))
    query = grouped.transpose(0, 2, 1, 3, 4)
    key = key.swapaxes(1, 2)
    value = value.swapaxes(1, 2)
    size = max(_SHORTEST_BLOCK, math.ceil(length / _QUERY_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        end = min(start + size, length)
        distances = jnp.arange(start, end)[None, :, None] - jnp.arange(end)[None, None, :]
        is_seen = distances >= 0
        if window is not None:
            is_seen &= distances < window
        if documents is not None:
            is_seen &= documents[:, start:end, None] == documents[:, None, :end]
        blocks.append(_block(query[:, :, start:end], key[:, :, :end], value[:, :, :end], is_seen))
    joined = jnp.concatenate(blocks, axis=2)
    return joined.swapaxes(1, 2).reshape(rows, length, -1, head_size)


def _block(query: jax.Array, key: jax.Array, value: jax.Array, is_seen: jax.Array) -> jax.Array:
    """The queries are [rows, key heads, tokens, group, head size]."""
    flat = query.reshape(*query.shape[:2], -1, query.shape[-1])
    scores = jnp.einsum("bhqd,bhkd->bhqk", flat, key, preferred_element_type=jnp.float32)
    mask = jnp.repeat(jnp.where(is_seen, 0, -jnp.inf), query.shape[3], axis=1)
    scores += mask[:, None].astype(scores.dtype)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    # Dividing last spares the backward pass a sum over all the scores.
    total = weights.astype(value.dtype) @ value
    return (total / weights.sum(axis=-1, keepdims=True)).astype(value.dtype).reshape(query.shape)
