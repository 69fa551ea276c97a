"""Which leaves share a scale in the 1-bit exchange, and where each lies in its buffer."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from demo_optax._layout import _stacks
from demo_optax._layout._shards import Layout, Split
from demo_optax._layout._stacks import Stack
from demo_optax.kernels import fusion, packing

Array = TypeVar("Array", jax.Array, np.ndarray)


def segment_length(entries: int, workers: int) -> int:
    return -(-entries // workers)


def unsent(value: Array, scale: Array) -> Array:
    """The error of quantising `value`."""
    return value - scale * (2 * (value >= 0).astype(value.dtype) - 1)


def worker_error(value: Array, scales: Array) -> Array:
    """A leaf's error, from its `worker` and its `scales`, with or without a worker axis."""
    pieces = scales.shape[:-1]
    blocks = [n for size, p in zip(value.shape, pieces, strict=True) for n in (p, size // p)]
    scale = scales[..., 0].reshape([n for p in pieces for n in (p, 1)])
    return unsent(value.reshape(blocks), scale).reshape(value.shape)


def server_error(value: Array, scales: Array) -> Array:
    """The same from its `server`, where padding is zero."""
    return unsent(value, scales[..., 1:]) * (value != 0).astype(value.dtype)


def fit(rows: jax.Array, length: int) -> jax.Array:
    """Drops entries, or adds zeros, at the end of each row."""
    return jnp.pad(rows[:, :length], ((0, 0), (0, max(0, length - rows.shape[1]))))


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Arrays that have a row for each of their leaves, as rows that have a scale each.

    Attributes:
        widths: The length of each array's rows.
        counts: The number of each array's rows.
        order: If all share one scale, the array and the row of each leaf in turn.
    """

    widths: tuple[int, ...]
    counts: tuple[int, ...]
    order: tuple[tuple[int, int], ...] = ()

    @property
    def rows(self) -> int:
        return 1 if self.order else self.counts[0]

    @property
    def entries(self) -> int:
        return self.length(self.widths)

    def length(self, widths: Sequence[int]) -> int:
        return sum(widths[array] for array, _ in self.order) if self.order else widths[0]

    def _starts(self, widths: Sequence[int]) -> list[np.ndarray] | None:
        """Where each array's rows begin, if indexing them at once saves kernels and fits int32."""
        if max(self.counts) == 1 or self.length(widths) >= 2**31:
            return None
        ends = np.cumsum([widths[array] for array, _ in self.order], dtype=np.int32)
        arrays = np.array([array for array, _ in self.order])
        return [ends[arrays == i] - width for i, width in enumerate(widths)]

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        if not self.order:
            return arrays[0]
        widths = [array.shape[1] for array in arrays]
        arrays = fusion.unfused(arrays)
        if (starts := self._starts(widths)) is None:
            rows = [jnp.split(array, len(array)) for array in arrays]
            return fusion.unfused(jnp.concatenate([rows[i][row] for i, row in self.order], axis=1))
        joined = jnp.zeros(self.length(widths), arrays[0].dtype)
        whole_rows = lax.ScatterDimensionNumbers((1,), (), (0,))
        for at, array in zip(starts, arrays, strict=True):
            joined = lax.scatter(joined, at[:, None], array, whole_rows, unique_indices=True)
        return joined[None]

    def cut(self, joined: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        """Undoes `join`, for arrays of these widths."""
        joined = fit(joined, self.length(widths))
        if not self.order:
            return [joined]
        if starts := self._starts(widths):
            rows_at = jax.vmap(lax.dynamic_slice_in_dim, (None, 0, None))
            return list(map(rows_at, [joined[0]] * len(starts), starts, widths))
        sizes = [widths[array] for array, _ in self.order]
        parts = dict(zip(self.order, packing.split(joined, sizes), strict=True))
        rows = ([parts[i, row] for row in range(count)] for i, count in enumerate(self.counts))
        return [fusion.unfused(jnp.concatenate(x)) if len(x) > 1 else x[0] for x in rows]


def entries(split: Split) -> int:
    """Of one leaf's shard."""
    return math.prod((split.leaf if isinstance(split, Stack) else split).shard_shape)


def leading(split: Split) -> tuple[int, ...]:
    """The dimensions, on one device, in front of a vector that each leaf's shard has."""
    ones = (1,) * len(split.shape)
    return (len(split.members), *ones[1:]) if isinstance(split, Stack) else ones


def _sharing(splits: Sequence[Split], fused: bool) -> list[list[int]]:
    """The indices of the leaves in each buffer. Empty leaves are in none."""
    groups: dict[Hashable, list[int]] = {}
    for i, split in enumerate(splits):
        if math.prod(split.shape):
            # A replicated leaf beside a sharded one would get another scale on each shard.
            groups.setdefault(frozenset(sum(split.axes, ())) if fused else i, []).append(i)
    return list(groups.values())


def group(layout: Layout, fused: bool) -> list[tuple[list[int], Buffer]]:
    """Each buffer, after the positions of its arrays."""
    result = []
    for at in _sharing(layout.splits, fused):
        members = [list(_stacks.members(i, layout.splits[i])) for i in at]
        rows = sorted((leaf, i, row) for i, m in enumerate(members) for row, leaf in enumerate(m))
        order = tuple(row[1:] for row in rows) if fused and len(rows) > 1 else ()
        widths = tuple(entries(layout.splits[i]) for i in at)
        result.append((at, Buffer(widths, tuple(map(len, members)), order)))
    return result


def describe(layout: Layout, fused: bool) -> dict[str, object]:
    """The layout record, which is the same whether or not leaves are stacked."""
    splits = _stacks.leaf_splits(layout)
    used = {name for split in splits for name in sum(split.axes, ())}
    return {
        "workers": layout.workers,
        "buffers": _sharing(splits, fused),
        # The mesh axes say which shards of a buffer's leaves lie on the same device.
        "leaves": [(split.shape, split.pieces, split.axes) for split in splits],
        "mesh": {name: size for name, size in layout.inner_axes if name in used},
    }
