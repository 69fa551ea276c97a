"""The exact largest magnitudes of each tile."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax


def take(tiles: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(tiles, indices, axis=1, mode="promise_in_bounds")


def largest(tiles: jax.Array, k: int) -> jax.Array:
    """Distinct indices of the k largest magnitudes in each row of [count, entries].

    They all lie in the k groups with the largest maxima, so two short searches replace a long one.
    """
    count, entries = tiles.shape
    group_size = max(d for d in range(1, math.isqrt(entries // k) + 1) if entries % d == 0)
    if group_size < 4:
        return lax.top_k(jnp.abs(tiles), k)[1]
    # Groups are strided, so that their maxima are elementwise operations on contiguous slices.
    groups = entries // group_size
    maxima = functools.reduce(jnp.maximum, map(jnp.abs, jnp.split(tiles, group_size, axis=1)))
    best_groups = lax.top_k(maxima, k)[1]
    offsets = groups * jnp.arange(group_size, dtype=jnp.int32)
    candidates = (best_groups[:, :, None] + offsets[None, None]).reshape(count, k * group_size)
    return take(candidates, lax.top_k(jnp.abs(take(tiles, candidates)), k)[1])
