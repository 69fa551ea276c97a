"""A site's thread at the store: it offers the site's payload, fetches the others', and seals.

It goes on while the trainer steps, evaluates or saves. So a payload that misses its round is
offered in the next, and most downloads are done before they are needed.
"""

import concurrent.futures
import contextlib
import dataclasses
import math
from concurrent.futures import Future
from typing import Any

from demo_optax.sites import _history, _payloads, _records, _rules
from demo_optax.sites._ballot import Ballot, Seat
from demo_optax.sites._format import LEFT, Ticket
from demo_optax.sites._payloads import Parcel, Sealed
from demo_optax.sites._records import Manifest

_SHORTEST_POLL, _LONGEST_POLL, _LONGEST_REST = 0.02, 0.5, 30.0
_LAST_WORD_SECONDS = 2.0
# In a long round: the polls while a seal is due, and those that look for late payloads.
POLLS_A_ROUND, RESTS_A_ROUND = 100, 8


@dataclasses.dataclass
class _Own:
    """This site's payload, until a round has listed it or it is void.

    `offered_in` is the last round in whose folder it lies, once it is uploaded.
    """

    ticket: Ticket
    parcel: Parcel
    cut_short: bool
    offered_in: int
    upload: Future[None] | None = None
    resolved: Future[None] = dataclasses.field(default_factory=Future)


def _signal(future: Future[None]) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        future.set_result(None)


