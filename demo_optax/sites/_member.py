"""A site's life in a run: starting or joining it, ending each round, and catching up.

It knows nothing of JAX. Every process of a site runs it, and `lead` gives them all what the first
one reads from the store.
"""

import concurrent.futures
import functools
import math
import secrets
from collections.abc import Callable
from typing import Any, Protocol

from demo_optax.sites import _format, _ledger, _snapshots
from demo_optax.sites._follower import Follower, Lead, Reader, land
from demo_optax.sites._format import Header, Manifest, Name, Run
from demo_optax.sites._ledger import Gone, Ledger, Sealed, Terms
from demo_optax.sites._store import Store, log

# Mixed hardware rounds differently, so the shared weights agree only this far.
_TOLERANCE = 1e-4
# A site shortens its rounds if it is this much slower than the fastest, and this many seconds late.
_SLOWER, _LATE = 1.1, 0.05


class Learner(Reader, Protocol):
    """A site's copy of the run.

    Attributes:
        run: The run's id, or 0 before it has joined one.
        round: The round that it is computing.
        steps: Its steps in this round.
        outbox: Its payload for round `applied`, if it has offered one.
    """

    run: int
    round: int
    steps: int
    outbox: bytes | None

    def check(self) -> tuple[float, ...]: ...
    def encode(self) -> bytes: ...
    def settle(self, payload: bytes) -> None: ...
    def forget(self, everything: bool) -> None: ...


def _outvoted(own: tuple[float, ...], payloads: list[bytes]) -> bool:
    """Whether no more than half of a round's sites have the same shared weights as this one."""
    checks = [Header.read(payload).check for payload in payloads]
    agreeing = sum(math.dist(own, check) <= _TOLERANCE * check[0] for check in checks)
    return bool(checks) and 2 * agreeing <= len(checks)


def _drift(own: tuple[float, ...], payloads: list[bytes]) -> float:
    checks = (Header.read(payload).check for payload in payloads)
    return max((math.dist(own, check) for check in checks), default=0.0) / (own[0] or 1)


