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

    Attributes:
        worker: This worker's error, shaped like the parameters.
        server: The error of the segments that this worker serves. Each leaf has shape (*shards,
            ⌈entries of a shard / workers⌉); a buffer's segment runs through those of its leaves.
        energy: The sum of squares of what this worker last sent.
        layout: The worker count, each leaf's shards, and which leaves share a buffer.
    """

    worker: optax.Updates
    server: optax.Updates
    energy: jax.Array
    layout: _layout.Record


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


def segment_length(entries: int, workers: int) -> int:
    return -(-entries // workers)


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
        energy=jnp.zeros((), jnp.float32),
        layout=_layout.record(layout),
    )


def localize(errors: OneBitErrors, axis_name: _axis.AxisName) -> OneBitErrors:
    """Types the errors as an exchange returns them, so that a branch may pass them through."""
    return OneBitErrors(*_axis.vary(tuple(errors[:3]), axis_name), errors.layout)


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

    def exchange(leaves: list[Any]) -> tuple[list[Any], jax.Array]:
        values, worker_errors, server_errors = map(list, zip(*leaves, strict=True))
        means = [
            jnp.zeros(value.shape, jnp.float32) if value.size == 0 else value for value in values
        ]
        energies = [jnp.zeros((), jnp.float32)] * len(leaves)

        def pick(arrays: list[jax.Array], members: list[int]) -> list[jax.Array]:
            return [arrays[i] for i in members]

        def put(arrays: list[jax.Array], members: list[int], new: Sequence[jax.Array]) -> None:
            for i, array in zip(members, new, strict=True):
                arrays[i] = array

        messages = []
        for members in buffers:
            message, new_errors, energies[members[0]] = _send(
                pick(values, members), pick(worker_errors, members), workers=workers
            )
            messages.append(message)
            put(worker_errors, members, new_errors)
        widths = [message.shape[1] for message in messages]
        received = _axis.all_to_all(jnp.concatenate(messages, axis=1), axis_name)

        replies = []
        for members, message in zip(buffers, packing.split(received, widths), strict=True):
            entries = sum(values[i].size for i in members)
            reply, new_errors = _serve(
                message, pick(server_errors, members), position, entries=entries
            )
            replies.append(reply)
            put(server_errors, members, new_errors)
        received = _axis.all_gather(jnp.concatenate(replies), axis_name)

        for members, reply in zip(buffers, packing.split(received, widths), strict=True):
            put(means, members, _receive(reply, shapes=tuple(values[i].shape for i in members)))
        outputs = list(zip(means, worker_errors, server_errors, strict=True))
        return outputs, jnp.stack(energies)[:, None]

    inputs = zip(*map(jax.tree.leaves, (tree, errors.worker, errors.server)), strict=True)
    with jax.named_scope("onebit_exchange"):
        outputs, energy = _shards.per_shard(exchange, splits, list(inputs))
    means, worker, server = zip(*outputs, strict=True)
    return _trees.refill(tree, means), OneBitErrors(
        _trees.refill(errors.worker, worker),
        _trees.refill(errors.server, server),
        energy[0],
        errors.layout,
    )


def _signed(positive: jax.Array, scale: jax.Array) -> jax.Array:
    return jnp.where(positive, scale, -scale)


def _join(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])


def _cut(flat: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Undoes `_join`, dropping or adding zeros at the end as the shapes require."""
    sizes = [math.prod(shape) for shape in shapes]
    flat = jnp.pad(flat[: sum(sizes)], (0, max(0, sum(sizes) - len(flat))))
    parts = packing.split(flat[None], sizes)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _write(positive: jax.Array, scale: jax.Array) -> jax.Array:
    """A row of bytes for each row of signs: the scale, then the packed signs."""
    header = lax.bitcast_convert_type(jnp.broadcast_to(scale, len(positive)), jnp.uint8)
    return jnp.concatenate([header, packing.pack(positive.astype(jnp.uint8), 1)], axis=1)


def _read(rows: jax.Array, length: int) -> jax.Array:
    scales = lax.bitcast_convert_type(rows[:, :_SCALE_BYTES], jnp.float32)
    return _signed(packing.unpack(rows[:, _SCALE_BYTES:], 1, length) == 1, scales[:, None])


@functools.partial(jax.jit, static_argnames="workers")
def _send(
    values: list[jax.Array], errors: list[jax.Array], *, workers: int
) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    owed = [value + error for value, error in zip(values, errors, strict=True)]
    entries = sum(leaf.size for leaf in owed)
    energy = jnp.sum(jnp.stack([jnp.sum(leaf**2) for leaf in owed]))
    scale = jnp.sqrt(energy / float(entries))
    positive = [leaf >= 0 for leaf in owed]
    (segments,) = _cut(_join(positive), [(workers, segment_length(entries, workers))])
    errors = [leaf - _signed(sign, scale) for leaf, sign in zip(owed, positive, strict=True)]
    return _write(segments, scale), errors, energy


@functools.partial(jax.jit, static_argnames="entries")
def _serve(
    message: jax.Array, errors: list[jax.Array], position: jax.Array, *, entries: int
) -> tuple[jax.Array, list[jax.Array]]:
    workers = len(message)
    length = segment_length(entries, workers)
    owed = _read(message, length).mean(axis=0) + _join(errors)[:length]
    # The last segments may end in padding, which never counts in a scale or an error.
    real_lengths = [min(length, max(0, entries - j * length)) for j in range(workers)]
    real_length = jnp.array(real_lengths, jnp.int32)[position]
    real = jnp.arange(length) < real_length if entries % workers else True
    owed = jnp.where(real, owed, 0)
    scale = jnp.sqrt(jnp.sum(owed**2) / jnp.maximum(real_length, 1).astype(jnp.float32))
    error = jnp.where(real, owed - _signed(owed >= 0, scale), 0)
    return _write(owed[None] >= 0, scale)[0], _cut(error, [leaf.shape for leaf in errors])


@functools.partial(jax.jit, static_argnames="shapes")
def _receive(reply: jax.Array, *, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    length = segment_length(sum(map(math.prod, shapes)), len(reply))
    return _cut(_read(reply, length).ravel(), shapes)
