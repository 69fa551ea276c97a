"""The 1-bit average, with error feedback on the workers and on the servers.

Leaves are joined into buffers, each with one scale. Worker j serves segment j of every buffer:
an all-to-all brings it everyone's signs for that segment, and an all-gather spreads the signs of
their mean.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax import _axis, _layout, _shards, _trees
from demo_optax.compression import packing

_SCALE_BYTES = 4


class OneBitErrors(NamedTuple):
    """What the 1-bit exchange has not delivered yet.

    An error is stored as the value that was quantised, and its scale: see `unsent`. Subtracting
    at the next exchange saves a pass over the model and a temporary copy of it.

    Attributes:
        worker: What this worker last quantised, shaped like the parameters.
        server: The same for the segments that it serves. Each leaf has shape (*shards,
            ⌈entries of a shard / workers⌉); a buffer's segment runs through those of its leaves.
        scales: For each leaf, (*shards, 2): the scale of `worker`, and that of `server`.
        position: Which segment this worker served.
        layout: The worker count, each leaf's shards, and which leaves share a buffer.
    """

    worker: optax.Updates
    server: optax.Updates
    scales: optax.Updates
    position: jax.Array
    layout: _layout.Record


class _Leaf(NamedTuple):
    """One device's part of a leaf, on its way through the exchange."""

    value: jax.Array
    worker: jax.Array
    server: jax.Array
    scales: jax.Array


class _Signs(NamedTuple):
    """Rows of quantised values: [rows, length] bits, and [rows, 1] scales."""

    positive: jax.Array
    scale: jax.Array

    def values(self) -> jax.Array:
        return jnp.where(self.positive == 1, self.scale, -self.scale)


def unsent(value: Any, scale: Any) -> Any:
    """The error of quantising `value`. It takes NumPy arrays too."""
    return value - scale * (2 * (value >= 0).astype(value.dtype) - 1)


def worker_error(value: Any, scales: Any) -> Any:
    """A leaf's error, from its `worker` and its `scales`, with or without a worker axis."""
    pieces = scales.shape[:-1]
    blocks = [n for size, p in zip(value.shape, pieces, strict=True) for n in (p, size // p)]
    scale = scales[..., 0].reshape([n for p in pieces for n in (p, 1)])
    return unsent(value.reshape(blocks), scale).reshape(value.shape)


def server_error(value: Any, scales: Any) -> Any:
    """The same from its `server`, where padding is zero."""
    return unsent(value, scales[..., 1:]) * (value != 0).astype(value.dtype)


def segment_length(entries: int, workers: int) -> int:
    return -(-entries // workers)


def _lay_out(tree: Any, workers: int, fused: bool) -> tuple[list[_shards.Split], dict[str, Any]]:
    splits = _shards.splits(tree)
    buffers: dict[Any, list[int]] = {}
    for i, split in enumerate(splits):
        if math.prod(split.shape):
            # A replicated leaf beside a sharded one would get another scale on each shard.
            buffers.setdefault(frozenset(sum(split.axes, ())) if fused else i, []).append(i)
    # The mesh axes say which shards of a buffer's leaves lie on the same device.
    leaves = [(split.shape, split.pieces, split.axes) for split in splits]
    layout = {"workers": workers, "buffers": list(buffers.values()), "leaves": leaves}
    return splits, layout | {"mesh": _shards.sizes({a for s in splits for a in sum(s.axes, ())})}


def init(params: optax.Params, axis_name: _axis.AxisName, fused: bool = False) -> OneBitErrors:
    workers = _shards.worker_count(axis_name)
    splits, layout = _lay_out(params, workers, fused)
    server = [
        jnp.zeros((*split.pieces, segment_length(math.prod(split.shard_shape), workers)), "float32")
        for split in splits
    ]
    return OneBitErrors(
        worker=_trees.float32_zeros(params),
        server=_trees.refill(params, server),
        scales=_trees.refill(params, [jnp.zeros((*s.pieces, 2), jnp.float32) for s in splits]),
        position=jnp.zeros((), jnp.int32),
        layout=_layout.record(layout),
    )


def localize(errors: OneBitErrors, axis_name: _axis.AxisName) -> OneBitErrors:
    """Types the errors as an exchange returns them, so that a branch may pass them through."""
    return OneBitErrors._make((*_axis.vary(tuple(errors[:-1]), axis_name), errors.layout))


def forget(errors: OneBitErrors, condition: jax.Array) -> OneBitErrors:
    """Drops the errors if `condition` holds."""
    arrays = jax.tree.map(lambda leaf: jnp.where(condition, 0, leaf), tuple(errors[:3]))
    return OneBitErrors._make((*arrays, *errors[3:]))


def mean(
    tree: optax.Updates, errors: OneBitErrors, axis_name: _axis.AxisName, fused: bool = False
) -> tuple[optax.Updates, OneBitErrors]:
    """Averages a float32 tree. With `fused`, leaves share a scale instead of having their own."""
    workers = _axis.size(axis_name)
    splits, layout = _lay_out(tree, workers, fused)
    _layout.check(errors.layout, layout, "worker count or sharding")
    buffers = layout["buffers"]
    if not buffers:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, jnp.float32), tree), errors
    position = _axis.index(axis_name)

    def exchange(leaves: list[_Leaf], position: jax.Array) -> tuple[list[_Leaf], None]:
        sent = [_send([leaves[i] for i in members], workers=workers) for members in buffers]
        groups, messages = zip(*sent, strict=True)
        lengths = [message.positive.shape[1] for message in messages]
        messages = _read(_axis.all_to_all(_write(messages), axis_name), lengths)

        served = map(_serve, groups, messages, [position] * len(groups))
        groups, replies = zip(*served, strict=True)
        replies = _read(_axis.all_gather(_write(replies)[0], axis_name), lengths)
        groups = tuple(map(_receive, groups, replies))

        done = dict(zip(sum(buffers, []), sum(groups, []), strict=True))
        outputs = [
            done[i] if i in done else leaf._replace(value=jnp.zeros(leaf.value.shape, jnp.float32))
            for i, leaf in enumerate(leaves)
        ]
        return outputs, None

    trees = (tree, errors.worker, errors.server, errors.scales)
    with jax.named_scope("onebit_exchange"):
        inputs = list(map(_Leaf, *map(jax.tree.leaves, trees)))
        outputs, _ = _shards.per_shard(exchange, splits, inputs, position)
    means, worker, server, scales = map(_trees.refill, trees, zip(*outputs, strict=True))
    return means, OneBitErrors(worker, server, scales, position, errors.layout)


def _join(arrays: Sequence[jax.Array]) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0].ravel()
    return _trees.unfused(jnp.concatenate([array.ravel() for array in _trees.unfused(arrays)]))