class Member:
    """One site. Only its first process has a `ledger`.

    Attributes:
        planned: The steps that it should take in the current round.
        pace: Its usual seconds a step, which its owner keeps current.
        last: The manifest of the last round that it knows.
        drift: How far its shared weights were from the other senders' then, over their norm.
    """

    def __init__(self, name: Name, ledger: Any, terms: Terms, keep_pace: bool, lead: Lead) -> None:
        self.name, self.terms, self.keep_pace = name, terms, keep_pace
        self.every, self.delay = terms.timing.every, terms.timing.delay
        self.ledger: Ledger = ledger
        self.store: Store = ledger and ledger.store
        self.lead, self.planned, self.pace = lead, self.every, 0.0
        self.last: Manifest | None = None
        self.drift = 0.0
        # Whether its progress came from a checkpoint, so that an earlier life has held it too.
        self._inherited = False
        self._settling: tuple[int, concurrent.futures.Future[Sealed]] | None = None
        self._publishing: concurrent.futures.Future[None] | None = None

    def enter(
        self, learner: Learner, settings: dict[str, str], compare: Callable[[Run], None]
    ) -> None:
        """Starts the run, or catches up with it from a fresh state or from a checkpoint."""
        run = self.lead(lambda: _snapshots.read_run(self.store))
        if run is None and not learner.run:
            spool, id = self._spool(learner), 1 + secrets.randbelow(2**31 - 1)
            ours = spool and Run(_format.VERSION, id, self.every, settings, spool.snapshot)
            run = self.lead(lambda: _snapshots.found_run(self.store, spool, ours))
        if run is not None:
            compare(run)
            self.follower = Follower(self.store, run, self.terms.payload_bytes, self.lead)
        if run is None or (learner.run and not self._holds(run, learner)):
            raise ValueError(
                "opt_state is from a run that this store does not hold. Give that run's store, or "
                "pass site.tx.init(params) to start from its weights alone."
            )
        fresh, learner.run, self.planned = not learner.run, run.id, self.every
        self._settling, self._inherited = None, not fresh
        if not self._catch_up(learner, reload=fresh) and learner.outbox is not None:
            self._settle(learner.applied, learner.outbox)

    def _holds(self, run: Run, learner: Learner) -> bool:
        return run.id == learner.run and self.follower.sealed(0) >= learner.applied

    def finish_round(self, learner: Learner) -> None:
        number, counted, stale = learner.round, True, False
        if not self.delay:
            self._offer(learner)
        if number >= self.delay:
            counted, stale = self._land(learner)
        if (stale or not counted) and self._catch_up(learner, stale, number + 1 - self.delay):
            return
        if self.delay:
            self._offer(learner)
        self._begin(learner, number + 1, awaited=True)

    def leave(self, number: int, seconds: float) -> None:
        """Sees the last payload and snapshot into the store, and tells the others."""
        pending: list[Any] = [self._settling and self._settling[1], self._publishing]
        pending.append(self.store.runtime.spawn(self.ledger.say_farewell, number))
        self.store.runtime.wait(filter(None, pending), seconds)

    def _settle(self, number: int, payload: bytes | None) -> None:
        if self.ledger:
            self._settling = number, self.store.runtime.spawn(self.ledger.settle, number, payload)

    def _offer(self, learner: Learner) -> None:
        steps = min(learner.steps, self.every)
        header = self.lead(lambda: self.pace), learner.check()
        payload = Header(learner.round, steps, *header).write() + learner.encode()
        learner.outbox = payload
        self._settle(learner.round, payload)

    def _land(self, learner: Learner) -> tuple[bool, bool]:
        """Applies the next round. Returns whether this site counted, and whether it must reload."""

        def result() -> Sealed:
            if self._settling and self._settling[0] == learner.applied:
                return self._settling[1].result()
            return self.ledger.settle(learner.applied, None)

        try:
            sealed = self.lead(result)
        except Gone:
            return False, True
        self.last = manifest = sealed.manifest
        offered = learner.outbox is not None
        stale = self.lead(functools.partial(_outvoted, learner.check(), sealed.payloads))
        self.drift = _drift(learner.check(), sealed.payloads)
        counted = learner.outbox in sealed.payloads
        land(learner, sealed, functools.partial(self._account, learner))
        for name, reason in manifest.left_out.items():
            log.warning("Round %d left out the payload of %s: %s.", manifest.round, name, reason)
        if offered and self.name in manifest.left_out:
            learner.forget(everything=True)
        if stale:
            log.warning("Shared weights differ in round %d: reloading them.", manifest.round)
        elif manifest.sealer == self.name and not manifest.debt:
            self._publish(learner)
        return counted, stale

    def _catch_up(self, learner: Learner, reload: bool, least: int = 0) -> bool:
        """Returns whether the run had passed the learner's round, so that it is in a later one."""
        count, least = learner.applied, max(least, learner.applied)

        def target() -> int:
            nonlocal count
            count = self.follower.sealed(count)
            return max(least, count - self.delay)

        start = learner.applied

        def witness(sealed: Sealed) -> None:
            # A reload replays rounds that the progress has been through.
            if sealed.manifest.round >= start:
                self._account(learner, sealed)

        if self.follower.reach(learner, target, reload, witness):
            # The rounds that it skipped may hold its progress.
            learner.forget(everything=False)
            learner.outbox, self._inherited = None, False
        if count:
            self.last = self.lead(lambda: _ledger.read_manifest(self.store, count - 1))
        if count <= learner.round:
            return False
        member = self.last is not None and self.name in self.last.names
        if member and self.delay:  # in a round that has yet to land
            self._drop_inherited(learner)
        learner.outbox = None
        self._begin(learner, count, awaited=member)
        return True

    def _account(self, learner: Learner, sealed: Sealed) -> None:
        """Takes what a round has delivered out of the progress."""
        outbox = learner.outbox
        if outbox is not None and outbox in sealed.payloads:
            learner.settle(outbox)
        elif self.name in sealed.manifest.names:
            self._drop_inherited(learner)
        if outbox is not None and Header.read(outbox).round <= learner.applied:
            learner.outbox = None

    def _drop_inherited(self, learner: Learner) -> None:
        """An earlier life's payload has counted, and so has delivered what the checkpoint held."""
        if self._inherited:
            learner.forget(everything=False)
            self._inherited = False

    def _begin(self, learner: Learner, number: int, awaited: bool) -> None:
        learner.round, learner.steps = number, 0
        # No one waits for a newcomer, and it starts late. One step gets it into this round.
        self.planned = self.lead(self._steps_in_time) if awaited else 1

    def _steps_in_time(self) -> int:
        every, fastest = self.every, self.last.pace(without=self.name) if self.last else 0.0
        slow = self.pace > _SLOWER * fastest > 0 and every * (self.pace - fastest) > _LATE
        return max(1, int(every * fastest / self.pace)) if slow and self.keep_pace else every

    def _spool(self, learner: Learner) -> Any:
        spool = self.ledger and _snapshots.Spool()
        for leaf in learner.shared_leaves():
            if spool:
                spool.add(leaf)
        return spool

    def _publish(self, learner: Learner) -> None:
        def is_free() -> bool:
            return not self._publishing or (
                self._publishing.done() and not self._publishing.result()
            )

        if self.lead(is_free) and (spool := self._spool(learner)):
            publish = functools.partial(_snapshots.publish, self.store, spool, learner.applied)
            self._publishing = self.store.runtime.spawn(publish)
