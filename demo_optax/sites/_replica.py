"""A site's arrays, as payloads and snapshots see them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax import _host, _trees
from demo_optax.exchange import Round
from demo_optax.exchange._rounds import Stages
from demo_optax.optimizers.local_steps import Recipe
from demo_optax.sites import _format, _tx
from demo_optax.sites._ledger import Terms
from demo_optax.sites._tx import SiteState

_COUNTERS = ("run", "round", "steps", "applied")
# The inbox is padded to a power of two, so that sites come and go without a compile.
_FEWEST_SENDERS = 4


class Programs:
    """What a site computes between two rounds. Each compiles once for a sharding."""

    def __init__(self, recipe: Recipe, state: SiteState) -> None:
        self.recipe, self.layout = recipe, _tx.whole_tensors(state.shared)
        self.shapes = _tx.payload_shapes(recipe, state.shared)
        self.gathers = recipe.exchange.moves[0] == "gather"
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(_common(state)))
        self.terms = Terms(recipe.every, _tx.payload_bytes(self.shapes), size, self.norm)
        self._jitted: dict[Any, Any] = {}

    def run(self, fn: Callable[..., Any], like: Any, *args: Any) -> Any:
        """The result is sharded as `like` is. With None it comes to the host."""
        shardings = tuple(x.sharding if x.committed else None for x in jax.tree.leaves(like))
        if (fn, shardings) not in self._jitted:
            to_host = like is None
            specs = jax.P() if to_host else _tx.specs_of(like)

            def leaves(*args: Any) -> Any:
                result = _tx.on_any_mesh(fn, specs, *args)
                return result if to_host else tuple(jax.tree.leaves(result))

            options: Any = {} if to_host else {"out_shardings": shardings}
            self._jitted[fn, shardings] = jax.jit(leaves, **options)
        result = self._jitted[fn, shardings](*args)
        return jax.tree.map(_host.fetch, result) if like is None else _trees.refill(like, result)

    def arrays(self, payload: bytes) -> Any:
        arrays, start = [], _format.HEADER_BYTES
        for x in jax.tree.leaves(self.shapes):
            arrays.append(np.frombuffer(payload, x.dtype, x.size, start).reshape(x.shape))
            start += arrays[-1].nbytes
        return _trees.refill(self.shapes, arrays)

    def inbox(self, payloads: list[bytes], steps: list[int]) -> tuple[Any, np.ndarray]:
        """What a collective would have made of the payloads, and their weights."""
        senders = max(_FEWEST_SENDERS, 1 << (len(payloads) - 1).bit_length())
        weights = np.zeros(senders, np.float32)
        weights[: len(steps)] = np.divide(steps, max([1, *steps]))

        def join(like: Any, *arrays: np.ndarray) -> np.ndarray:
            zeros = np.zeros(like.shape, like.dtype)
            if self.gathers:
                return np.stack([*arrays, *[zeros] * (senders - len(arrays))])
            return np.asarray(sum(map(np.multiply, weights, arrays), zeros), like.dtype)

        return jax.tree.map(join, self.shapes, *map(self.arrays, payloads)), weights

    def _stages(self, weights: Any, number: Any) -> Stages:
        layout = dataclasses.replace(self.layout, workers=len(weights))
        return Stages(self.recipe.exchange, layout, Round(jnp.int32(0), weights), number)

    def norm(self, payload: bytes) -> float:
        """It runs on one device of one process, from any thread."""
        return float(self._norm(self.arrays(payload)))

    @functools.cached_property
    def _norm(self) -> Any:
        return jax.jit(lambda payload: self._stages(jnp.ones(1), jnp.int32(0)).norm(payload))

    def encode(self, progress: optax.Updates, number: jax.Array) -> Any:
        return self._stages(jnp.ones(1), number).send(jax.tree.leaves(progress))

    def apply(self, state: Any, number: jax.Array, inbox: Any, weights: jax.Array) -> Any:
        # The step at which a mesh would apply this round.
        extra = {"run_step": (number + 1 + self.recipe.delay) * self.recipe.every - 1}
        mean = self._stages(weights, number).receive(inbox)
        step, state = self.recipe.apply(mean, weights, state, state.shared, extra)
        return state._replace(shared=optax.tree.add(state.shared, step))

    def subtract(self, progress: Any, payload: Any, number: jax.Array, share: jax.Array) -> Any:
        left = self._stages(jnp.ones(1), number).subtract(jax.tree.leaves(progress), payload, share)
        return _trees.refill(progress, left)

    def fresh_inner(self, shared: optax.Params) -> optax.OptState:
        return self.recipe.inner.init(shared)


def _common(state: SiteState) -> Any:
    return state.shared, state.outer, state.rounds


def _check(shared: optax.Params) -> jax.Array:
    """The norm, and two projections on signs. Each of those moves about as far as the weights."""
    total = jnp.zeros(2, jnp.float32)
    for i, leaf in enumerate(jax.tree.leaves(shared)):
        x = jnp.stack([leaf, leaf])
        for axis, size in reversed(list(enumerate(leaf.shape))):
            # Unlike a Generator's, the stream of a RandomState never changes.
            signs = np.random.RandomState([i, axis]).randint(2, size=(2, size)) * 2 - 1
            x = (x * signs.astype(np.float32).reshape(2, *[1] * axis, size)).sum(axis=-1)
        total += x
    return jnp.append(jnp.sqrt(_trees.squared_norm(shared)), total)


class Replica:
    """A state while `sync` works on it. No array of the one that it was made from changes."""

    def __init__(self, programs: Programs, state: SiteState) -> None:
        self.programs, self._state = programs, state
        self.run, self.round, self.steps, self.applied = (
            int(_host.fetch(getattr(state, name))) for name in _COUNTERS
        )
        outbox = _host.fetch(state.outbox).tobytes()
        sent = programs.recipe.delay and _format.Header.read(outbox).steps
        self.outbox: bytes | None = outbox if sent else None
        self._checked: tuple[Any, tuple[float, ...]] = (None, ())

    def state(self) -> SiteState:
        values: dict[str, Any] = {name: np.array(getattr(self, name)) for name in _COUNTERS}
        values["outbox"] = np.frombuffer(self.outbox or bytes(self._state.outbox.size), np.uint8)
        placed = {name: _host.place(x, getattr(self._state, name)) for name, x in values.items()}
        return self._state._replace(**placed)

    def check(self) -> tuple[float, ...]:
        if self._checked[0] is not self._state.shared:
            values = self.programs.run(_check, None, self._state.shared)
            self._checked = self._state.shared, tuple(values.tolist())
        return self._checked[1]

    def encode(self) -> bytes:
        programs = self.programs
        payload = programs.run(programs.encode, None, self._state.progress, np.int32(self.round))
        return b"".join(x.tobytes() for x in jax.tree.leaves(payload))

    def apply(self, payloads: list[bytes], weights: list[int], own: bool) -> None:
        programs, state, number = self.programs, self._state, np.int32(self.applied)
        kept = ("shared", "outer", "rounds", "contributors")
        common = _tx.only(state, *kept)
        common = programs.run(
            programs.apply, common, common, number, *programs.inbox(payloads, weights)
        )
        state = state._replace(**{name: getattr(common, name) for name in kept})
        if own and self.outbox is not None:
            # The payload has stayed in the progress, and decayed with it.
            share = np.float32(programs.recipe.decay ** (programs.recipe.delay * self.steps))
            sent = (programs.arrays(self.outbox), number, share)
            progress = programs.run(programs.subtract, state.progress, state.progress, *sent)
            state = state._replace(progress=progress)
        self._state = state

    def forget(self, everything: bool) -> None:
        state, run = self._state, self.programs.run
        state = state._replace(progress=run(optax.tree.zeros_like, state.progress, state.progress))
        if everything:
            state = state._replace(inner=run(self.programs.fresh_inner, state.inner, state.shared))
        self._state = state

    def shared_leaves(self) -> Iterator[bytes]:
        return (_host.fetch(leaf).tobytes() for leaf in jax.tree.leaves(_common(self._state)))

    def load(self, read: Callable[[int, bytes], bytes | None]) -> None:
        leaves = jax.tree.leaves(_common(self._state))
        for i, own in enumerate(self.shared_leaves()):
            if (data := read(i, own)) is not None:
                like = _trees.key_data(leaves[i])
                leaves[i] = _host.place(
                    np.frombuffer(data, like.dtype).reshape(like.shape), leaves[i]
                )
        shared, outer, rounds = _trees.refill(_common(self._state), leaves)
        self._state = self._state._replace(shared=shared, outer=outer, rounds=rounds)