def _cut(flat: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Undoes `_join`, dropping or adding zeros at the end as the shapes require."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = jnp.pad(flat[: sum(sizes)], (0, max(0, sum(sizes) - len(flat))))
    parts = packing.split(flat[None], sizes)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _rms(parts: Sequence[jax.Array], entries: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(part**2) for part in parts) / jnp.maximum(entries, 1.0))


def _set_scale(scales: jax.Array, which: int, scale: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(2).reshape(scales.shape) == which, scale, scales)


def _write(buffers: Sequence[_Signs]) -> jax.Array:
    """A row of bytes for each row of signs: every buffer's scale, then every buffer's bits."""
    scales = jnp.concatenate([buffer.scale for buffer in buffers], axis=1)
    header = lax.bitcast_convert_type(scales, jnp.uint8).reshape(len(scales), -1)
    return jnp.concatenate([header, *(packing.pack(b.positive, 1) for b in buffers)], axis=1)


def _read(rows: jax.Array, lengths: Sequence[int]) -> tuple[_Signs, ...]:
    header, packed = jnp.split(_trees.unfused(rows), [_SCALE_BYTES * len(lengths)], axis=1)
    scales = lax.bitcast_convert_type(header.reshape(len(rows), -1, _SCALE_BYTES), jnp.float32)
    positive = packing.unpack_bits(packed, lengths)
    return tuple(map(_Signs, positive, jnp.split(scales, len(lengths), axis=1)))


def _quantize(owed: Sequence[jax.Array], scale: jax.Array, rows: int, length: int) -> _Signs:
    positive = _join([(part >= 0).astype(jnp.uint8) for part in owed])
    return _Signs(_cut(positive, [(rows, length)])[0], jnp.broadcast_to(scale, (rows, 1)))


@functools.partial(jax.jit, static_argnames="workers")
def _send(leaves: list[_Leaf], *, workers: int) -> tuple[list[_Leaf], _Signs]:
    old_scale = leaves[0].scales.ravel()[0]
    owed = [leaf.value + unsent(leaf.worker, old_scale) for leaf in leaves]
    entries = sum(part.size for part in owed)
    scale = _rms(owed, float(entries))
    leaves = [
        leaf._replace(worker=part, scales=_set_scale(leaf.scales, 0, scale))
        for leaf, part in zip(leaves, owed, strict=True)
    ]
    return leaves, _quantize(owed, scale, workers, segment_length(entries, workers))


@jax.jit
def _serve(leaves: list[_Leaf], message: _Signs, position: jax.Array) -> tuple[list[_Leaf], _Signs]:
    (workers, length), entries = message.positive.shape, sum(leaf.value.size for leaf in leaves)
    shapes, old_scale = [leaf.server.shape for leaf in leaves], leaves[0].scales.ravel()[1]
    means = _cut(message.values().mean(axis=0), shapes)
    owed = [mean + unsent(leaf.server, old_scale) for mean, leaf in zip(means, leaves, strict=True)]
    # A segment may end in padding, which never counts in a scale or an error.
    real_lengths = [min(length, max(0, entries - j * length)) for j in range(workers)]
    real_length = jnp.array(real_lengths, jnp.int32)[position]
    if any(leaf.value.size % workers for leaf in leaves):
        real = jnp.arange(sum(part.size for part in owed), dtype=jnp.int32) < real_length
        owed = list(map(jnp.where, _cut(real, shapes), owed, [0] * len(owed)))
    scale = _rms(owed, real_length.astype(jnp.float32))
    leaves = [
        leaf._replace(server=part, scales=_set_scale(leaf.scales, 1, scale))
        for leaf, part in zip(leaves, owed, strict=True)
    ]
    return leaves, _quantize(owed, scale, 1, length)


@jax.jit
def _receive(leaves: list[_Leaf], reply: _Signs) -> list[_Leaf]:
    means = _cut(reply.values().ravel(), [leaf.value.shape for leaf in leaves])
    return [leaf._replace(value=value) for leaf, value in zip(leaves, means, strict=True)]
