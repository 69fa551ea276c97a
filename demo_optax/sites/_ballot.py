"""What one site sees of an open round, and when it may seal it."""

import dataclasses
import math
import time
from concurrent.futures import Future
from typing import Any

from demo_optax.sites import _amendments, _format, _history, _presence, _proposal, _records, _rules
from demo_optax.sites._blobs import Gone
from demo_optax.sites._format import Farewell, Header, Name, Sender, Ticket
from demo_optax.sites._payloads import Downloads, Parcel, Unsound, listed
from demo_optax.sites._proposal import Seen, Sound, Terms
from demo_optax.sites._records import Course, Entry, Manifest, Run, Standing
from demo_optax.sites._runtime import REMINDER, log
from demo_optax.sites._store import Store

# Contended creates are slow, so the sites take turns.
_TURN, _MOST_TURNS = 0.25, 4
# The wait for a site that gets no grace: in seconds, or as a share of a round or of its overlap.
_MOMENT, _SHARE_OF_A_ROUND, _SHARE_OF_THE_OVERLAP = 0.1, 0.01, 0.4
# A site that is far ahead cuts no other's round short.
_NEARLY_A_ROUND = 0.9
_SECONDS_BETWEEN_READINGS = 1.0


@dataclasses.dataclass(frozen=True)
class Seat:
    """One site's place at the table, with the arguments of its `join`."""

    store: Store
    run: Run
    terms: Terms
    sender: Sender
    downloads: Downloads
    quorum: int
    grace: float
    keep_pace: bool


