"""Driving an exchange in rounds: with weights, with no state of its own, and perhaps late."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax import _axis, _trees
from demo_optax._shards import Layout
from demo_optax._specs import PerDevice
from demo_optax.exchange import _driver, _wire
from demo_optax.exchange._signs import MatrixSigns
from demo_optax.exchange.protocol import Exchange, Leaves, Round


class Flight(NamedTuple):
    """A round's payloads, each cut into a part for each step of the next round.

    Attributes:
        weights: The workers' weights in that round. All are 0 if nothing is on its way.
        outbox: This worker's payload, as arrays of shape (devices, steps, length).
        inbox: What has arrived. A gather's has an axis for the senders before the last.
    """

    weights: jax.Array
    outbox: PerDevice
    inbox: PerDevice


@dataclasses.dataclass(frozen=True)
class Stages:
    """An exchange's stages on one device, each from a fresh state."""

    exchange: Exchange
    layout: Layout
    round: Round
    number: jax.Array

    @property
    def gathers(self) -> bool:
        return self.exchange.moves[0] == "gather"

    def _fresh(self) -> Any:
        state = self.exchange.init(_driver.shards(self.layout), self.layout)
        counts = "count" in getattr(state, "_fields", ())
        return state._replace(count=self.number) if counts else state

    def send(self, leaves: Leaves) -> Any:
        return self.exchange.send(leaves, self._fresh(), self.layout, self.round)[0]

    def weighted(self, payload: Any) -> Any:
        """What this worker puts on the wire. Zeros stand for one that is left out."""
        weight = self.round.weights[self.round.position]

        def weigh(x: jax.Array) -> jax.Array:
            heavier = x if self.gathers else (weight * x).astype(x.dtype)
            return jnp.where(weight > 0, heavier, jnp.zeros_like(x))

        return jax.tree.map(weigh, payload)

    def receive(self, inbox: Any) -> Leaves:
        weights = self.round.weights
        round = self.round._replace(weights=jnp.where(weights.max() > 0, weights, 1))
        mean, _ = self.exchange.receive(inbox, self._fresh(), self.layout, round)
        return _driver.check_mean(self.exchange, mean, self.layout)

    def decode(self, payload: Any) -> Leaves:
        """What one payload stands for by itself."""
        alone = dataclasses.replace(
            self,
            layout=dataclasses.replace(self.layout, workers=1),
            round=Round(jnp.zeros((), jnp.int32), jnp.ones(1, jnp.float32)),
        )
        return alone.receive(jax.tree.map(lambda x: x[None], payload) if self.gathers else payload)

    def norm(self, payload: Any) -> jax.Array:
        """Of what a payload of whole tensors stands for."""
        if isinstance(self.exchange, MatrixSigns):
            return self.exchange.norm(payload, self.layout)
        return jnp.sqrt(_trees.squared_norm(self.decode(payload)))

    def subtract(self, leaves: Leaves, payload: Any, share: Any = 1.0) -> Leaves:
        """Takes what this worker's own payload decodes to out of `leaves`, if it counted."""
        sent = self.decode(payload)
        counted = self.round.weights[self.round.position] > 0
        return [jnp.where(counted, x - share * q, x) for x, q in zip(leaves, sent, strict=True)]


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Runs those stages on a worker's devices, and moves the payloads."""

    exchange: Exchange
    layout: Layout
    axis_name: _axis.AxisName
    every: int

    @staticmethod
    def check(exchange: Exchange) -> None:
        _driver.check(exchange)
        if tuple(exchange.moves) not in (("gather",), ("sum",)):
            raise ValueError(
                f"exchange has the moves {exchange.moves}, but a worker can only take what it sent "
                "out of its progress after a single gather or sum. To use this one, pass "
                "axis_name=None, and begin `outer` with demo_optax.compressed_mean(exchange, axis)."
            )

    def _run(self, fn: Any, own: Any, like: Any, weights: Any, number: Any, *rest: Any) -> Any:
        def on_device(own: Any, shared: Any) -> Any:
            exchange, round, number, rest = shared
            return fn(Stages(exchange, self.layout, round, number), *own, *rest)

        shared = (self.exchange, Round(_axis.index(self.axis_name), weights), number, rest)
        return _driver.per_shard(on_device, self.layout, own, shared, like)

    def at_once(self, progress: Leaves, weights: jax.Array, number: jax.Array) -> Any:
        """The mean of what the workers send, and the progress that is left."""

        def exchange(stages: Stages, progress: Leaves) -> Any:
            payload = stages.send(progress)
            inbox = _wire.move(self.exchange.moves[0], stages.weighted(payload), self.axis_name)
            return stages.receive(inbox), stages.subtract(progress, payload)

        return self._run(exchange, (progress,), (progress, progress), weights, number)

    @functools.cached_property
    def payload(self) -> Any:
        """One device's, as shapes."""

        def send() -> Any:
            round = Round(jnp.int32(0), jnp.ones(self.layout.workers, jnp.float32))
            stages = Stages(self.exchange, self.layout, round, jnp.int32(0))
            return stages.send(_driver.shards(self.layout))

        # `Split.total` needs the axes inside a worker to be bound.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            trace = jax.make_jaxpr(send, axis_env=self.layout.inner_axes, return_shape=True)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trace()[1])

    def describe(self) -> dict[str, Any]:
        """What a payload in flight depends on."""
        return {
            "workers": self.layout.workers,
            "every": self.every,
            "devices": self.layout.inner_axes,
            "axes": [split.axes for split in self.layout.splits],
            "payload": [(x.shape, x.dtype.name) for x in jax.tree.leaves(self.payload)],
            "exchange": _settings(self.exchange),
        }

    def _parts(self, payload: Any) -> tuple[jax.Array, ...]:
        """As (1, every, length) arrays: bytes for a gather, and each array by itself for a sum."""
        gathers = self.exchange.moves[0] == "gather"
        flat = [_wire.to_bytes(payload)] if gathers else map(jnp.ravel, jax.tree.leaves(payload))
        padded = (jnp.pad(x, (0, -x.size % self.every if x.size else self.every)) for x in flat)
        return tuple(x.reshape(1, self.every, -1) for x in padded)

    def _whole(self, parts: tuple[jax.Array, ...], senders: bool) -> Any:
        """Undoes `_parts`, for one payload or for a gather's inbox."""
        shapes = jax.tree.leaves(self.payload)
        if self.exchange.moves[0] == "sum":
            arrays = (
                x.ravel()[: s.size].reshape(s.shape) for x, s in zip(parts, shapes, strict=True)
            )
            return _trees.refill(self.payload, arrays)
        rows = parts[0][0].swapaxes(0, 1) if senders else parts[0]
        size = sum(x.size * x.dtype.itemsize for x in shapes)
        payloads = _wire.from_bytes(rows.reshape(len(rows), -1)[:, :size], self.payload)
        return payloads if senders else jax.tree.map(lambda x: x[0], payloads)

    def no_flight(self) -> Flight:
        devices = math.prod(size for _, size in self.layout.inner_axes)
        senders = (self.layout.workers,) * (self.exchange.moves[0] == "gather")
        parts = jax.eval_shape(self._parts, self.payload)

        def zeros(*middle: int) -> PerDevice:
            shape = (devices, self.every, *middle)
            return PerDevice(tuple(jnp.zeros((*shape, x.shape[-1]), x.dtype) for x in parts))

        return Flight(jnp.zeros(self.layout.workers, jnp.float32), zeros(), zeros(*senders))

    def launch(self, flight: Flight, progress: Leaves, weights: Any, number: jax.Array) -> Flight:
        def send(stages: Stages, progress: Leaves) -> PerDevice:
            return PerDevice(self._parts(stages.send(progress)))

        outbox = self._run(send, (progress,), flight.outbox, weights, number)
        return Flight(weights, outbox, flight.inbox)

    def fly(self, flight: Flight, step: jax.Array) -> Flight:
        """Moves one step's part."""

        def move(stages: Stages, outbox: PerDevice, inbox: PerDevice, step: jax.Array) -> PerDevice:
            parts = tuple(lax.dynamic_index_in_dim(x[0], step, keepdims=False) for x in outbox.rows)
            arrived = _wire.move(self.exchange.moves[0], stages.weighted(parts), self.axis_name)
            return PerDevice(
                tuple(x.at[0, step].set(new) for x, new in zip(inbox.rows, arrived, strict=True))
            )

        boxes = (flight.outbox, flight.inbox)
        return flight._replace(
            inbox=self._run(move, boxes, flight.inbox, flight.weights, None, step)
        )

    def land(self, flight: Flight, progress: Leaves, share: Any, number: jax.Array) -> Any:
        """The mean of what has arrived, and the progress less `share` of this worker's part."""

        def receive(stages: Stages, outbox: Any, inbox: Any, progress: Leaves, share: Any) -> Any:
            mean = stages.receive(self._whole(inbox.rows, senders=True))
            return mean, stages.subtract(progress, self._whole(outbox.rows, senders=False), share)

        own = (flight.outbox, flight.inbox, progress)
        return self._run(receive, own, (progress, progress), flight.weights, number, share)


def _settings(exchange: Exchange) -> Any:
    """Its name, and those fields that decide a format. Numbers that may be traced do not."""
    fields = getattr(exchange, "__dict__", {}).items()
    names = {key: value for key, value in fields if isinstance(value, str)}
    return type(exchange).__name__, names
