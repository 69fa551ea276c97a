"""A site's arrays, as payloads and snapshots see them."""

import itertools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

from demo_optax._base import _host
from demo_optax._base._types import PyTree
from demo_optax.rounds.equations import Shared
from demo_optax.sites import _check, _format, _tx
from demo_optax.sites._parts import Programs
from demo_optax.sites._payloads import Sealed
from demo_optax.sites._tx import SiteState

_COUNTERS = ("run", "round", "steps", "applied", "contributors")
# The sign of a state's `lookahead` tells an amended rate, so that must not be 0.
_SMALLEST_RATE = 1e-30
# The states in which optax counts a schedule's steps. Two of them have no public name.
_SCHEDULES = ("ScaleByScheduleState", "WeightDecaySchedule", "WrappedScheduleState")
_OWN_COUNTS = (optax.MultiStepsState, optax.ConditionallyTransformState)


class JaxReader:
    """What is shared, which is all that one needs to follow a run.

    Attributes:
        averaged: The state that is not trained, as one float32 vector, and `has_mean` whether the
            run has replaced it.
    """

    def __init__(self, programs: Programs, shared: Shared, averaged: np.ndarray) -> None:
        self.programs, self.shared, self.averaged = programs, shared, averaged
        self.applied = self.contributors = 0
        self.has_mean = False
        self._checked: tuple[Shared | None, tuple[float, ...]] = (None, ())

    def check(self) -> tuple[float, ...]:
        if self._checked[0] is not self.shared:
            self._checked = self.shared, _check.of(self.shared.weights, self.programs.runner)
        return self._checked[1]

    def land(self, sealed: Sealed) -> None:
        manifest, self._checked = sealed.manifest, (None, ())
        shares = [entry.share for entry in manifest.entries]
        args = (manifest.round, sealed.payloads, shares, manifest.numbers)
        self.shared = self.programs[manifest.top_k].land(self.shared, *args)
        self.contributors = sum(share > 0 for share in shares)
        rows = (np.frombuffer(parcel.offer.averaged, np.float32) for parcel in sealed.parcels)
        pairs = zip(rows, shares, strict=True)
        if given := [(x, share) for x, share in pairs if share and x.size and np.isfinite(x).all()]:
            total = sum(share * x.astype(np.float64) for x, share in given)
            self.averaged = np.asarray(total / sum(share for _, share in given), np.float32)
            self.has_mean = True

    def shared_leaves(self) -> Iterator[memoryview]:
        leaves = map(_host.fetch, jax.tree.leaves(self.shared))
        return map(_bytes_of, itertools.chain(leaves, [self.averaged] * bool(self.averaged.size)))

    def load(self, mend: Callable[[int, memoryview], bool]) -> None:
        """One leaf at a time passes through the host."""
        leaves, structure = jax.tree.flatten(self.shared)
        for i, leaf in enumerate(leaves):
            value = np.require(_host.fetch(leaf), requirements=["C", "W"])
            if mend(i, _bytes_of(value)):
                leaves[i] = _host.place(value, leaf)
                # At once, since the next leaf may turn out to be gone.
                self.shared = jax.tree.unflatten(structure, leaves)
                if self.programs.donate:
                    leaf.delete()
        if self.averaged.size:
            self.averaged, self.has_mean = self.averaged.copy(), True
            mend(len(leaves), _bytes_of(self.averaged))


class JaxLearner(JaxReader):
    """A state while `sync` works on it. Unless the programs donate, none of its arrays changes."""

    def __init__(self, programs: Programs, state: SiteState, averaged: np.ndarray) -> None:
        self.recipe, self._given = programs.recipe, state
        self._slot = float(_host.fetch(state.lookahead))
        lookahead = np.asarray(self.recipe.lookahead if self._slot < 0 else self._slot, np.float32)
        self.own, shared = _tx.views(state, lookahead)  # type: ignore[arg-type]
        super().__init__(programs, shared, averaged)
        self.run, self.round, self.steps, self.applied, self.contributors = (
            int(_host.fetch(getattr(state, name))) for name in _COUNTERS
        )
        self._outbox: bytes | None = None

    def state(self) -> SiteState:
        values = {name: np.array(getattr(self, name)) for name in _COUNTERS}
        values["lookahead"] = np.array(self._slot)
        if self._outbox is not None:
            size = self._given.outbox.size
            fitting = self._outbox if len(self._outbox) <= size else b""
            values["outbox"] = np.frombuffer(fitting.ljust(size, b"\0"), np.uint8)
        placed = {name: _host.place(x, getattr(self._given, name)) for name, x in values.items()}
        return _tx.with_views(self._given, self.own, self.shared)._replace(**placed)

    def read_outbox(self) -> bytes | None:
        if not self.recipe.timing.overlap:
            return None
        outbox = _host.fetch(self._given.outbox).tobytes()
        return outbox if _format.Header.read(outbox).steps else None

    def write_outbox(self, payload: bytes | None) -> None:
        self._outbox = payload or b""

    def encode(self, top_k: int) -> tuple[bytes, float]:
        return self.programs[top_k].encode(self.own.progress, self.applied)

    def scores(self, sealed: Sealed) -> list[float]:
        manifest = sealed.manifest
        args = (self.own.progress, manifest.round, sealed.payloads)
        products, own = self.programs[manifest.top_k].products(*args)
        sizes = [entry.norm * math.sqrt(own) for entry in manifest.entries]
        return [
            float(x) / size if size else math.nan for x, size in zip(products, sizes, strict=True)
        ]

    def settle(self, payload: bytes, top_k: int, age: int) -> None:
        made = _format.Header.read(payload).round
        progress = self.programs[top_k].settle(self.own.progress, made, payload, age)
        self.own = self.own._replace(progress=progress)

    def follow(self, rate: float | None) -> None:
        self._slot = float(self.own.lookahead) if rate is None else -max(rate, _SMALLEST_RATE)

    def jump(self) -> None:
        def is_schedule(node: PyTree) -> bool:
            return type(node).__name__ in _SCHEDULES

        def set_count(node: PyTree) -> PyTree:
            now = np.array(self.recipe.timing.step(self.round, self.steps))
            return node._replace(count=_host.place(now, node.count)) if is_schedule(node) else node

        def is_leaf(node: PyTree) -> bool:
            return is_schedule(node) or isinstance(node, _OWN_COUNTS)

        self.own = self.own._replace(inner=jax.tree.map(set_count, self.own.inner, is_leaf=is_leaf))

    def forget(self, everything: bool) -> None:
        run, own = self.programs.runner.run, self.own
        own = own._replace(progress=run(optax.tree.zeros_like, own.progress, own.progress))
        if everything:
            own = own._replace(inner=run(self.recipe.inner.init, own.inner, self.shared.weights))
        if self.programs.donate:
            use_up(self.own, keep=(own, self.shared))
        self.own = own
        if everything:
            self.jump()


def set_aside(state: SiteState) -> SiteState:
    """With what only `sync` reads in the host's memory."""

    def move(leaf: jax.Array) -> jax.Array:
        # Moving ties an array to its devices, so it must be on those of the weights.
        if not leaf.committed and (weights := jax.tree.leaves(state.shared)):
            leaf = _host.replicate(leaf, weights[0])
        return _host.to_host(leaf)

    return state._replace(outer=jax.tree.map(move, state.outer), outbox=move(state.outbox))


def use_up(tree: PyTree, keep: PyTree) -> None:
    """Frees the arrays that the caller has given up, but may still refer to."""
    kept = set(map(id, jax.tree.leaves(keep)))
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and id(leaf) not in kept and not leaf.is_deleted():
            leaf.delete()


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
