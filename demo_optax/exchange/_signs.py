"""`local_demo`'s exchange: a sign from each group of a matrix's DCT coefficients."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax._compiler import _xla
from demo_optax._layout import _stacks
from demo_optax._layout._shards import Layout, Split
from demo_optax.compression import bases, coefficients, packing, quantize
from demo_optax.compression.coefficients import Code
from demo_optax.compression.matrices import View
from demo_optax.compression.tiling import Tiling, choose
from demo_optax.exchange.protocol import Exchange, Leaves, Payload, Round

SIDE = 64
# A vector has few entries and no structure for the DCT, so it sends this many times the share.
_VECTOR_SHARE = 8


class _Format(NamedTuple):
    """How a stack of leaves is sent. No tile or scale spans two of its matrices."""

    split: Split
    view: View
    tiling: Tiling
    code: Code

    @property
    def basis(self) -> bases.Basis:
        return [bases.dct(side) for side in self.tiling.sides] if self.view.rows else None

    @property
    def fields(self) -> list[tuple[tuple[int, int], int]]:
        """The shape and the bits of its indices, its signs and its scales."""
        kept, scales = (self.tiling.count, self.code.k), (self.tiling.shape[0], 1)
        return [(kept, self.code.widths[0]), (kept, 1), (scales, quantize.SCALE_BITS)]


@dataclasses.dataclass(frozen=True)
class MatrixSigns(Exchange):
    """Each group of `SIDE²/top_k` coefficients sends its largest, as an index and a sign.

    Each matrix has one scale, the mean magnitude of what it sends. A view with no rows is a vector.
    """

    top_k: int
    views: tuple[View, ...]

    moves = ("gather",)
    stored_as = ("MatrixSigns", ())

    def _format(self, split: Split, view: View) -> _Format:
        shape, whole = view.shape(split.shard_shape), view.shape(split.shape)
        group = -(-(SIDE**2) // self.top_k)
        if view.rows:
            tiling = choose(whole[1:], shape[1:], SIDE)
            tiling = Tiling(shape, (1, *tiling.tile), tiling.sides)
        else:
            tiling = Tiling(shape, (1, 1, min(SIDE, shape[2])), ())
            group = -(-group // _VECTOR_SHARE)
        return _Format(
            split, view, tiling, Code(tiling.entries, -(-tiling.entries // group), 1, True)
        )

    def _formats(self, layout: Layout) -> dict[tuple[int, ...], _Format]:
        """By the positions of each stack's leaves. Empty ones send nothing."""
        stacks = _stacks.group(layout, self.views)
        return {
            stack.members: self._format(stack, self.views[stack.members[0]].stacked())
            for stack in stacks
            if math.prod(stack.shape)
        }

    def for_leaves(self, positions: Sequence[int]) -> "MatrixSigns":
        return dataclasses.replace(self, views=tuple(self.views[i] for i in positions))

    def tile_shape(self, position: int, split: Split) -> tuple[int, ...]:
        view = self.views[position]
        tile = self._format(split, view).tiling.tile
        return tile[1:] if view.rows else tile[2:]

    def payload_bytes(self, layout: Layout) -> int:
        fields = [field for form in self._formats(layout).values() for field in form.fields]
        return sum(-(-math.prod(shape) * bits // 8) for shape, bits in fields)

    def init(self, params: Leaves, layout: Layout) -> optax.EmptyState:
        return optax.EmptyState()

    def send(
        self, tree: Leaves, state: optax.EmptyState, layout: Layout, round: Round
    ) -> tuple[Payload, optax.EmptyState]:
        fields, widths = [], []
        for members, form in self._formats(layout).items():
            indices, values = _choose(_stacks.join([tree[i] for i in members]), form)
            sizes = jnp.abs(values).reshape(form.tiling.shape[0], -1).mean(axis=1, keepdims=True)
            shards = math.prod(form.split.pieces[dim] for dim in form.view.within)
            scales, _ = quantize.encode(form.split.total(sizes, form.view.within) / shards, 16)
            fields += [indices, (values >= 0).astype(jnp.uint32), scales]
            widths += [bits for _, bits in form.fields]
        return packing.pack_fields(fields, widths), state

    def _unpack(
        self, inbox: jax.Array, layout: Layout
    ) -> list[tuple[tuple[int, ...], _Format, Leaves]]:
        """Each stack's members and format, and its indices, signs and scales."""
        formats = self._formats(layout)
        described = [field for form in formats.values() for field in form.fields]
        fields = packing.unpack_fields(inbox, [s for s, _ in described], [b for _, b in described])
        return [(*item, fields[3 * i : 3 * i + 3]) for i, item in enumerate(formats.items())]

    def payload_norm(self, payload: jax.Array, layout: Layout) -> jax.Array:
        """Of a payload's coefficients, from its scales alone."""
        squares = [
            jnp.mean(quantize.decode(scales, scales, 16) ** 2) * signs.size
            for *_, (_, signs, scales) in self._unpack(payload[None], layout)
        ]
        return jnp.sqrt(sum(squares, jnp.float32(0)))

    def receive(
        self, inbox: Payload, state: optax.EmptyState, layout: Layout, round: Round
    ) -> tuple[Leaves, optax.EmptyState]:
        means: dict[int, jax.Array] = {}
        for members, form, fields in self._unpack(inbox, layout):
            mean = _mean(*fields, round.weights, form)
            means.update(zip(members, _stacks.unstack(mean), strict=True))
        shapes = enumerate(split.shard_shape for split in layout.splits)
        return [means[i] if i in means else jnp.zeros(s, jnp.float32) for i, s in shapes], state


@functools.partial(jax.jit, static_argnums=1)
def _choose(stack: jax.Array, form: _Format) -> tuple[jax.Array, jax.Array]:
    tiles = form.tiling.split(form.view.matrices(stack))
    return form.code.choose(bases.forward(tiles, form.basis))


@functools.partial(jax.jit, static_argnums=4)
def _mean(
    indices: jax.Array, signs: jax.Array, scales: jax.Array, weights: jax.Array, form: _Format
) -> jax.Array:
    values = quantize.decode(signs.reshape(*scales.shape[:2], -1), scales, 1).reshape(signs.shape)
    indices, values = _xla.unfused((form.code.indices(indices), values))
    mean = coefficients.mean(indices, values, weights, form.basis, form.tiling)
    return form.view.leaf(mean, form.split.shard_shape)