class Ballot:
    """The round after `before`, which this site first saw at the time `opened`.

    Attributes:
        length: The seconds that the round should compute, or 0 if no pace is known.
        moments: When a seal is likeliest.
        tickets: The offers that it has listed.
    """

    def __init__(self, seat: Seat, before: Manifest, opened: float, witnessed: bool) -> None:
        self.seat, self.store, self.before = seat, seat.store, before
        self.number, self.opened, self._witnessed = before.round + 1, opened, witnessed
        self.length = _rules.round_seconds(seat.run, before)
        self.tickets: list[Ticket] = []
        self._parcels: dict[Name, tuple[Ticket, Future[Parcel]]] = {}
        self._verdicts: dict[Ticket, Sound | str] = {}
        self._farewells: list[Farewell] = []
        self._pulses: dict[Name, Future[bool]] = {}
        self._course, self._read_at = before.course, math.inf
        self._rewind: int | None = None
        self._reading: Future[tuple[Course, int | None]] | None = None
        self._tardy: set[Name] = set()
        self._starters: set[Sender] | None = None
        self._deadline = self._reminder = self._moment = self._turn = self._began = math.inf

    @property
    def moments(self) -> tuple[float, ...]:
        return self._began, self._moment, self._deadline, self._turn

    def _needed(self) -> list[Future[Any]]:
        downloads = [future for _, future in self._parcels.values()]
        return [*downloads, self._reading] if self._reading else [*downloads]

    def pending(self) -> list[Future[Any]]:
        return [future for future in (*self._needed(), *self._pulses.values()) if not future.done()]

    def look(self) -> None:
        """Lists the round, and starts to download each name's latest payload."""
        found = listed(self.store, self.number)
        self._farewells = [x for x in found if isinstance(x, Farewell)]
        self.tickets = [x for x in found if isinstance(x, Ticket)]
        ordered = sorted(self.tickets, key=lambda x: (x.sender, x.made))
        latest = {
            x.sender.name: x for x in ordered if _rules.may_count(self.seat.run, self.before, x)
        }
        self._parcels = {
            name: (ticket, self.seat.downloads.start(ticket, self.before.course.top_k))
            for name, ticket in list(latest.items())[: _format.MOST_SITES]
        }

    def read_amendments(self) -> None:
        """In the background. No seal is written before this reading is done."""

        def read() -> tuple[Course, int | None]:
            waiting = _amendments.waiting(self.store, self.before.course)
            return _amendments.decide(self.store, self.seat.run, self.before, waiting)

        if self.seat.run.format > 1:
            self._reading, self._read_at = self.store.runtime.spawn(read), self.store.runtime.now()

    def seal(self, cut_short: bool) -> Manifest | None:
        """The round's manifest, if this site may write it now. `cut_short` is of its own round."""
        now = self.store.runtime.now()
        if self._began == math.inf:
            # A site that is ahead gives the others the time of a round, before its grace begins.
            self._began = now
            self._reminder = self._deadline = max(now, self.opened + self.length) + self.seat.grace
        if not self._reading:
            self.read_amendments()
        if any(not future.done() for future in self._needed()):
            return None
        self._course, self._rewind = (
            self._reading.result() if self._reading else (self._course, None)
        )
        present = {name: self._judge(*parcel) for name, parcel in self._parcels.items()}
        late = self._expected()[0] - present.keys()
        if self._rewind is not None:
            present, late = {}, set()
        elif not self._is_complete(set(present), cut_short, now):
            if self._course == self.before.course or now < self._deadline:
                if now > self._read_at + max(_SECONDS_BETWEEN_READINGS, self.length / 8):
                    self.read_amendments()
                return None
            present, late = {}, set()  # An amendment needs no quorum.
        rates, own = _rules.rates(self.before.standings, self._course), self.seat.sender.name
        ahead = sum((-rates.get(x, 0), x) < (-rates.get(own, 0), own) for x in self._parcels)
        self._turn = min(self._turn, now + _TURN * min(ahead, _MOST_TURNS))
        return None if now < self._turn else self._write(present, late | self._tardy)

    def _write(self, present: dict[Name, Sound | str], late: set[Name]) -> Manifest:
        seat, key = self.seat, f"c/{self.number}"
        seconds = self.store.runtime.now() - self.opened if self._witnessed else 0.0
        seen = Seen(present, late, self._away(), self._course, self._rewind, seconds, time.time())
        proposal = _proposal.propose(seat.run, seat.terms, self.before, seat.sender.name, seen)
        data = self.store.create(key, _records.write_checked(proposal, key), _format.LONGEST_RECORD)
        return _records.read(Manifest, data, key)

    def _incarnation(self, name: Name) -> int:
        offered = self._parcels[name][0].sender.incarnation if name in self._parcels else 0
        joined = dict(self._starters or ()).get(name, 0)
        return max(offered, joined, self.before.standings.get(name, Standing()).incarnation)

    def _said(self, *words: str) -> set[Name]:
        """The sites whose latest life has said such a farewell."""
        said = (x.sender for x in self._farewells if x.word in words)
        return {name for name, incarnation in said if incarnation >= self._incarnation(name)}

    def _away(self) -> set[Name]:
        dead = {name for name, alive in self._pulses.items() if alive.done() and not alive.result()}
        return self._said(_format.LEFT, _format.DONE) | (dead - self._parcels.keys())

    def _expected(self) -> tuple[set[Name], set[Name]]:
        if self.number:
            return _rules.expected(self.before, self._course)
        if self._starters is None:
            joined = _presence.newest(self.store).values()
            self._starters = {x for x in joined if not _presence.read(self.store, x).left}
        return {name for name, _ in self._starters}.difference(self._course.exclude), set()

    def _is_complete(self, present: set[Name], cut_short: bool, now: float) -> bool:
        away, quorum = self._away(), self._course.quorum or self.seat.quorum
        trusted, others = (names - present - away for names in self._expected())
        # A site whose loop ended in this round would be in it, had this one not cut it short.
        counting = (present | (self._said(_format.DONE) if cut_short else set())).difference(
            self._course.exclude
        )
        at_work = _records.replace(self._course, exclude=[*self._course.exclude, *away - present])
        if len(counting) < quorum:
            absent = trusted or self.before.last_seen.keys() - present
            self._report(now, present, f"a quorum of {quorum}", absent)
            return False
        if not _rules.has_majority(self.before, at_work, present):
            absent = _rules.rates(self.before.sites, at_work).keys() - present
            if now > self.opened + self.length:
                self._watch(absent)
            self._report(now, present, "the sites that bring most of the tokens", absent)
            return False
        founder = trusted & {self.seat.run.founder or ""}
        if not self.number and founder and self._brings_tokens():
            # No one knows yet who brings the most, and the founder is likeliest to.
            self._watch(founder)
            self._report(now, present, "the founder", founder)
            return False
        self._moment = min(self._moment, max(now + self._courtesy(), self._earliest()))
        if now >= self._moment and self.seat.keep_pace and _rules.uses_tokens(self.before.sites):
            self._tardy |= trusted
        if _rules.is_last(self.seat.run, self._course, self.number):
            trusted |= others  # They have no later round.
        return not (trusted and now < self._deadline) and not (others and now < self._moment)

    def _brings_tokens(self) -> bool:
        return any(isinstance(x, Sound) and x.offer.tokens for x in self._verdicts.values())

    def _earliest(self) -> float:
        return self.opened + _NEARLY_A_ROUND * self.length

    def _courtesy(self) -> float:
        timing = self.seat.terms.timing
        share = max(_SHARE_OF_A_ROUND, _SHARE_OF_THE_OVERLAP * timing.overlap / timing.every)
        return min(max(_MOMENT, share * self.length), self.seat.grace)

    def _watch(self, names: set[Name]) -> None:
        """Their heartbeats, for as long as the round is open."""

        def stays_alive(sender: Sender) -> bool:
            while _presence.is_alive(self.store, sender):
                if _history.read_manifest(self.store, self.number):
                    return True
            return False

        for name in sorted(names - self._pulses.keys()):
            sender = Sender(name, self._incarnation(name))
            self._pulses[name] = self.store.runtime.spawn(stays_alive, sender)

    def _judge(self, ticket: Ticket, future: Future[Parcel]) -> Sound | str:
        if ticket not in self._verdicts:
            try:
                self._verdicts[ticket] = self._check(ticket, future.result())
            except Gone as error:
                self._verdicts[ticket] = (
                    error.reason if isinstance(error, Unsound) else "it is gone"
                )
        return self._verdicts[ticket]

    def _check(self, ticket: Ticket, parcel: Parcel) -> Sound | str:
        run, header = self.seat.run, Header.read(parcel.payload)
        # A device's queue may be a round long, so from format 2 on the sender gives its norm.
        norm = parcel.offer.norm if run.format > 1 else self.seat.terms.norm(parcel.payload, 0)
        if norm is None or not all(map(math.isfinite, (norm, header.pace, *header.check))):
            return "it is not finite"
        most_steps = run.every * (1 if run.format == 1 else self.number + 1)
        if header.round != ticket.made or not 0 < header.steps <= most_steps or header.pace < 0:
            return "its header is not for this round"
        if len(parcel.offer.averaged) not in (0, 4 * sum(math.prod(x.shape) for x in run.averaged)):
            return "its averaged state has another size"
        age = self.number - ticket.made
        entry = Entry(*ticket.sender, ticket.sha256, header.steps, header.pace, norm, age)
        return Sound(entry, parcel.offer)

    def _report(self, now: float, present: set[Name], need: str, absent: set[Name]) -> None:
        if now >= self._reminder:
            self._reminder = now + REMINDER
            log.warning(
                "Round %d has %s, and needs %s. Waiting for %s.",
                self.number,
                ", ".join(sorted(present)) or "no site",
                need,
                ", ".join(sorted(absent)) or "another site to join",
            )
