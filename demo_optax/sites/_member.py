"""A site's life in a run: starting or joining it, ending each round, and catching up.

It knows nothing of JAX. Every process of a site runs it, and `lead` gives them all what the first
one reads from the store.
"""

import concurrent.futures
import functools
import math
import secrets
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from demo_optax.sites import _format, _ledger, _snapshots
from demo_optax.sites._format import Header, Manifest, Name, Run
from demo_optax.sites._ledger import Gone, Ledger, Sealed, Terms
from demo_optax.sites._store import Store, log

Lead = Callable[[Callable[[], Any]], Any]

# Mixed hardware rounds differently, so the shared weights agree only this far.
_TOLERANCE = 1e-4
# A site shortens its rounds if it is this much slower than the fastest, and this many seconds late.
_SLOWER, _LATE = 1.1, 0.05


class Replica(Protocol):
    """A site's copy of the run.

    Attributes:
        run: The run's id, or 0 before it has joined one.
        round: The round that it is computing.
        applied: How many rounds its shared weights hold.
        steps: Its steps in this round.
        outbox: Its payload for round `applied`, if it has offered one.
    """

    run: int
    round: int
    applied: int
    steps: int
    outbox: bytes | None

    def check(self) -> tuple[float, ...]: ...
    def encode(self) -> bytes: ...
    def apply(self, payloads: list[bytes], weights: list[int], own: bool) -> None: ...
    def forget(self, everything: bool) -> None: ...
    def shared_leaves(self) -> Iterator[bytes]: ...
    def load(self, read: Callable[[int, bytes], bytes | None]) -> None: ...


class Follower:
    """Brings a replica to a round, by snapshots and manifests alone."""

    def __init__(self, store: Store, run: Run, payload_bytes: int, lead: Lead) -> None:
        self.store, self.run, self.payload_bytes, self.lead = store, run, payload_bytes, lead

    def sealed(self, known: int) -> int:
        def count() -> int:
            self.store.wait_until_there()
            return _ledger.count_sealed(self.store, known)

        return self.lead(count)

    def reach(self, replica: Replica, target: Callable[[], int], reload: bool) -> set[Name] | None:
        """Applies rounds until `target()` are. Returns who sent others than the replica's own.

        That is None if a snapshot has skipped rounds, since anyone may have.
        """
        tried: set[int] = set()
        problems: list[str] = []
        start, senders, skipped = replica.applied, set[Name](), False
        while True:
            wanted = target()
            try:
                if reload:
                    kept = self.lead(lambda: _snapshots.numbers(self.store))
                    if not (usable := [k for k in kept if k <= wanted and k not in tried]):
                        if target() > wanted:
                            continue
                        raise ValueError(
                            f"The store cannot be replayed to round {wanted}: {problems[0]}. Put "
                            "that object back, or join again once a site has written a snapshot."
                        )
                    tried.add(usable[-1])
                    self._load(replica, usable[-1])
                    reload, skipped = False, skipped or replica.applied > start
                elif replica.applied >= wanted:
                    return None if skipped else senders
                while (number := replica.applied) < wanted:
                    read = functools.partial(_ledger.replay, self.store, number, self.payload_bytes)
                    sealed = self.lead(read)
                    if not apply(replica, sealed) and number >= start:
                        senders.update(sealed.manifest.names)
            except Gone as problem:
                reload = True
                problems.append(str(problem))

    def _load(self, replica: Replica, number: int) -> None:
        index = self.lead(lambda: _snapshots.read_index(self.store, self.run, number))

        def read(position: int, own: bytes) -> bytes | None:
            return self.lead(lambda: _snapshots.read_leaf(self.store, number, index, position, own))

        replica.load(read)
        replica.applied = number


