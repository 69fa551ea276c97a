"""The compiled programs with which a site runs a round's equations."""

import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _host, _trees
from demo_optax._base._types import PyTree, Scalar
from demo_optax._layout._specs import PerDevice
from demo_optax.exchange.protocol import Payload, Round
from demo_optax.rounds import codec, equations
from demo_optax.rounds.codec import Codec
from demo_optax.rounds.equations import Own, Recipe, Shared
from demo_optax.sites import _format, _tx
from demo_optax.sites._ledger import Terms

# The inbox is padded to a power of two, so that sites come and go without a compile.
_FEWEST_SENDERS = 4


class Programs:
    """What a site computes between two rounds. Each compiles once for a sharding."""

    def __init__(self, recipe: Recipe, shared: Shared) -> None:
        self.recipe, self.layout = recipe, _tx.whole_tensors(shared.weights)
        self.shapes = codec.payload_shapes(recipe.exchange, self.layout)
        sizes = _tx.payload_bytes(recipe, shared.weights), _trees.size_in_bytes(shared)
        self.terms = Terms(recipe.timing, *sizes, self.norm)
        self._jitted: dict[Hashable, Callable[..., PyTree]] = {}

    def run(self, fn: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
        """The result is sharded as `like` is. With None it comes to the host."""
        shardings = tuple(x.sharding if x.committed else None for x in jax.tree.leaves(like))
        if (fn, shardings) not in self._jitted:
            to_host = like is None
            specs = jax.P() if to_host else _tx.specs_of(like)

            def leaves(*args: PyTree) -> PyTree:
                result = _tx.on_any_mesh(fn, specs, *args)
                return result if to_host else tuple(jax.tree.leaves(result))

            jitted = jax.jit(leaves) if to_host else jax.jit(leaves, out_shardings=shardings)
            self._jitted[fn, shardings] = jitted
        result = self._jitted[fn, shardings](*args)
        return jax.tree.map(_host.fetch, result) if like is None else _trees.refill(like, result)

    def arrays(self, payload: bytes) -> Payload:
        arrays, start = [], _format.HEADER_BYTES
        for x in jax.tree.leaves(self.shapes):
            arrays.append(np.frombuffer(payload, x.dtype, x.size, start).reshape(x.shape))
            start += arrays[-1].nbytes
        return _trees.refill(self.shapes, arrays)

    def inbox(self, payloads: list[bytes], steps: list[int]) -> tuple[Payload, np.ndarray]:
        """What a collective would have made of the payloads, and their weights."""
        senders = max(_FEWEST_SENDERS, 1 << (len(payloads) - 1).bit_length())
        weights = np.zeros(senders, np.float32)
        weights[: len(steps)] = np.divide(steps, max([1, *steps]))

        def join(like: jax.ShapeDtypeStruct, *arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros(like.shape, like.dtype)
            if codec.gathers(self.recipe.exchange):
                return np.stack([*arrays, *[zeros] * (senders - len(arrays))])
            return np.asarray(sum(map(np.multiply, weights, arrays), zeros), like.dtype)

        return jax.tree.map(join, self.shapes, *map(self.arrays, payloads)), weights

    def norm(self, payload: bytes) -> float:
        """It runs on one device of one process, from any thread."""
        return float(self._norm(self.arrays(payload)))

    @functools.cached_property
    def _norm(self) -> Callable[[Payload], jax.Array]:
        return jax.jit(lambda payload: self._alone(jnp.int32(0)).norm(payload))

    def _alone(self, number: jax.Array) -> Codec:
        return Codec.for_equals(self.recipe.exchange, self.layout, number)

    def encode(self, own: Own, number: jax.Array) -> Payload:
        return codec.on_device(equations.encode(self._alone(number), own))

    def land(self, shared: Shared, number: jax.Array, inbox: Payload, weights: jax.Array) -> Shared:
        layout = dataclasses.replace(self.layout, workers=len(weights))
        senders = Codec(self.recipe.exchange, layout, Round(jnp.int32(0), weights), number)
        return equations.land(self.recipe, senders, shared, codec.of_device(inbox), {})[1]

    def settle(self, own: Own, payload: Payload, number: jax.Array, age: Scalar) -> optax.Updates:
        sent: PerDevice = codec.of_device(payload)
        return equations.settle(self.recipe, self._alone(number), own, sent, age).progress

    def fresh_inner(self, weights: optax.Params) -> optax.OptState:
        return self.recipe.inner.init(weights)


def check(weights: optax.Params) -> jax.Array:
    """The norm, and two projections on signs. Each of those moves about as far as the weights."""
    total = jnp.zeros(2, jnp.float32)
    for i, leaf in enumerate(jax.tree.leaves(weights)):
        x = jnp.stack([leaf, leaf])
        for axis, size in reversed(list(enumerate(leaf.shape))):
            # Unlike a Generator's, the stream of a RandomState never changes.
            signs = np.random.RandomState([i, axis]).randint(2, size=(2, size)) * 2 - 1
            x = (x * signs.astype(np.float32).reshape(2, *[1] * axis, size)).sum(axis=-1)
        total += x
    return jnp.append(jnp.sqrt(_trees.squared_norm(weights)), total)
