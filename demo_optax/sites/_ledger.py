"""The rounds in a store: offering a payload, and agreeing on which payloads count."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from demo_optax.rounds.timing import Timing
from demo_optax.sites import _format, _presence
from demo_optax.sites._format import Digest, Entry, Header, Manifest, Name, Sender
from demo_optax.sites._store import REMINDER, Store, log

# Contended creates are slow, so the sites take turns.
_TURN = 0.25
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 0.5
_FAR_LARGER = 20
# Dense payloads outweigh a snapshot at once.
_FEWEST_ROUNDS_A_SNAPSHOT = 8


class Gone(Exception):
    """An object that a record names was collected, or is damaged."""


class Sealed(NamedTuple):
    manifest: Manifest
    payloads: list[bytes]


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a ledger must know of the model.

    Attributes:
        timing: The steps of a whole round, and when it lands.
        payload_bytes: The size of every payload.
        shared_bytes: The size of a snapshot.
        norm: The norm of what a payload decodes to.
    """

    timing: Timing
    payload_bytes: int
    shared_bytes: int
    norm: Callable[[bytes], float]


def read_manifest(store: Store, number: int) -> Manifest | None:
    key = f"c/{number}"
    data = store.get(key, _format.LONGEST_RECORD)
    if data is None:
        return None
    manifest = _format.read(Manifest, data, key)
    if manifest.round != number:
        raise ValueError(f"The store's object {key!r} is not round {number}'s. Put it back.")
    return manifest


def count_sealed(store: Store, known: int = 0) -> int:
    """The number of sealed rounds, which is at least `known`. They have no gaps."""
    stride = 1
    while store.has(f"c/{known + stride - 1}"):
        known, stride = known + stride, 2 * stride
    while stride > 1:
        stride //= 2
        if store.has(f"c/{known + stride - 1}"):
            known += stride
    return known


def fetch(store: Store, key: str, sha256: Digest, size: int) -> bytes:
    """An object that is known by its digest."""
    data = store.get(key, size)
    if data is None:
        store.wait_until_there()
        data = store.get(key, size)
    if data is None or len(data) != size or _format.digest(data) != sha256:
        raise Gone(f"{key!r} is {'missing' if data is None else 'damaged'}")
    return data


def replay(store: Store, number: int, size: int, held: dict[Digest, bytes] | None = None) -> Sealed:
    """A sealed round, with those of its payloads that are not `held` downloaded."""
    while (manifest := read_manifest(store, number)) is None:
        store.wait_until_there()
        if not store.has(f"c/{number}"):
            raise Gone(f"'c/{number}' is missing")
    return _with_payloads(store, manifest, size, held or {})


def _with_payloads(
    store: Store, manifest: Manifest, size: int, held: dict[Digest, bytes]
) -> Sealed:
    downloads = {
        entry.sha256: store.runtime.spawn(
            fetch, store, entry.key(manifest.round), entry.sha256, size
        )
        for entry in manifest.entries
        if entry.sha256 not in held
    }
    held = held | {sha256: download.result() for sha256, download in downloads.items()}
    return Sealed(manifest, [held[entry.sha256] for entry in manifest.entries])


class Ledger:
    """One site's part in sealing rounds."""

    def __init__(
        self, store: Store, sender: Sender, terms: Terms, quorum: int, grace: float
    ) -> None:
        self.store, self.sender, self.terms = store, sender, terms
        self.quorum, self.grace = quorum, grace
        self._last: tuple[Manifest | None, float] = (None, 0.0)

    def _before(self, number: int) -> tuple[Manifest | None, float]:
        """The manifest before a round, and when this site first saw it."""
        last, _ = self._last
        if number and (last is None or last.round != number - 1):
            self.store.wait_until_there()
            return read_manifest(self.store, number - 1), self.store.runtime.now()
        return self._last if number else (None, 0.0)

    def settle(self, number: int, payload: bytes | None) -> Sealed:
        """Offers a payload, if there is one, and waits for the round to be sealed by any site."""
        ballot, runtime = _Ballot(self, number, payload), self.store.runtime
        began = runtime.now()
        while (manifest := ballot.poll()) is None:
            # A seal is likeliest near these moments, so the polls thin out away from them.
            away = min(abs(runtime.now() - t) for t in (began, ballot.deadline, ballot.turn))
            runtime.sleep(min(_SHORTEST_POLL + away / 8, _LONGEST_POLL))
        self._last = manifest, runtime.now()
        return _with_payloads(self.store, manifest, self.terms.payload_bytes, ballot.held)

    def say_farewell(self, number: int) -> None:
        """Spares the others their grace."""
        self.store.put(self.sender.key(number, _format.FAREWELL), b"")


