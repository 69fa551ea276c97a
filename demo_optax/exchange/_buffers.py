"""The buffers of the 1-bit exchange: which leaves share a scale, and where their signs travel.

A buffer is one leaf's shard, or several end to end. It is cut into a segment for each worker.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from demo_optax._base._types import Leaves, Shape
from demo_optax._layout import _joined
from demo_optax._layout._joined import Arrangement, Joined
from demo_optax._layout._shards import Layout, Split
from demo_optax.kernels import fusion, signs
from demo_optax.kernels.signs import BLOCK, Span

# The positions of the leaves in each buffer.
Members = tuple[tuple[int, ...], ...]


def _members(layout: Layout, fused: bool) -> Members:
    """Returns the leaves of each buffer. Fused leaves share one if they are sharded alike."""
    groups: dict[Hashable, list[int]] = {}
    for i, split in enumerate(layout.splits):
        # A replicated leaf beside a sharded one would get another scale on each shard.
        mesh_axes = frozenset(sum(split.axes, ()))
        groups.setdefault(mesh_axes if fused else i, []).append(i)
    return tuple(map(tuple, groups.values()))


def describe(layout: Layout, fused: bool) -> dict[str, object]:
    """Returns the record of a layout that the errors keep."""
    splits = layout.splits
    buffers = [[i for i in at if math.prod(splits[i].shape)] for at in _members(layout, fused)]
    return {
        "workers": layout.workers,
        "buffers": sorted(filter(None, buffers)),
        # The mesh axes say which shards of a buffer's leaves lie on the same device.
        "leaves": [(split.shape, split.pieces, split.axes) for split in splits],
        "mesh": _joined.mesh_axes(layout),
    }


def served_split(split: Split, workers: int) -> Split:
    """Returns the split of a leaf's server error, which has a segment for each of its shards."""
    length = _joined.segment_length(math.prod(split.shard_shape), workers)
    return Split((*split.pieces, length), (*split.axes, ()), (*split.pieces, 1))


@dataclasses.dataclass(frozen=True)
class Buffers(abc.ABC):
    """Turns leaves into words of signs with a row for each segment, and such words into leaves.

    The leaves are those of the parameters, or else those of the server's error. The latter make up
    one segment of every buffer.

    Attributes:
        members: The positions of the leaves in each buffer.
        whole: The arrangement of the parameters.
        served: The arrangement of the server's error.
    """

    members: Members
    whole: Arrangement
    served: Arrangement

    @property
    def workers(self) -> int:
        return self.whole.layout.workers

    @functools.cached_property
    def entries(self) -> list[int]:
        """The number of entries in each buffer."""
        return [int(self.whole.sizes[list(at)].sum()) for at in self.members]

    @functools.cached_property
    def served_entries(self) -> np.ndarray:
        """For each worker and leaf, the entries of its server error that are not padding."""
        result = np.zeros((self.workers, len(self.whole.shapes)), np.int64)
        for at, entries in zip(self.members, self.entries, strict=True):
            length = _joined.segment_length(entries, self.workers)
            in_segment = np.clip(entries - length * np.arange(self.workers), 0, length)
            widths = self.served.sizes[list(at)]
            before = np.cumsum(widths) - widths
            result[:, at] = np.clip(in_segment[:, None] - before, 0, widths)
        return result

    def without_padding(self, served: Joined, position: jax.Array) -> Joined:
        """Sets the padding in one worker's segment to zero."""
        padding = (self.served.sizes - self.served_entries).astype(np.int32)
        if not padding.any():
            return served
        return served.zero_last(jnp.asarray(padding)[position], most=padding.max(axis=0))

    def buffer_sums(self, by_leaf: jax.typing.ArrayLike) -> jax.Array:
        """Sums a vector over the leaves of each buffer."""
        by_leaf = jnp.asarray(by_leaf, jnp.float32)
        if len(self.members) == len(by_leaf):
            return by_leaf
        return jnp.stack([by_leaf[np.array(at, np.int32)].sum() for at in self.members])

    def for_each_leaf(self, by_buffer: jax.Array) -> jax.Array:
        """Gives each leaf the entry that its buffer has in the last axis."""
        owners = np.zeros(len(self.whole.shapes), np.int32)
        for buffer, at in enumerate(self.members):
            owners[list(at)] = buffer
        return by_buffer if len(self.members) == len(owners) else by_buffer[..., owners]

    def encode(self, tree: Joined, segments: int) -> tuple[jax.Array, jax.Array]:
        """Returns the signs as [segments, words], and the sum of each leaf's squares."""
        arrangement = tree.arrangement
        blocks = [arrangement.zero_padding(tree.small)]
        for leaf in tree.large:
            blocks.append(_joined.to_blocks(leaf, arrangement.segments))
        words, squares = zip(*map(signs.pack_with_squares, blocks), strict=True)
        return self._join_words(words, arrangement, segments), arrangement.sum_blocks(squares)

    def decode_mean(self, words: jax.Array, scales: jax.Array) -> Joined:
        """Returns the mean of one segment, from a row of words and of scales for each sender."""
        own_words = self._split_words(words, self.served)
        blocks = list(map(signs.decode_mean, own_words, self._split_scales(scales)))
        return _joined.from_block_arrays(blocks, self.served)

    @abc.abstractmethod
    def decode(self, words: jax.Array, scales: jax.Array) -> Joined:
        """Returns the parameters' leaves, from a row of words and of scales for each segment."""

    @abc.abstractmethod
    def _join_words(self, words: Sequence[jax.Array], leaves: Arrangement, rows: int) -> jax.Array:
        """Returns a row for each segment, from the words of each array of a `Joined`."""

    @abc.abstractmethod
    def _split_words(self, words: jax.Array, leaves: Arrangement) -> Leaves:
        """Returns the words of each array of a `Joined`, with the rows that `words` has."""

    def _split_scales(self, scales: jax.Array) -> Leaves:
        """Returns scales that broadcast against the words of each array of the server's error."""
        scales = self.for_each_leaf(scales)
        large = fusion.columns(scales, self.served.large)
        return [fusion.unfused(scales[:, self.served.owners]), *large]


