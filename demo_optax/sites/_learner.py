"""A site's arrays, as payloads and snapshots see them."""

from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax

from demo_optax._base import _host, _trees
from demo_optax.sites import _format, _programs, _tx
from demo_optax.sites._programs import Programs
from demo_optax.sites._tx import SiteState

_COUNTERS = ("run", "round", "steps", "applied")


class JaxLearner:
    """A state while `sync` works on it. No array of the one that it was made from changes."""

    def __init__(self, programs: Programs, state: SiteState) -> None:
        self.programs, self._given = programs, state
        self.own, self.shared = _tx.views(state)
        self.run, self.round, self.steps, self.applied, self._contributors = (
            int(_host.fetch(getattr(state, name))) for name in (*_COUNTERS, "contributors")
        )
        self.outbox: bytes | None = None
        if programs.recipe.timing.overlap:
            outbox = _host.fetch(state.outbox).tobytes()
            self.outbox = outbox if _format.Header.read(outbox).steps else None
        self._checked: tuple[optax.Params, tuple[float, ...]] = (None, ())

    def state(self) -> SiteState:
        values = {name: np.array(getattr(self, name)) for name in _COUNTERS}
        values["contributors"] = np.array(self._contributors)
        values["outbox"] = np.frombuffer(self.outbox or bytes(self._given.outbox.size), np.uint8)
        placed = {name: _host.place(x, getattr(self._given, name)) for name, x in values.items()}
        return _tx.with_views(self._given, self.own, self.shared)._replace(**placed)

    def check(self) -> tuple[float, ...]:
        if self._checked[0] is not self.shared.weights:
            values = self.programs.run(_programs.check, None, self.shared.weights)
            self._checked = self.shared.weights, tuple(values.tolist())
        return self._checked[1]

    def encode(self) -> bytes:
        own, number = self.own._replace(inner=None), np.int32(self.round)
        payload = self.programs.run(self.programs.encode, None, own, number)
        return b"".join(x.tobytes() for x in jax.tree.leaves(payload))

    def land(self, payloads: list[bytes], weights: list[int]) -> None:
        programs, number = self.programs, np.int32(self.applied)
        inbox = programs.inbox(payloads, weights)
        self.shared = programs.run(programs.land, self.shared, self.shared, number, *inbox)
        self._contributors = len(payloads)

    def settle(self, payload: bytes) -> None:
        programs, own = self.programs, self.own._replace(inner=None)
        age = np.float32(programs.recipe.timing.age(self.steps))
        sent = (programs.arrays(payload), np.int32(self.applied), age)
        progress = programs.run(programs.settle, own.progress, own, *sent)
        self.own = self.own._replace(progress=progress)

    def forget(self, everything: bool) -> None:
        own, run = self.own, self.programs.run
        own = own._replace(progress=run(optax.tree.zeros_like, own.progress, own.progress))
        if everything:
            own = own._replace(inner=run(self.programs.fresh_inner, own.inner, self.shared.weights))
        self.own = own

    def shared_leaves(self) -> Iterator[bytes]:
        return (_host.fetch(leaf).tobytes() for leaf in jax.tree.leaves(self.shared))

    def load(self, read: Callable[[int, bytes], bytes | None]) -> None:
        leaves = jax.tree.leaves(self.shared)
        for i, own in enumerate(self.shared_leaves()):
            if (data := read(i, own)) is not None:
                like = _trees.key_data(leaves[i])
                value = np.frombuffer(data, like.dtype).reshape(like.shape)
                leaves[i] = _host.place(value, leaves[i])
        self.shared = _trees.refill(self.shared, leaves)