def apply(replica: Replica, sealed: Sealed) -> bool:
    """Moves the shared weights by a round. Returns whether the replica's own payload counted."""
    own = replica.outbox is not None and replica.outbox in sealed.payloads
    replica.apply(sealed.payloads, [entry.steps for entry in sealed.manifest.entries], own)
    if replica.outbox is not None and Header.read(replica.outbox).round <= replica.applied:
        replica.outbox = None
    replica.applied += 1
    return own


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

    def __init__(
        self, name: Name, ledger: Any, terms: Terms, delay: int, keep_pace: bool, lead: Lead
    ) -> None:
        self.name, self.terms, self.delay, self.keep_pace = name, terms, delay, keep_pace
        self.ledger: Ledger = ledger
        self.store: Store = ledger and ledger.store
        self.lead, self.planned, self.pace = lead, terms.every, 0.0
        self.last: Manifest | None = None
        self.drift = 0.0
        self._settling: tuple[int, concurrent.futures.Future[Sealed]] | None = None
        self._publishing: concurrent.futures.Future[None] | None = None

    def enter(
        self, replica: Replica, settings: dict[str, str], compare: Callable[[Run], None]
    ) -> None:
        """Starts the run, or catches up with it from a fresh state or from a checkpoint."""
        run = self.lead(lambda: _snapshots.read_run(self.store))
        if run is None and not replica.run:
            spool, id = self._spool(replica), 1 + secrets.randbelow(2**31 - 1)
            ours = spool and Run(_format.VERSION, id, self.terms.every, settings, spool.snapshot)
            run = self.lead(lambda: _snapshots.found_run(self.store, spool, ours))
        if run is not None:
            compare(run)
        self.follower = Follower(self.store, run, self.terms.payload_bytes, self.lead)
        if replica.run and (
            run is None or run.id != replica.run or self.follower.sealed(0) < replica.applied
        ):
            raise ValueError(
                "opt_state is from a run that this store does not hold. Give that run's store, or "
                "pass site.tx.init(params) to start from its weights alone."
            )
        fresh, replica.run, self.planned = not replica.run, run.id, self.terms.every
        self._settling = None
        if not self._catch_up(replica, reload=fresh) and replica.outbox is not None:
            self._settle(replica.applied, replica.outbox)

    def finish_round(self, replica: Replica) -> None:
        number, counted, stale = replica.round, True, False
        if not self.delay:
            self._offer(replica)
        if number >= self.delay:
            counted, stale = self._land(replica)
        if (stale or not counted) and self._catch_up(replica, stale, number + 1 - self.delay):
            return
        if self.delay:
            self._offer(replica)
        self._begin(replica, number + 1, awaited=True)

    def leave(self, number: int, seconds: float) -> None:
        """Sees the last payload and snapshot into the store, and tells the others."""
        pending: list[Any] = [self._settling and self._settling[1], self._publishing]
        pending.append(self.store.runtime.spawn(self.ledger.say_farewell, number))
        concurrent.futures.wait(filter(None, pending), seconds)

    def _settle(self, number: int, payload: bytes | None) -> None:
        if self.ledger:
            self._settling = number, self.store.runtime.spawn(self.ledger.settle, number, payload)

    def _offer(self, replica: Replica) -> None:
        steps = min(replica.steps, self.terms.every)
        header = self.lead(lambda: self.pace), replica.check()
        payload = Header(replica.round, steps, *header).write() + replica.encode()
        replica.outbox = payload
        self._settle(replica.round, payload)

    def _land(self, replica: Replica) -> tuple[bool, bool]:
        """Applies the next round. Returns whether this site counted, and whether it must reload."""

        def result() -> Sealed:
            if self._settling and self._settling[0] == replica.applied:
                return self._settling[1].result()
            return self.ledger.settle(replica.applied, None)

        try:
            sealed = self.lead(result)
        except Gone:
            return False, True
        self.last = manifest = sealed.manifest
        offered = replica.outbox is not None
        stale = self.lead(functools.partial(_outvoted, replica.check(), sealed.payloads))
        self.drift = _drift(replica.check(), sealed.payloads)
        counted = apply(replica, sealed)
        for name, reason in manifest.left_out.items():
            log.warning("Round %d left out the payload of %s: %s.", manifest.round, name, reason)
        if offered and self.name in manifest.left_out:
            replica.forget(everything=True)
        if stale:
            log.warning("Shared weights differ in round %d: reloading them.", manifest.round)
        elif manifest.sealer == self.name and not manifest.debt:
            self._publish(replica)
        return counted, stale

    def _catch_up(self, replica: Replica, reload: bool, least: int = 0) -> bool:
        """Returns whether the run had passed the replica's round, so that it is in a later one."""
        count, least = replica.applied, max(least, replica.applied)

        def target() -> int:
            nonlocal count
            count = self.follower.sealed(count)
            return max(least, count - self.delay)

        senders = self.follower.reach(replica, target, reload)
        if count:
            self.last = self.lead(lambda: _ledger.read_manifest(self.store, count - 1))
        if count <= replica.round:
            return False
        member = self.last is not None and self.name in self.last.names
        # An earlier life of this site has delivered the progress that the replica holds.
        if senders is None or self.name in senders or (member and self.delay):
            replica.forget(everything=False)
        replica.outbox = None
        self._begin(replica, count, awaited=member)
        return True

    def _begin(self, replica: Replica, number: int, awaited: bool) -> None:
        replica.round, replica.steps = number, 0
        # No one waits for a newcomer, and it starts late. One step gets it into this round.
        self.planned = self.lead(self._steps_in_time) if awaited else 1

    def _steps_in_time(self) -> int:
        every, fastest = self.terms.every, self.last.pace(without=self.name) if self.last else 0.0
        slow = self.pace > _SLOWER * fastest > 0 and every * (self.pace - fastest) > _LATE
        return max(1, int(every * fastest / self.pace)) if slow and self.keep_pace else every

    def _spool(self, replica: Replica) -> Any:
        spool = self.ledger and _snapshots.Spool()
        for leaf in replica.shared_leaves():
            if spool:
                spool.add(leaf)
        return spool

    def _publish(self, replica: Replica) -> None:
        def is_free() -> bool:
            return not self._publishing or (
                self._publishing.done() and not self._publishing.result()
            )

        if self.lead(is_free) and (spool := self._spool(replica)):
            publish = functools.partial(_snapshots.publish, self.store, spool, replica.applied)
            self._publishing = self.store.runtime.spawn(publish)
