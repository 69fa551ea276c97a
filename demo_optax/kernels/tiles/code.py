"""How the coefficients that a tile keeps are written as integer codes, and as bytes."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax.kernels import packing
from demo_optax.kernels.tiles import quantize, topk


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

    def search(self, tiles: jax.Array) -> jax.Array:
        """Returns the codes of the indices that [count, entries] tiles keep."""
        return (topk.winners if self.grouped else topk.largest)(tiles, self.k)

    def indices(self, codes: jax.Array) -> jax.Array:
        """Returns indices inside the tile whatever the codes are, since a store may be damaged."""
        codes = codes.astype(jnp.int32)
        codes = self.unless_skipped(codes, codes)
        if self.grouped:
            codes = codes * self.k + lax.broadcasted_iota(jnp.int32, codes.shape, codes.ndim - 1)
        return jnp.minimum(codes, self.entries - 1)

    def write(self, codes: jax.Array, values: jax.Array) -> Message:
        """Returns the message that sends these values, quantised, from these indices' codes."""
        return Message(codes.astype(jnp.uint32), *quantize.encode(values, self.value_bits))

    def read(self, message: Message) -> tuple[jax.Array, jax.Array]:
        """Returns the indices and values that a receiver sees."""
        values = quantize.decode(message.values, message.scales, self.value_bits)
        return self.indices(message.indices), self.unless_skipped(message.indices, values)


def pack(messages: Sequence[Message], codes: Sequence[Code]) -> jax.Array:
    """Returns all the messages as one string of bytes."""
    widths = [bits for code in codes for bits in code.widths]
    return packing.pack_fields([field for message in messages for field in message], widths)


def _fields(arrays: Sequence[tuple[int, Code]]) -> tuple[list[tuple[int, int]], list[int]]:
    shapes = [shape for tiles, code in arrays for shape in code.shapes(tiles)]
    return shapes, [bits for _, code in arrays for bits in code.widths]


def packed_size(arrays: Sequence[tuple[int, Code]]) -> int:
    """Returns the length of what `pack` makes, from each array's tile count and code."""
    return sum(packing.sections(*_fields(arrays)).values())


def unpack(rows: jax.Array, arrays: Sequence[tuple[int, Code]]) -> list[Message]:
    """Returns the messages in [workers, bytes], from each array's tile count and code."""
    fields = packing.unpack_fields(rows, *_fields(arrays))
    return [Message(*fields[start : start + 3]) for start in range(0, len(fields), 3)]
