"""A site's arrays, as payloads and snapshots see them."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

from demo_optax._base import _host
from demo_optax._base._types import PyTree
from demo_optax.rounds.equations import Shared
from demo_optax.sites import _check, _format, _tx
from demo_optax.sites._tx import SiteState
from demo_optax.sites._whole import Whole

_COUNTERS = ("run", "round", "steps", "applied", "contributors")


class JaxReader:
    """What is shared, which is all that one needs to follow a run."""

    def __init__(self, programs: Whole, shared: Shared) -> None:
        self.programs, self.shared = programs, shared
        self.applied = self.contributors = 0

    def land(self, payloads: list[bytes], weights: list[int]) -> None:
        self.shared = self.programs.land(self.shared, self.applied, payloads, weights)
        self.contributors = len(payloads)

    def shared_leaves(self) -> Iterator[memoryview]:
        return (_bytes_of(_host.fetch(leaf)) for leaf in jax.tree.leaves(self.shared))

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


class JaxLearner(JaxReader):
    """A state while `sync` works on it. Unless the programs donate, none of its arrays changes."""

    def __init__(self, programs: Whole, state: SiteState) -> None:
        self.own, shared = _tx.views(state)
        super().__init__(programs, shared)
        self.recipe, self._given = programs.traced.recipe, state
        self.run, self.round, self.steps, self.applied, self.contributors = (
            int(_host.fetch(getattr(state, name))) for name in _COUNTERS
        )
        self.outbox: bytes | None = None
        if self.recipe.timing.overlap:
            outbox = _host.fetch(state.outbox).tobytes()
            self.outbox = outbox if _format.Header.read(outbox).steps else None
        self._checked: tuple[Shared | None, tuple[float, ...]] = (None, ())

    def state(self) -> SiteState:
        values = {name: np.array(getattr(self, name)) for name in _COUNTERS}
        values["outbox"] = np.frombuffer(self.outbox or bytes(self._given.outbox.size), np.uint8)
        placed = {name: _host.place(x, getattr(self._given, name)) for name, x in values.items()}
        return _tx.with_views(self._given, self.own, self.shared)._replace(**placed)

    def check(self) -> tuple[float, ...]:
        if self._checked[0] is not self.shared:
            self._checked = self.shared, _check.of(self.shared.weights, self.programs.runner)
        return self._checked[1]

    def encode(self) -> bytes:
        return self.programs.encode(self.own.progress, self.round)

    def settle(self, payload: bytes) -> None:
        age = self.steps if self.recipe.timing.overlap else 0
        progress = self.programs.settle(self.own.progress, self.applied, payload, age)
        self.own = self.own._replace(progress=progress)

    def forget(self, everything: bool) -> None:
        run, own = self.programs.runner.run, self.own
        own = own._replace(progress=run(optax.tree.zeros_like, own.progress, own.progress))
        if everything:
            own = own._replace(inner=run(self.recipe.inner.init, own.inner, self.shared.weights))
        if self.programs.donate:
            use_up(self.own, keep=(own, self.shared))
        self.own = own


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
