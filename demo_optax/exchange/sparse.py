"""The sparse average: each worker's largest coefficients, in one packed all-gather."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax import _axis
from demo_optax.compression import bases, packing, quantize, slabs, topk
from demo_optax.compression.tiling import Tiling

# Beyond this many coefficients a tile, outer products cost more than a dense inverse transform.
_MOST_OUTER_PRODUCTS = 32


class Message(NamedTuple):
    """What a worker says about one leaf, as unsigned codes with a row for each tile."""

    indices: jax.Array
    values: jax.Array
    scales: jax.Array


def select(coefficients: jax.Array, top_k: int, value_bits: int) -> tuple[Message, jax.Array]:
    """The message for [count, entries] coefficients, and the exact values that it stands for."""
    indices = topk.largest(coefficients, min(top_k, coefficients.shape[1]))
    values = topk.take(coefficients, indices)
    return Message(indices.astype(jnp.uint32), *quantize.encode(values, value_bits)), values


def read(message: Message, value_bits: int) -> tuple[jax.Array, jax.Array]:
    """The indices and values that a receiver sees."""
    values = quantize.decode(message.values, message.scales, value_bits)
    return message.indices.astype(jnp.int32), values


def add_at(tiles: jax.Array, indices: jax.Array, values: jax.typing.ArrayLike) -> jax.Array:
    """Adds one worker's values. Its indices are distinct, so even a GPU is deterministic."""
    rows = jnp.arange(len(tiles))[:, None]
    return tiles.at[rows, indices].add(values, unique_indices=True, mode="promise_in_bounds")


def all_gather(
    messages: Sequence[Message],
    tilings: Sequence[Tiling],
    value_bits: int,
    axis_name: _axis.AxisName,
) -> list[Message]:
    """Every worker's messages, with a leading worker axis."""
    fields = [field for message in messages for field in message]
    widths = [
        bits
        for tiling in tilings
        for bits in ((tiling.entries - 1).bit_length(), value_bits, quantize.SCALE_BITS)
    ]
    received = _axis.all_gather(packing.pack_fields(fields, widths), axis_name)
    fields = packing.unpack_fields(received, [field.shape for field in fields], widths)
    return [Message(*fields[start : start + 3]) for start in range(0, len(fields), 3)]


@functools.partial(jax.jit, static_argnames=("tiling", "value_bits", "average", "sign"))
def decode(
    messages: Message,
    basis: bases.Basis,
    *,
    tiling: Tiling,
    value_bits: int,
    average: str,
    sign: bool,
) -> jax.Array:
    """Averages all workers' messages for one array, projects back, and may take the sign."""
    indices, values = read(messages, value_bits)

    def mean(part: Tiling, indices: jax.Array, values: jax.Array) -> jax.Array:
        return _mean(indices, values, basis, part.entries, average)

    def whole() -> jax.Array:
        result = tiling.join(mean(tiling, indices, values))
        return jnp.sign(result) if sign else result

    def sliced(slab: Tiling, count: int) -> jax.Array:
        def one(inputs: list[jax.Array]) -> jax.Array:
            tiles = mean(slab, *inputs)
            return slab.join(quantize.sign_code(tiles) if sign else tiles)

        by_slab = [x.reshape(len(x), count, slab.count, -1) for x in (indices, values)]
        rows = lax.map(one, [x.swapaxes(0, 1) for x in by_slab])
        result = tiling.crop(rows.reshape(tiling.padded))
        return quantize.from_sign_code(result) if sign else result

    return slabs.dispatch(tiling, whole, sliced)


def _mean(
    indices: jax.Array, values: jax.Array, basis: bases.Basis, entries: int, average: str
) -> jax.Array:
    """From [workers, count, k] coefficients to [count, entries] tiles."""
    workers, count, k = indices.shape
    by_senders = average == "senders" and workers > 1

    if basis and len(basis) == 2 and workers * k <= _MOST_OUTER_PRODUCTS:
        indices, values = (x.swapaxes(0, 1).reshape(count, -1) for x in (indices, values))
        same = indices[:, :, None] == indices[:, None, :]
        divisor = same.sum(axis=2, dtype=jnp.float32) if by_senders else workers
        return bases.inverse_sparse(values / divisor, indices, basis)

    def scatter(addends: jax.Array) -> jax.Array:
        # One worker after another: a fixed order of additions, and one dense buffer for all.
        first = add_at(jnp.zeros((count, entries), jnp.float32), indices[0], addends[0])
        rest = (indices[1:], addends[1:])
        return lax.scan(lambda total, one: (add_at(total, *one), None), first, rest)[0]

    if by_senders:
        senders = scatter(jnp.ones_like(values))
        return bases.inverse(
            scatter(values / jax.vmap(topk.take, (None, 0))(senders, indices)), basis
        )
    return bases.inverse(scatter(values / workers), basis)