class Ledger:
    """It follows the run from the round after `before`.

    Attributes:
        ballot: The round that is open, as far as it knows.
        uplink: The bytes a second of its last upload.
    """

    def __init__(self, seat: Seat, before: Manifest, applied: int) -> None:
        self.seat, self.store, self.runtime = seat, seat.store, seat.store.runtime
        self.ballot = Ballot(seat, before, self.runtime.now(), witnessed=False)
        self.applied, self.uplink = applied, 0.0
        self._own: _Own | None = None
        # The last round that the trainer has waited for, and the last that it has computed.
        self._awaited, self._computed, self._closed = -1, -1, False
        self._wake, self._opened = Future[None](), Future[None]()
        self.runtime.background(self._follow)

    def offer(self, ticket: Ticket, parcel: Parcel, cut_short: bool) -> None:
        parcel = parcel._replace(offer=_records.replace(parcel.offer, uplink=round(self.uplink)))
        self.seat.downloads.hold(ticket, parcel)
        self._own = own = _Own(ticket, parcel, cut_short, ticket.made)
        # Beside the upload, so that it adds no round trip to the round.
        self.ballot.read_amendments()
        self._start_upload(own)

    def end_round(self, number: int) -> None:
        """Only now may this site seal it. A late payload alone starts no round."""
        self._computed = number
        _signal(self._wake)

    def withdraw(self) -> None:
        self._own = None

    def make_way(self) -> None:
        """Returns once no payload is being uploaded."""
        if (own := self._own) and own.upload:
            self.runtime.result(own.upload)

    def sealed(self, number: int) -> Sealed:
        """Waits for a round to be sealed by any site, and for its payloads."""
        self.applied = self._awaited = number
        self.runtime.check()
        _signal(self._wake)
        while True:
            opened, before = self._opened, self.ballot.before
            if before.round >= number:
                break
            self.runtime.wait([opened])
        if before.round > number:
            before = _history.after(self.store, self.seat.run, number + 1)
        sealed = self.seat.downloads.sealed(before)
        self.applied = number + 1
        return sealed

    def leave(self, number: int, word: str, seconds: float) -> None:
        """Spares the others their grace, and sees the last payload into a round."""
        first, word = max(number, self.ballot.number), word if self.seat.run.format > 1 else LEFT
        # The round may be sealed with this site's payload before anyone sees the first of these.
        keys = [self.seat.sender.key(n, word) for n in (first, first + 1)]
        keys = [] if self.ballot.before.last else keys
        tasks: list[Future[Any]] = [self.runtime.spawn(self.store.put, key, b"") for key in keys]
        if (own := self._own) and own.upload:
            tasks.append(own.resolved if self._computed >= self.ballot.number else own.upload)
        self.runtime.finish(tasks, seconds)
        if own and own.upload and not own.upload.done():
            key = self.seat.sender.key(self.ballot.number, word)
            self.runtime.finish([self.runtime.spawn(self.store.put, key, b"")], _LAST_WORD_SECONDS)

    def close(self) -> None:
        self._closed, self._own = True, None
        _signal(self._wake)

    def _start_upload(self, own: _Own) -> None:
        def upload() -> None:
            began, seat = self.runtime.now(), self.seat
            _payloads.upload(self.store, seat.run, own.ticket, own.parcel, lambda: self._own is own)
            self.uplink = len(own.parcel.payload) / max(self.runtime.now() - began, 1e-3)

        own.upload = self.runtime.background(upload)
        own.upload.add_done_callback(lambda _: _signal(self._wake))

    def _follow(self) -> None:
        behind = False
        while not self.ballot.before.last and (manifest := self._decide(self.ballot, behind)):
            behind = self.ballot.moments[0] == math.inf
            self.ballot = Ballot(self.seat, manifest, self.runtime.now(), witnessed=not behind)
            if manifest.round <= self.applied:
                self.seat.downloads.of(manifest)
            own = self._own
            if own and own.ticket.made <= manifest.round and self._is_resolved(own, manifest):
                _signal(own.resolved)
            opened, self._opened = self._opened, Future()
            _signal(opened)

    def _is_resolved(self, own: _Own, manifest: Manifest) -> bool:
        left_out = own.ticket.sender.name in manifest.left_out
        return left_out or not _rules.may_count(self.seat.run, manifest, own.ticket)

    def _standing_offer(self, ballot: Ballot) -> _Own | None:
        """This site's payload, if it is in the store and may count in that round."""
        own = self._own
        if not own or not (own.upload and own.upload.done()) or own.resolved.done():
            return None
        if own.ticket.made <= ballot.before.round and self._is_resolved(own, ballot.before):
            _signal(own.resolved)
            return None
        return own

    def _decide(self, ballot: Ballot, behind: bool) -> Manifest | None:
        """The round's manifest, or None if the ledger is closed first."""
        due = self.runtime.now() + (0 if behind else self._pause(ballot, active=False))
        was_active = False
        while not self._closed:
            woken, self._wake = self._wake.done(), Future()
            own = self._standing_offer(ballot)
            active = max(self._awaited, self._computed if own else -1) >= ballot.number
            must_offer = own is not None and own.offered_in < ballot.number
            if must_offer or (active and (woken or not was_active)) or self.runtime.now() >= due:
                if manifest := self._poll(ballot, own):
                    return manifest
                due = self.runtime.now() + self._pause(ballot, active)
            was_active, pending = active, ballot.pending()
            if active and (manifest := ballot.seal(cut_short=bool(own and own.cut_short))):
                return manifest
            due = min(due, self.runtime.now() + self._pause(ballot, active))
            self.runtime.wait([self._wake, *pending], max(0, due - self.runtime.now()))
        return None

    def _poll(self, ballot: Ballot, own: _Own | None) -> Manifest | None:
        reading = self.runtime.spawn(_history.read_manifest, self.store, ballot.number)
        if own and own.offered_in < ballot.number:
            self.store.put(own.ticket.key_in(ballot.number), b"")
            own.offered_in = ballot.number
        # While the trainer is far behind, the downloads would pile up.
        if ballot.number <= self.applied + 1:
            ballot.look()
            if own and own.ticket.made == ballot.number and own.ticket not in ballot.tickets:
                self._start_upload(own)  # It went into a folder that was being unmounted.
        return self.runtime.result(reading)

    def _pause(self, ballot: Ballot, active: bool) -> float:
        if not active:
            return min(max(_LONGEST_POLL, ballot.length / RESTS_A_ROUND), _LONGEST_REST)
        # The polls thin out away from the moments at which a seal is likeliest.
        away = min(abs(self.runtime.now() - moment) for moment in ballot.moments)
        return min(_SHORTEST_POLL + away / 8, max(_LONGEST_POLL, ballot.length / POLLS_A_ROUND))
