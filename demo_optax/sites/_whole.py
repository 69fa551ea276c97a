"""A round's equations on a whole model at once, from and to a payload's bytes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _trees
from demo_optax._base._types import Scalar
from demo_optax._layout._shards import Layout
from demo_optax.exchange.protocol import Payload, Round
from demo_optax.rounds import codec, equations
from demo_optax.rounds.codec import Codec
from demo_optax.rounds.equations import Own, Recipe, Shared
from demo_optax.sites import _format
from demo_optax.sites._runner import Runner


def weights_of(steps: list[int]) -> np.ndarray:
    weights = np.zeros(codec.padded_senders(len(steps)), np.float32)
    weights[: len(steps)] = np.divide(steps, max([1, *steps]))
    return weights


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The functions that a site compiles. Each may use up its first argument."""

    recipe: Recipe
    layout: Layout

    def alone(self, number: jax.Array) -> Codec:
        return Codec.for_equals(self.recipe.exchange, self.layout, number)

    def encode(self, progress: optax.Updates, number: jax.Array) -> Payload:
        return codec.on_device(equations.encode(self.alone(number), _own(progress)))

    def land(self, shared: Shared, number: jax.Array, inbox: Payload, weights: jax.Array) -> Shared:
        layout = dataclasses.replace(self.layout, workers=len(weights))
        senders = Codec(self.recipe.exchange, layout, Round(jnp.int32(0), weights), number)
        return equations.land(self.recipe, senders, shared, codec.of_device(inbox), {})[1]

    def settle(
        self, progress: optax.Updates, number: jax.Array, payload: Payload, age: Scalar
    ) -> optax.Updates:
        sent = codec.of_device(payload)
        return equations.settle(self.recipe, self.alone(number), _own(progress), sent, age).progress


def _own(progress: optax.Updates) -> Own:
    """Encoding and settling read nothing else."""
    return Own(progress, None, jnp.float32(0))


class Whole:
    """It serves any recipe, and its temporaries grow with the model."""

    def __init__(self, recipe: Recipe, layout: Layout, runner: Runner, donate: bool) -> None:
        self.traced, self.runner, self.donate = Traced(recipe, layout), runner, donate
        self.shapes = codec.payload_shapes(recipe.exchange, layout)

    def encode(self, progress: optax.Updates, number: int) -> bytes:
        payload = self.runner.fetch(self.traced.encode, progress, np.int32(number))
        return b"".join(x.tobytes() for x in jax.tree.leaves(payload))

    def land(self, shared: Shared, number: int, payloads: list[bytes], steps: list[int]) -> Shared:
        weights = weights_of(steps)

        def join(like: jax.ShapeDtypeStruct, *arrays: np.ndarray) -> np.ndarray:
            """What a collective would have made of them."""
            zeros = np.zeros(like.shape, like.dtype)
            if codec.gathers(self.traced.recipe.exchange):
                return np.stack([*arrays, *[zeros] * (len(weights) - len(arrays))])
            return np.asarray(sum(map(np.multiply, weights, arrays), zeros), like.dtype)

        inbox = jax.tree.map(join, self.shapes, *map(self._arrays, payloads))
        args = (shared, np.int32(number), inbox, weights)
        return self.runner.run(self.traced.land, shared, *args, donate=self.donate)

    def settle(
        self, progress: optax.Updates, number: int, payload: bytes, age: int
    ) -> optax.Updates:
        args = (progress, np.int32(number), self._arrays(payload), np.float32(age))
        return self.runner.run(self.traced.settle, progress, *args, donate=self.donate)

    def norm(self, payload: bytes) -> float:
        """It runs on one device of one process, from any thread."""
        return float(self._norm(self._arrays(payload)))

    @functools.cached_property
    def _norm(self) -> Callable[[Payload], jax.Array]:
        return jax.jit(lambda payload: self.traced.alone(jnp.int32(0)).norm(payload))

    def _arrays(self, payload: bytes) -> Payload:
        arrays, start = [], _format.HEADER_BYTES
        for x in jax.tree.leaves(self.shapes):
            arrays.append(np.frombuffer(payload, x.dtype, x.size, start).reshape(x.shape))
            start += arrays[-1].nbytes
        return _trees.refill(self.shapes, arrays)