class _LeafByLeaf(Buffers):
    """Each leaf is cut into segments of its own, as `whole` does. No bit changes its word."""

    def decode(self, words: jax.Array, scales: jax.Array) -> Joined:
        own_words = self._split_words(words, self.whole)
        blocks = list(map(signs.decode, own_words, self._split_scales(scales)))
        return _joined.from_block_arrays(blocks, self.whole)

    def _join_words(self, words: Sequence[jax.Array], leaves: Arrangement, rows: int) -> jax.Array:
        return lax.concatenate(fusion.unfused(words), 1)

    def _split_words(self, words: jax.Array, leaves: Arrangement) -> Leaves:
        counts = [sum(leaves.small_blocks)] + [leaves.blocks[i] for i in leaves.large]
        if self.workers == 1:
            # Nothing has travelled, so XLA can take the parts from before they were joined.
            return fusion.cut(words, counts, axis=1)
        return [part[..., 0] for part in fusion.cut(words[..., None], counts, axis=1)]


class _Run(NamedTuple):
    """Entries that are consecutive both in one of a `Joined`'s flattened arrays and in a buffer."""

    array: int
    start: int
    buffer: int
    offset: int
    length: int


class _EndToEnd(Buffers):
    """A buffer's leaves lie end to end, so that a segment may begin or end anywhere in a leaf."""

    @functools.cached_property
    def _lengths(self) -> list[int]:
        """The number of entries in a segment of each buffer."""
        return [_joined.segment_length(entries, self.workers) for entries in self.entries]

    def _runs(self, leaves: Arrangement) -> list[_Run]:
        """Returns the runs of each buffer in order. Array 0 is that of the small leaves."""
        starts = BLOCK * np.cumsum([0, *leaves.small_blocks])
        places = {i: (0, int(start)) for i, start in zip(leaves.small, starts, strict=False)}
        places |= {i: (array, 0) for array, i in enumerate(leaves.large, start=1)}
        runs: list[_Run] = []
        for buffer, at in enumerate(self.members):
            offset = 0
            for i in at:
                run = _Run(*places[i], buffer, offset, int(leaves.sizes[i]))
                last = runs[-1] if offset else None
                if last and (last.array, last.start + last.length) == (run.array, run.start):
                    runs[-1] = last._replace(length=last.length + run.length)
                else:
                    runs.append(run)
                offset += run.length
        return runs

    def _join_words(self, words: Sequence[jax.Array], leaves: Arrangement, rows: int) -> jax.Array:
        spans: list[list[Span]] = [[] for _ in self.members]
        for run in self._runs(leaves):
            spans[run.buffer].append(Span(words[run.array], run.start, run.length))
        buffers = map(signs.concatenate, spans)
        parts = map(signs.to_rows, buffers, [rows] * len(spans), self._lengths)
        return lax.concatenate(fusion.unfused(list(parts)), 1)

    def _split_words(self, words: jax.Array, leaves: Arrangement) -> Leaves:
        return self._from_buffers(self._split_buffers(words), leaves)

    def decode(self, words: jax.Array, scales: jax.Array) -> Joined:
        buffers = list(map(signs.from_rows, self._split_buffers(words), self._lengths))
        own_words = self._from_buffers(buffers, self.whole)
        runs = sorted(self._runs(self.whole))
        blocks = []
        for array, own_scales in enumerate(fusion.aliases(scales, len(own_words))):
            flags = signs.unpack(own_words[array])
            own_runs = [run for run in runs if run.array == array]
            scale = self._scale_of_each_entry(own_scales, own_runs, flags.shape)
            blocks.append(signs.with_scale(flags, scale))
        return _joined.from_block_arrays(blocks, self.whole)

    def _split_buffers(self, words: jax.Array) -> Leaves:
        """Returns each buffer's part of the rows."""
        return fusion.cut(words, list(map(signs.word_count, self._lengths)), axis=1)

    def _from_buffers(self, buffers: Leaves, leaves: Arrangement) -> Leaves:
        """Returns the words of each array of a `Joined`, from those of each buffer."""
        # The server's error may be a little longer than its segment.
        needed = [signs.word_count(int(leaves.sizes[list(at)].sum())) for at in self.members]
        buffers = list(map(signs.fit, buffers, needed))
        parts: list[Leaves] = [[buffers[0][:, :0]] for _ in range(1 + len(leaves.large))]
        for run in sorted(self._runs(leaves)):
            span = Span(buffers[run.buffer], run.offset, run.length)
            parts[run.array].append(signs.concatenate([span]))
        return fusion.unfused([lax.concatenate(fusion.unfused(own), 1) for own in parts])

    def _scale_of_each_entry(self, scales: jax.Array, runs: list[_Run], shape: Shape) -> jax.Array:
        """Returns the scale of the segment that each entry of one array lies in."""
        firsts: dict[tuple[int, int], int] = {}
        for run in runs:
            length = self._lengths[run.buffer]
            last = run.offset + run.length - 1
            for segment in range(run.offset // length, last // length + 1) if run.length else ():
                first = run.start + max(0, segment * length - run.offset)
                firsts.setdefault((segment, run.buffer), first)
        result = jnp.zeros((), jnp.float32)
        for place, first in firsts.items():
            result = jnp.where(signs.is_at_or_after(first, shape), scales[place], result)
        return result


@functools.lru_cache(32)
def of(layout: Layout, fused: bool) -> Buffers:
    """Returns the buffers of these leaves."""
    members = _members(layout, fused)
    # With one worker, no segment can begin inside a leaf.
    end_to_end = layout.workers > 1 and len(members) < len(layout.splits)
    # A buffer's small leaves are neighbours, so that few runs and scales cover them.
    small = tuple(i for at in members for i in at if _joined.is_small(layout.splits[i]))
    whole = Arrangement(layout, small, 1 if end_to_end else layout.workers)
    served_splits = tuple(served_split(split, layout.workers) for split in layout.splits)
    served = Arrangement(dataclasses.replace(layout, splits=served_splits), small, 1)
    kind: Callable[..., Buffers] = _EndToEnd if end_to_end else _LeafByLeaf
    return kind(members, whole, served)
