"""A round's equations on a whole model at once, from and to a payload's bytes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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

Numbers = Mapping[str, float]


def weights_of(shares: Sequence[float]) -> np.ndarray:
    weights = np.zeros(codec.padded_senders(len(shares)), np.float32)
    weights[: len(shares)] = np.divide(shares, max(shares, default=0) or 1)
    return weights


def traced_numbers(numbers: Numbers | None) -> dict[str, np.float32]:
    return {name: np.float32(value) for name, value in (numbers or {}).items()}


class Group(NamedTuple):
    """The payloads of a round that are decoded as of round `made`."""

    made: jax.Array
    inbox: Payload
    weights: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """The functions that a site compiles. Each may use up its first argument."""

    recipe: Recipe
    layout: Layout

    def alone(self, number: jax.Array) -> Codec:
        return Codec.for_equals(self.recipe.exchange, self.layout, number)

    def encode(self, progress: optax.Updates, number: jax.Array) -> tuple[Payload, jax.Array]:
        """The payload, and its norm."""
        payload = codec.on_device(equations.encode(self.alone(number), _own(progress)))
        return payload, self.alone(number).norm(payload)

    def land(
        self, shared: Shared, number: jax.Array, groups: list[Group], numbers: Numbers
    ) -> Shared:
        total, means = jnp.sum(jnp.stack([group.weights for group in groups])), []
        for made, inbox, weights in groups:
            layout = dataclasses.replace(self.layout, workers=len(weights))
            senders = Codec(self.recipe.exchange, layout, Round(jnp.int32(0), weights), made)
            means.append(senders.mean(codec.of_device(inbox)))
            if len(groups) > 1:
                means[-1] = optax.tree.scale(weights.sum() / total, means[-1])
        mean, extra = (
            functools.reduce(optax.tree.add, means),
            {"run_numbers": numbers} if numbers else {},
        )
        return equations.move(self.recipe, shared, mean, total > 0, number, extra)[1]

    def products(
        self, progress: optax.Updates, number: jax.Array, inbox: Payload
    ) -> tuple[jax.Array, jax.Array]:
        """The progress's inner product with each sender's payload, and with itself."""
        leaves = jax.tree.leaves(_trees.float32(progress))
        return self.alone(number).products(inbox, leaves), _trees.squared_norm(leaves)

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
        self.payload_bytes = _format.HEADER_BYTES + _trees.size_in_bytes(self.shapes)

    def encode(self, progress: optax.Updates, number: int) -> tuple[bytes, float]:
        payload, norm = self.runner.fetch(self.traced.encode, progress, np.int32(number))
        return b"".join(x.tobytes() for x in jax.tree.leaves(payload)), float(norm)

    def land(
        self,
        shared: Shared,
        number: int,
        payloads: list[bytes],
        shares: Sequence[float],
        numbers: Numbers | None = None,
    ) -> Shared:
        weights, made = weights_of(shares), [self._made(x, number) for x in payloads]
        groups = []
        for one in sorted({x for x, share in zip(made, shares, strict=True) if share} or {number}):
            own = weights * np.pad(np.equal(made, one), (0, len(weights) - len(made)))
            groups.append(Group._make((np.int32(one), self._inbox(payloads, own), own)))
        args = (shared, np.int32(number), groups, traced_numbers(numbers))
        return self.runner.run(self.traced.land, shared, *args, donate=self.donate)

    def products(
        self, progress: optax.Updates, number: int, payloads: list[bytes]
    ) -> tuple[np.ndarray, float]:
        """The progress's inner product with each payload, and with itself."""

        def of(made: int, inbox: Payload) -> tuple[np.ndarray, float]:
            return self.runner.fetch(self.traced.products, progress, np.int32(made), inbox)

        if codec.gathers(self.traced.recipe.exchange) and not self._depends_on_the_round:
            products, own = of(number, self._inbox(payloads, weights_of([1] * len(payloads))))
            return products[: len(payloads)], own
        rows = (jax.tree.map(lambda x: x[None], self._arrays(payload)) for payload in payloads)
        found = list(map(of, (self._made(payload, number) for payload in payloads), rows))
        return np.concatenate([product for product, _ in found]), found[0][1]

    @functools.cached_property
    def _depends_on_the_round(self) -> bool:
        return codec.depends_on_the_round(self.traced.recipe.exchange, self.traced.layout)

    def _made(self, payload: bytes, number: int) -> int:
        made = _format.Header.read(payload).round
        return made if made == number or self._depends_on_the_round else number

    def _inbox(self, payloads: list[bytes], weights: np.ndarray) -> Payload:
        """What a collective would have made of them."""

        def join(like: jax.ShapeDtypeStruct, *arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros(like.shape, like.dtype)
            if codec.gathers(self.traced.recipe.exchange):
                return np.stack([*arrays, *[zeros] * (len(weights) - len(arrays))])
            return np.asarray(sum(map(np.multiply, weights, arrays), zeros), like.dtype)

        return jax.tree.map(join, self.shapes, *map(self._arrays, payloads))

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
