"""What a site has trained, sent and had counted, so that no step lands twice or is lost unsaid."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from demo_optax.sites import _format, _records, _rules
from demo_optax.sites._follower import Reader
from demo_optax.sites._format import Header, Sender, Ticket
from demo_optax.sites._payloads import Parcel, Sealed
from demo_optax.sites._records import Manifest, Offer, Run


class Learner(Reader, Protocol):
    """A site's copy of the run.

    Attributes:
        run: The run's id, or 0 before it has joined one.
        round: The round that it is computing.
        steps: Its steps in this round.
    """

    run: int
    round: int
    steps: int

    def encode(self, top_k: int) -> tuple[bytes, float]:
        """A payload's arrays, and their norm."""

    def scores(self, sealed: Sealed) -> list[float]:
        """The cosine of each of a round's payloads with the progress."""

    def settle(self, payload: bytes, top_k: int, age: int) -> None: ...
    def forget(self, everything: bool) -> None: ...
    def read_outbox(self) -> bytes | None: ...
    def write_outbox(self, payload: bytes | None) -> None: ...
    def follow(self, rate: float | None) -> None:
        """Its steps are to take this rate, or else its own schedule's."""

    def jump(self) -> None:
        """Its schedules are to go on from the run's step."""


@dataclasses.dataclass
class Flight:
    """A payload on its way. `age` is its sender's steps since, in which it has decayed."""

    ticket: Ticket
    parcel: Parcel
    age: int = 0


class Work(NamedTuple):
    steps: int = 0
    tokens: int = 0

    def plus(self, steps: int, tokens: int) -> "Work":
        return Work(self.steps + steps, self.tokens + tokens)


class Account:
    """A payload leaves the progress only when a round lands with it.

    `report` gives the trainer's tokens and the rest of an offer, since it was last called.

    Attributes:
        flight: The one payload that the site may have on its way.
        trained: Its tokens in this life up to the end of its last round, or else its steps.
    """

    def __init__(self, run: Run, sender: Sender, report: Callable[[], Offer]) -> None:
        self.run, self.sender, self._report = run, sender, report
        self.flight: Flight | None = None
        self.trained = 0
        self._unsent, self._news, self._scores = Work(), Offer(), dict[str, float]()
        # Its steps in this round: at its last look, before the trainer's reports, and dropped.
        self._steps = self._unreported = self._dropped = 0
        # Whether its progress came from a checkpoint, so that an earlier life has held it too.
        self._inherited = False

    def restore(self, learner: Learner, payload_bytes: int) -> None:
        self._steps, self._unreported, self._dropped = learner.steps, learner.steps, 0
        self._inherited, self._unsent, self.flight = True, Work(), None
        # A larger top_k than the run's first leaves no room in the state for a payload.
        if (outbox := learner.read_outbox()) and len(outbox) >= payload_bytes:
            payload = outbox[:payload_bytes]
            made = Header.read(payload).round
            age = max(0, learner.round - made - 1) * self.run.every + learner.steps
            self.flight = Flight(self._ticket(payload), Parcel(Offer(), payload), age)

    def _ticket(self, payload: bytes) -> Ticket:
        return Ticket(self.sender, _format.digest(payload), Header.read(payload).round)

    def count_steps(self, learner: Learner) -> None:
        if self.flight:
            self.flight.age += learner.steps - self._steps
        self._steps = learner.steps

    def _read_report(self, learner: Learner) -> int:
        """The steps that it covers."""
        self._news, steps = self._report(), learner.steps - self._unreported
        self.trained, self._unreported = self.trained + (self._news.tokens or steps), learner.steps
        return steps

    def end_round(self, learner: Learner) -> None:
        reported, kept = self._read_report(learner), learner.steps - self._dropped
        # A checkpoint holds no tokens, so its steps are taken to have been like the new ones.
        tokens = round(self._news.tokens * kept / reported) if reported else 0
        self._unsent = self._unsent.plus(min(kept, self.run.every), tokens)

    def begin_round(self) -> None:
        self._steps = self._unreported = self._dropped = 0

    def pack(self, learner: Learner, pace: float, top_k: int) -> Flight | None:
        """None if a payload is still on its way. Even an empty one is sent, for the quorum."""
        if self.flight:
            return None
        (steps, tokens), self._unsent = self._unsent, Work()
        steps = min(
            steps or 1, self.run.every * (learner.applied + 1 if self.run.format > 1 else 1)
        )
        arrays, norm = learner.encode(top_k)
        payload = Header(learner.applied, steps, pace, learner.check()).write() + arrays
        known = norm if math.isfinite(norm) else None
        offer = _records.replace(self._news, norm=known, tokens=tokens, scores=self._scores)
        self.flight, self._scores = Flight(self._ticket(payload), Parcel(offer, payload)), {}
        learner.write_outbox(payload)
        return self.flight

    def score(self, learner: Learner, sealed: Sealed) -> None:
        names = sealed.manifest.names
        if self.run.format > 1 and self.trained and set(names) - {self.sender.name}:
            pairs = zip(names, learner.scores(sealed), strict=True)
            found = {k: round(v, 5) for k, v in pairs if k != self.sender.name and math.isfinite(v)}
            self._scores = dict(list((found | self._scores | found).items())[: _format.MOST_SITES])

    def land(self, learner: Learner, manifest: Manifest) -> Flight | None:
        """Takes what a round delivered out of the progress. Returns a payload that is now void."""
        flight, name = self.flight, self.sender.name
        entry = next((entry for entry in manifest.entries if entry.name == name), None)
        if manifest.rewind is not None or (flight and name in manifest.left_out):
            self.drop(learner, everything=True)
        elif flight and entry and entry.sha256 == flight.ticket.sha256:
            learner.settle(flight.parcel.payload, manifest.top_k, flight.age)
            self._clear(learner)
        elif entry and self._inherited:
            # An earlier life's payload has counted, and so has delivered what the checkpoint held.
            self.drop(learner, everything=False)
        elif flight and not _rules.may_count(self.run, manifest, flight.ticket):
            steps = Header.read(flight.parcel.payload).steps
            self._unsent = self._unsent.plus(steps, flight.parcel.offer.tokens)
            self._clear(learner)
            return flight
        return None

    def drop(self, learner: Learner, everything: bool) -> None:
        learner.forget(everything)
        self._read_report(learner)
        self._dropped = learner.steps
        self._unsent, self._inherited, self._scores = Work(), False, {}
        self._clear(learner)

    def _clear(self, learner: Learner) -> None:
        if self.flight:
            learner.write_outbox(None)
        self.flight = None