class _Ballot:
    """What one site has seen of an open round."""

    def __init__(self, ledger: Ledger, number: int, payload: bytes | None) -> None:
        self.ledger, self.store, self.number = ledger, ledger.store, number
        self.payload, self.own = payload, payload and _format.digest(payload)
        self.held = {self.own: payload} if self.own and payload else {}
        self.verdicts: dict[str, Entry | str] = {}
        self.before, seen = ledger._before(number)
        # A site that is ahead gives the others the time of a round, before its grace begins.
        self.due = seen + ledger.terms.timing.every * self.before.pace() if self.before else 0.0
        self.expected = set(self.before.names if self.before else self._running())
        self.deadline = self.turn = self.reminder = math.inf
        self.posted = False

    def _running(self) -> list[Name]:
        senders = _presence.newest(self.store).values()
        return [sender.name for sender in senders if not _presence.read(self.store, sender).left]

    def poll(self) -> Manifest | None:
        """The round's manifest, if there is one or this site can write it now."""
        if manifest := read_manifest(self.store, self.number):
            return manifest
        if self.own and self.payload and not self.posted:
            self.store.put(self.ledger.sender.key(self.number, self.own), self.payload)
        present, gone = self._look()
        self.posted = not self.own or self.ledger.sender.name in present
        now, awaited = self.store.runtime.now(), self.expected - present.keys() - gone
        if self.deadline == math.inf:
            self.reminder = self.deadline = max(now, self.due) + self.ledger.grace
        if len(present) < self.ledger.quorum or (awaited and now < self.deadline):
            if now >= self.reminder:
                self._report(present, awaited)
                self.reminder = now + REMINDER
            return None
        rank = sum(name < self.ledger.sender.name for name in present)
        self.turn = min(self.turn, now + _TURN * rank)
        if now < self.turn:
            return None
        key, proposal = f"c/{self.number}", _format.write(self._propose(present))
        return _format.read(Manifest, self.store.create(key, proposal, _format.LONGEST_RECORD), key)

    def _look(self) -> tuple[dict[Name, Entry | str], set[Name]]:
        """The verdict on each site's latest payload, and the sites that have left."""
        listed = self.store.sizes(f"p/{self.number}")
        found = sorted(
            (at, size) for n, size in listed.items() if (at := _format.parse_payload_name(n))
        )
        offers = {at[0].name: (*at, size) for at, size in found if at[1] != _format.FAREWELL}
        keys = {
            n: s.key(self.number, d) for n, (s, d, _) in list(offers.items())[: _format.MOST_SITES]
        }
        spawn = self.store.runtime.spawn
        new = {k: spawn(self._judge, *offers[n]) for n, k in keys.items() if k not in self.verdicts}
        self.verdicts |= {key: verdict.result() for key, verdict in new.items()}
        gone = {sender.name for (sender, last), _ in found if last == _format.FAREWELL}
        return {name: self.verdicts[key] for name, key in keys.items()}, gone

    def _judge(self, sender: Sender, sha256: Digest, size: int) -> Entry | str:
        """An entry for a payload, or why it cannot count."""
        terms = self.ledger.terms
        if size != terms.payload_bytes:
            return f"it has {size:,} bytes in place of {terms.payload_bytes:,}"
        try:
            data = self.held.get(sha256) or fetch(
                self.store, sender.key(self.number, sha256), sha256, size
            )
        except Gone:
            return "its bytes do not match its digest"
        header, norm = Header.read(data), terms.norm(data)
        if not all(map(math.isfinite, (norm, header.pace, *header.check))):
            return "it is not finite"
        if (
            header.round != self.number
            or not 0 < header.steps <= terms.timing.every
            or header.pace < 0
        ):
            return "its header is not for this round"
        self.held[sha256] = data
        return Entry(*sender, sha256, header.steps, header.pace, norm)

    def _propose(self, present: dict[Name, Entry | str]) -> Manifest:
        sound = [verdict for verdict in present.values() if isinstance(verdict, Entry)]
        left_out = {name: verdict for name, verdict in present.items() if isinstance(verdict, str)}
        earlier = _usual_norm(self.before.entries) if self.before else 0.0
        for entry in sound:
            peers = _usual_norm([other for other in sound if other is not entry])
            if peers and entry.norm > _FAR_LARGER * max(peers, earlier):
                left_out[entry.name] = (
                    f"it is {entry.norm / peers:.3g} times as large as its peers'"
                )
        entries = [entry for entry in sound if entry.name not in left_out]

        last_seen = self.before.last_seen if self.before else {}
        last_seen = last_seen | {entry.name: self.number for entry in entries}
        recent = sorted(last_seen.items(), key=lambda item: -item[1])[: _format.MOST_SITES]
        terms = self.ledger.terms
        debt = min(
            len(entries) * terms.payload_bytes, terms.shared_bytes // _FEWEST_ROUNDS_A_SNAPSHOT
        )
        debt = max(1, debt) + (self.before.debt if self.before else 0)
        if debt >= terms.shared_bytes:
            debt = 0
        return Manifest(self.number, self.ledger.sender.name, entries, left_out, dict(recent), debt)

    def _report(self, present: dict[Name, Entry | str], awaited: set[Name]) -> None:
        awaited = (
            awaited or (self.before.last_seen.keys() if self.before else set()) - present.keys()
        )
        log.warning(
            "Round %d has %s, and needs a quorum of %d. Waiting for %s.",
            self.number,
            ", ".join(present) or "no site",
            self.ledger.quorum,
            ", ".join(sorted(awaited)) or "another site to join",
        )


def _usual_norm(entries: list[Entry]) -> float:
    return statistics.median_low([entry.norm for entry in entries if entry.norm] or [0.0])
