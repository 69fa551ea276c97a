"""The 1-bit average, with error feedback on the workers and on the servers."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax import hooks
from demo_optax._base import _trees
from demo_optax._base._types import Scalar
from demo_optax._layout import _record
from demo_optax._layout._shards import Layout, Split
from demo_optax.exchange import _buffers, _relayout
from demo_optax.exchange._buffers import Buffer, segment_length, unsent
from demo_optax.exchange.protocol import Exchange, Leaves, Payload, Round
from demo_optax.kernels import packing


class OneBitErrors(NamedTuple):
    """What the 1-bit exchange has not delivered yet.

    An error is stored as the value that was quantised, and its scale. Subtracting at the next
    exchange saves a pass over the model and a temporary copy of it.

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
    layout: _record.Record


class _Signs(NamedTuple):
    """Quantised segments: [..., 1] scales, and [..., bytes] with a bit for each entry."""

    scale: jax.Array
    bits: jax.Array

    @classmethod
    def of(
        cls, owed: Leaves, scale: jax.Array, buffer: Buffer, count: int, length: int
    ) -> "_Signs":
        """As [count, rows, ...], for `count` segments of each of the buffer's rows."""
        parts = zip(owed, buffer.counts, strict=True)
        positive = buffer.join([(x >= 0).astype(jnp.uint8).reshape(n, -1) for x, n in parts])
        bits = packing.pack(_buffers.fit(positive, count * length).reshape(-1, length), 1)
        bits = bits.reshape(buffer.rows, count, -1).swapaxes(0, 1)
        return cls(jnp.broadcast_to(scale, (count, *scale.shape)), bits)

    def values(self, length: int) -> jax.Array:
        return jnp.where(packing.unpack_bits(self.bits, length) == 1, self.scale, -self.scale)


@dataclasses.dataclass(frozen=True)
class OneBit(Exchange):
    """Signs, scaled to the root mean square of what they stand for.

    Leaves are joined into buffers, each with one scale. Worker j serves segment j of every buffer:
    a scatter brings it everyone's signs for that segment, and a gather spreads the signs of their
    mean. So the download does not grow with the workers.

    Args:
        fused: Whether leaves that are sharded alike share a buffer. Otherwise each has its own.

    References:
        Tang et al., 1-bit Adam, https://arxiv.org/abs/2102.02888
    """

    fused: bool = False

    moves = ("scatter", "gather")

    def init(self, params: Leaves, layout: Layout) -> OneBitErrors:
        def per_leaf(split: Split, length: int) -> jax.Array:
            return jnp.zeros((*_buffers.leading(split), length), jnp.float32)

        entries = [_buffers.entries(split) for split in layout.splits]
        lengths = [segment_length(count, layout.workers) for count in entries]
        return OneBitErrors(
            worker=optax.tree.zeros_like(params, jnp.float32),
            server=list(map(per_leaf, layout.splits, lengths)),
            scales=[per_leaf(split, 2) for split in layout.splits],
            position=jnp.zeros((), jnp.int32),
            layout=_record.make(_buffers.describe(layout, self.fused)),
        )

    def send(
        self, tree: Leaves, state: OneBitErrors, layout: Layout, round: Round
    ) -> tuple[Payload, OneBitErrors]:
        worker = list(state.worker)
        scales = list(state.scales)
        payload = []
        for at, buffer in _buffers.group(layout, self.fused):
            parts = ([x[i] for i in at] for x in (tree, worker, scales))
            signs, *new = _send(*parts, buffer=buffer, workers=layout.workers)
            payload.append(signs)
            for i, owed, scale in zip(at, *new, strict=True):
                worker[i] = owed
                scales[i] = scale
        return payload, state._replace(worker=worker, scales=scales)

    def relay(
        self, i: int, inbox: Payload, state: OneBitErrors, layout: Layout, round: Round
    ) -> tuple[Payload, OneBitErrors]:
        server = list(state.server)
        scales = list(state.scales)
        payload = []
        for (at, buffer), signs in zip(_buffers.group(layout, self.fused), inbox, strict=True):
            parts = ([x[i] for i in at] for x in (server, scales))
            reply, *new = _serve(signs, *parts, round.position, buffer=buffer)
            payload.append(reply)
            for i, owed, scale in zip(at, *new, strict=True):
                server[i] = owed
                scales[i] = scale
        position = round.position if payload else state.position
        return payload, state._replace(server=server, scales=scales, position=position)

    def receive(
        self, inbox: Payload, state: OneBitErrors, layout: Layout, round: Round
    ) -> tuple[Leaves, OneBitErrors]:
        means: dict[int, jax.Array] = {}
        for (at, buffer), signs in zip(_buffers.group(layout, self.fused), inbox, strict=True):
            means.update(zip(at, _receive(signs, buffer=buffer), strict=True))
        shapes = enumerate(split.shard_shape for split in layout.splits)
        return [means[i].reshape(s) if i in means else jnp.zeros(s, "f4") for i, s in shapes], state


