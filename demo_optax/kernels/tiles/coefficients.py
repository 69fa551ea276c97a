"""A few coefficients of each tile: as codes, as bytes, and averaged back into an array."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax.kernels import packing
from demo_optax.kernels.tiles import bases, quantize, slabs, topk
from demo_optax.kernels.tiles.tiling import Tiling

# Beyond this many coefficients a tile, outer products cost more than a dense inverse transform.
_MOST_OUTER_PRODUCTS = 32
# Comparing all pairs of this many costs as much as the inverse transform of a 64×64 tile.
_MOST_MERGED = 1024


class Message(NamedTuple):
    """What a worker says about an array, as unsigned codes with a row for each tile."""

    indices: jax.Array
    values: jax.Array
    scales: jax.Array


@dataclasses.dataclass(frozen=True)
class Code:
    """Keeping `k` of a tile's entries: the largest, or the winner of each of `k` strided groups.

    With `may_skip`, the code after a group's last place says that the group sends nothing.
    """

    entries: int
    k: int
    value_bits: int
    grouped: bool
    may_skip: bool = False

    @property
    def places(self) -> int:
        """How many entries an index chooses between."""
        return -(-self.entries // self.k) if self.grouped else self.entries

    @property
    def widths(self) -> tuple[int, int, int]:
        return (self.places + self.may_skip - 1).bit_length(), self.value_bits, quantize.SCALE_BITS

    def unless_skipped(self, codes: jax.Array, values: jax.Array) -> jax.Array:
        """The values, with zeros where these indices' codes say that nothing was sent."""
        return jnp.where(codes < self.places, values, 0) if self.may_skip else values

    def shapes(self, tiles: int) -> list[tuple[int, int]]:
        return [(tiles, self.k), (tiles, self.k), (tiles, quantize.scale_count(self.value_bits))]

    def choose(self, tiles: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The codes of the indices that [count, entries] tiles keep, and the values there."""
        chosen = (topk.winners if self.grouped else topk.largest)(tiles, self.k)
        return chosen.astype(jnp.uint32), topk.take(tiles, self.indices(chosen))

    def indices(self, codes: jax.Array) -> jax.Array:
        """Inside the tile whatever the codes are, since they may come from a store."""
        codes = codes.astype(jnp.int32)
        codes = self.unless_skipped(codes, codes)
        if self.grouped:
            codes = codes * self.k + lax.broadcasted_iota(jnp.int32, codes.shape, codes.ndim - 1)
        return jnp.minimum(codes, self.entries - 1)

    def write(self, tiles: jax.Array) -> tuple[Message, jax.Array]:
        """The message, and the exact values that it stands for."""
        codes, values = self.choose(tiles)
        return Message(codes, *quantize.encode(values, self.value_bits)), values

    def read(self, message: Message) -> tuple[jax.Array, jax.Array]:
        """The indices and values that a receiver sees."""
        values = quantize.decode(message.values, message.scales, self.value_bits)
        return self.indices(message.indices), values


def pack(messages: Sequence[Message], codes: Sequence[Code]) -> jax.Array:
    widths = [bits for code in codes for bits in code.widths]
    return packing.pack_fields([field for message in messages for field in message], widths)


def unpack(rows: jax.Array, arrays: Sequence[tuple[int, Code]]) -> list[Message]:
    """The messages in [workers, bytes], from each array's tile count and code."""
    shapes = [shape for tiles, code in arrays for shape in code.shapes(tiles)]
    fields = packing.unpack_fields(rows, shapes, [bits for _, c in arrays for bits in c.widths])
    return [Message(*fields[start : start + 3]) for start in range(0, len(fields), 3)]


def add_at(tiles: jax.Array, indices: jax.Array, values: jax.typing.ArrayLike) -> jax.Array:
    """Adds one worker's values. Its indices are distinct, so even a GPU is deterministic."""
    rows = jnp.arange(len(tiles))[:, None]
    return tiles.at[rows, indices].add(values, unique_indices=True, mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnames=("tiling", "by_senders", "sign"))
def mean(
    indices: jax.Array,
    values: jax.Array,
    weights: jax.Array,
    basis: bases.Basis,
    tiling: Tiling,
    *,
    by_senders: bool = False,
    sign: bool = False,
) -> jax.Array:
    """The weighted mean of [workers, count, k] coefficients, projected back, or its sign."""

    def tiles(indices: jax.Array, values: jax.Array) -> jax.Array:
        each = jnp.broadcast_to(weights[:, None, None], values.shape)
        inputs = (indices, values * each, each if by_senders and len(weights) > 1 else None)
        if basis and len(basis) == 2 and len(weights) * indices.shape[2] <= _MOST_OUTER_PRODUCTS:
            return _by_outer_products(*inputs, weights.sum(), basis)
        in_turn, at_once = (
            functools.partial(fn, *inputs, weights.sum(), tiling.entries)
            for fn in (_by_scatters, _by_one_scatter)
        )
        if 1 < len(weights) <= _MOST_MERGED // indices.shape[2]:
            return bases.inverse(lax.platform_dependent(cpu=in_turn, default=at_once), basis)
        return bases.inverse(in_turn(), basis)

    return slabs.assemble(tiles, tiling, (indices, values), sign)


def _positive(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor > 0, divisor, 1)


def _by_tile(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _sum_of_equals(indices: jax.Array, values: jax.Array) -> jax.Array:
    """For each of a tile's coefficients, the sum of those with its index."""
    return jnp.where(indices[:, :, None] == indices[:, None, :], values[:, None], 0).sum(axis=2)


def _by_outer_products(
    indices: jax.Array,
    values: jax.Array,
    senders: jax.Array | None,
    total: jax.Array,
    basis: Sequence[jax.Array],
) -> jax.Array:
    """The workers' mean in each tile, as a sum of the chosen basis functions."""
    indices = _by_tile(indices)
    if senders is not None:
        total = _positive(_sum_of_equals(indices, _by_tile(senders)))
    return bases.inverse_sparse(_by_tile(values) / total, indices, basis)


def _by_one_scatter(
    indices: jax.Array, values: jax.Array, senders: jax.Array | None, total: jax.Array, entries: int
) -> jax.Array:
    """Equal indices are summed first and all write that sum, so a GPU's order cannot matter."""
    indices = _by_tile(indices)
    if senders is not None:
        total = _positive(_sum_of_equals(indices, _by_tile(senders)))
    means = _sum_of_equals(indices, _by_tile(values)) / total
    tiles = jnp.zeros((len(indices), entries), jnp.float32)
    return tiles.at[jnp.arange(len(tiles))[:, None], indices].set(means, mode="promise_in_bounds")


def _by_scatters(
    indices: jax.Array, values: jax.Array, senders: jax.Array | None, total: jax.Array, entries: int
) -> jax.Array:
    """The workers' mean of each coefficient, as dense tiles."""

    def scatter(addends: jax.Array) -> jax.Array:
        # One worker after another: a fixed order of additions, and one dense buffer for all.
        first = add_at(jnp.zeros((indices.shape[1], entries), jnp.float32), indices[0], addends[0])
        rest = (indices[1:], addends[1:])
        return lax.scan(lambda total, one: (add_at(total, *one), None), first, rest)[0]

    if senders is not None:
        total = _positive(jax.vmap(topk.take, (None, 0))(scatter(senders), indices))
    return scatter(values / total)