def _owed(values: Leaves, last: Leaves, scales: Leaves, which: int) -> Leaves:
    """The values plus the last error. In any other shape than the stored one, XLA would copy it."""
    return [
        value.reshape(old.shape) + unsent(old, scale[..., which, *[None] * which])
        for value, old, scale in zip(values, last, scales, strict=True)
    ]


def _rms(owed: Leaves, entries: Scalar, buffer: Buffer) -> jax.Array:
    sums = sum(jnp.sum(part.reshape(buffer.rows, -1) ** 2, axis=1, keepdims=True) for part in owed)
    return jnp.sqrt(sums / jnp.maximum(entries, 1.0))


def _with_scale(scales: Leaves, which: int, scale: jax.Array) -> Leaves:
    chosen = np.arange(2)[None] == which
    return [jnp.where(chosen, scale, old.reshape(-1, 2)).reshape(old.shape) for old in scales]


@functools.partial(jax.jit, static_argnames=("buffer", "workers"))
def _send(
    values: Leaves, last: Leaves, scales: Leaves, *, buffer: Buffer, workers: int
) -> tuple[_Signs, Leaves, Leaves]:
    """Compresses the values plus the worker's error, and returns the new error's parts."""
    owed = _owed(values, last, scales, 0)
    scale = _rms(owed, float(buffer.entries), buffer)
    signs = _Signs.of(owed, scale, buffer, workers, segment_length(buffer.entries, workers))
    return signs, owed, _with_scale(scales, 0, scale)


@functools.partial(jax.jit, static_argnames="buffer")
def _serve(
    inbox: _Signs, last: Leaves, scales: Leaves, position: jax.Array, *, buffer: Buffer
) -> tuple[_Signs, Leaves, Leaves]:
    """Compresses the mean of this worker's segment plus the server's error."""
    workers = len(inbox.bits)
    length = segment_length(buffer.entries, workers)
    widths = [x.shape[-1] for x in last]
    owed = _owed(buffer.cut(inbox.values(length).mean(axis=0), widths), last, scales, 1)
    # A segment may end in padding, which never counts in a scale or an error.
    real = np.clip(buffer.entries - length * np.arange(workers), 0, length)
    if doubtful := buffer.length(widths) - real.min():
        tail = jnp.arange(doubtful) < jnp.asarray(real - real.min(), jnp.int32)[position]
        mask = jnp.pad(tail, (int(real.min()), 0), constant_values=True)[None]
        pairs = zip(buffer.cut(mask, widths), owed, strict=True)
        owed = [jnp.where(m.reshape(-1, *x.shape[1:]), x, 0) for m, x in pairs]
    scale = _rms(owed, jnp.asarray(real.astype(np.float32))[position], buffer)
    reply = jax.tree.map(lambda x: x[0], _Signs.of(owed, scale, buffer, 1, length))
    return reply, owed, _with_scale(scales, 1, scale)


@functools.partial(jax.jit, static_argnames="buffer")
def _receive(inbox: _Signs, *, buffer: Buffer) -> Leaves:
    by_row = jax.tree.map(lambda x: x.swapaxes(0, 1), inbox)
    values = by_row.values(segment_length(buffer.entries, len(inbox.bits)))
    return buffer.cut(values.reshape(buffer.rows, -1), buffer.widths)


def forget(errors: OneBitErrors, condition: jax.Array) -> OneBitErrors:
    """Drops the errors if `condition` holds."""
    arrays = jax.tree.map(lambda leaf: jnp.where(condition, 0, leaf), tuple(errors[:3]))
    return OneBitErrors._make((*arrays, *errors[3:]))


@hooks.metrics.register(OneBitErrors)
def _metrics(errors: OneBitErrors) -> dict[str, jax.Array]:
    """The norms of the two errors."""
    worker = jax.tree.map(_buffers.worker_error, errors.worker, errors.scales)
    server = jax.tree.map(_buffers.server_error, errors.server, errors.scales)
    return {
        "onebit/worker_error_norm": jnp.sqrt(_trees.squared_norm(worker) / errors.position.size),
        "onebit/server_error_norm": jnp.sqrt(_trees.squared_norm(server)),
    }


@hooks.resize.register(OneBitErrors)
def _resize(fresh: OneBitErrors, old: OneBitErrors) -> OneBitErrors:
    """Moves both errors into the workers' own, in the fresh layout."""
    before = _record.read(old.layout)
    after = _record.read(fresh.layout)
    if before == after:
        return old
    shapes = ([leaf[0] for leaf in layout["leaves"]] for layout in (before, after))
    _relayout.check_shapes("worker", fresh.worker, *shapes)
    by_worker = (jax.tree.leaves(old[i]) for i in range(3))
    worker, server, scales = ([x if old.position.ndim else x[None] for x in xs] for xs in by_worker)
    owed = _relayout.onebit_owed(worker, server, scales, before)
    # With the fresh scales of zero, the stored value is the error itself.
    owed = [np.broadcast_to(x, old.position.shape + x.shape) for x in owed]
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (fresh.server, fresh.scales))
    return fresh._replace(worker=_trees.refill(old.worker, owed), server=zeros[0], scales=zeros[1])
