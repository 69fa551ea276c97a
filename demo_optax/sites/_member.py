"""A site's life in a run: entering it, sending and landing each round, and catching up.

It knows nothing of JAX. Every process of a site runs it, and `lead` gives them all what the first
one reads from the store.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from demo_optax.sites import _follower, _format, _lines, _payloads, _proposal, _rules, _scribe
from demo_optax.sites._account import Account, Flight, Learner
from demo_optax.sites._ballot import Seat
from demo_optax.sites._blobs import Gone
from demo_optax.sites._follower import Follower, Lead
from demo_optax.sites._format import Farewell, Name
from demo_optax.sites._ledger import Ledger
from demo_optax.sites._notices import Notices
from demo_optax.sites._pacing import Pacing
from demo_optax.sites._payloads import Sealed
from demo_optax.sites._presence import Lease
from demo_optax.sites._proposal import Terms
from demo_optax.sites._records import Offer, Run
from demo_optax.sites._runtime import log

_MOST_RELOADS_IN_A_ROW = 3
FROM_ANOTHER_RUN = (
    "opt_state is from a run that this store does not hold. Give that run's store, or pass "
    "site.tx.init(params) to start from its weights alone."
)


@dataclasses.dataclass(frozen=True)
class Wishes:
    """The arguments of `join` that are each site's own. `steps` matters in format 1 alone."""

    name: Name
    quorum: int
    grace: float
    keep_pace: bool
    steps: int = 0


class Member:
    """One site. Only its first process has a `lease`, and with it a ledger and a scribe.

    Attributes:
        landed: The manifest of the last round that it has applied.
        last: The latest manifest that it knows.
        planned: The steps that it should take in the current round.
        due: The steps in this round after which it needs `advance`.
        ended: Whether the run is over.
        drift: How far its shared weights were from the other senders', over their norm.
    """

    def __init__(
        self,
        run: Run,
        terms: Terms,
        wishes: Wishes,
        lease: Any,
        lead: Lead,
        report: Callable[[], Offer],
    ) -> None:
        self.run, self.terms, self.wishes, self.lead = run, terms, wishes, lead
        self.name, self.timing = wishes.name, terms.timing
        self.lease: Lease = lease
        self.ledger: Ledger = None  # type: ignore[assignment]
        self.follower = Follower(lease and lease.store, run, terms, lead)
        self.follower.pin = lambda number: self.say(pin=number)
        self.account = Account(run, lead(lambda: lease.sender), report)
        self.pacing = Pacing(self.name, self.timing, wishes.keep_pace)
        self.notices = Notices(run, self.name, lambda text: self.say(note=text))
        self.scribe = lease and _scribe.Scribe(
            lease.store, run, self.name, wishes.grace, self._make_way
        )
        self.landed = self.last = run.before_the_first_round()
        self.planned = self.due = self.timing.every
        self.ended, self.drift, self._reloads = False, 0.0, 0
        self._trained_before = lease.presence.trained if lease else 0

    @property
    def length(self) -> int:
        """The run's steps."""
        return self.landed.course.steps or self.wishes.steps or 2**63

    def _make_way(self) -> None:
        if self.ledger:
            self.ledger.make_way()

    def say(self, **changes: int | str | None) -> None:
        if self.lease and self.run.format > 1:
            self.lease.say(**changes)

    def enter(self, learner: Learner) -> None:
        """Catches up with the run, from a fresh state or from a checkpoint."""
        fresh, self.last = not learner.run, self.follower.latest(0)
        if not fresh and (learner.run != self.run.id or learner.applied > self.last.round + 1):
            raise ValueError(FROM_ANOTHER_RUN)
        if self.ledger:
            self.ledger.close()
        self.landed = self.follower.after(learner.applied)
        if not fresh:
            self.account.restore(learner, self.terms.payload_bytes(self.landed.course.top_k))
        self._catch_up(learner, reload=fresh)
        learner.run = self.run.id
        self.lead(lambda: self._take_a_seat(learner))
        # The open round may need the payload that a checkpoint had no room for.
        owes = learner.round > self.last.round + 1 and not self.account.flight
        if self.last.round >= learner.round or owes:
            # No one waits for a newcomer, and it starts late.
            self._begin(learner, self.last.round + 1, on_time=self.name in self.last.names)
        else:
            self.planned = self._full(learner.round)
            self._set_due(learner)

    def _take_a_seat(self, learner: Learner) -> None:
        wishes, store = self.wishes, self.lease.store
        own = (self.lease.sender, self.follower.downloads, wishes.quorum, wishes.grace)
        seat = Seat(store, self.run, self.terms, *own, wishes.keep_pace)
        self.ledger = Ledger(seat, self.last, learner.applied)
        counted = self.last.sites[self.name].counted if self.name in self.last.sites else 0
        self._trained_before = max(self._trained_before, counted - self.account.trained)
        if self.account.flight:
            self._offer_again(self.account.flight)
            self.ledger.end_round(learner.round - 1)

    def _offer_again(self, flight: Flight) -> None:
        """A checkpoint holds a payload without its offer, which an earlier life may have stored."""
        offer = _payloads.earlier_offer(self.lease.store, self.run, flight.ticket)
        if offer is None:
            norm = self.terms.norm(flight.parcel.payload, self.landed.course.top_k)
            offer = Offer(norm if math.isfinite(norm) else None)
        self.ledger.offer(flight.ticket, flight.parcel._replace(offer=offer), cut_short=False)

    def advance(self, learner: Learner) -> None:
        """Lands the last round, or ends this one, or both."""
        if self.ended:
            raise RuntimeError("The run has ended. Train only `while site.running`.")
        self.account.count_steps(learner)
        if learner.steps >= self.planned and self._leaders_have_left(learner):
            # So in a run with no length, all sites that stop at one step have the same weights.
            self.planned = self._full(learner.round)
            self._set_due(learner)
        passed = False
        if learner.applied < learner.round and learner.steps >= self.due:
            passed = self._land(learner)
            if learner.applied == 1:  # Only now does it know the others' pace.
                self.planned = self.lead(lambda: self.pacing.in_time(self.last, self.planned))
        if self.ended or passed or learner.steps >= self.planned:
            self._end_round(learner)
        else:
            self._set_due(learner)

    def _leaders_have_left(self, learner: Learner) -> bool:
        """Whether this round was cut short for sites that have left in it."""
        full, leaders = self._full(learner.round), _rules.leaders(self.last).keys() - {self.name}
        if learner.steps >= full or self.landed.course.steps or not leaders:
            return False

        def have_left() -> bool:
            found = _payloads.listed(self.lease.store, learner.round)
            return leaders <= {x.sender.name for x in found if isinstance(x, Farewell)}

        return self.lead(have_left)

    def _end_round(self, learner: Learner) -> None:
        number = learner.round
        self.account.end_round(learner)
        self.say(trained=self._trained_before + self.account.trained)
        if not self.ended and self.lead(lambda: self.ledger.ballot.number) > number:
            self._catch_up(learner, reload=False)
        late = self.last.round >= number
        # Format 1 takes no late payload.
        if not self.ended and not (late and self.run.format == 1):
            self._send(learner)
        if self.ledger:
            self.ledger.end_round(number)
        is_last = _rules.is_last(self.run, self.landed.course, number)
        if not (self.ended or late) and (is_last or not self.timing.overlap):
            self._land(learner)
        on_time = self.last.round <= number and (not late or self.name in self.last.names)
        self._begin(learner, max(number, self.last.round) + 1, on_time)

    def _send(self, learner: Learner) -> None:
        course = self.landed.course
        flight = self.account.pack(learner, self.lead(lambda: self.pacing.pace), course.top_k)
        # Now, since the ledger's thread would have to queue behind the next steps.
        self.terms.numbers(_proposal.landing_step(self.timing, course, learner.round))
        if flight and self.ledger:
            self.ledger.offer(
                flight.ticket, flight.parcel, self.planned < self._full(learner.round)
            )

    def _land(self, learner: Learner) -> bool:
        """Applies the next round, and any after it. Returns whether the run has passed it."""
        number, counted, stale = learner.applied, False, True
        try:
            sealed = self.lead(lambda: self.ledger.sealed(number))
            own, checks = learner.check(), _follower.checks_of(sealed)
            stale = self.lead(lambda: 0 < len(checks) >= 2 * _follower.agreeing(own, checks))
            self.drift = max((math.dist(own, x) for x in checks), default=0.0) / (own[0] or 1)
            self.account.score(learner, sealed)
            self._apply(learner, sealed, start=number, sound=not stale)
            counted = self.name in sealed.manifest.names
            self._note_difference(number, stale)
        except Gone:
            stale = True
        if stale or not counted:
            self._catch_up(learner, reload=stale, least=number + 1)
        return self.last.round >= learner.round

    def _note_difference(self, number: int, stale: bool) -> None:
        self._reloads = self._reloads + 1 if stale else 0
        if self._reloads >= _MOST_RELOADS_IN_A_ROW:
            raise RuntimeError(
                f"In round {number}, the shared weights still differ from other sites' after "
                "reloading. Give all sites the same outer optimizer, with the same schedule, and "
                "check their hardware."
            )
        if stale:
            log.warning("Shared weights differ in round %d: reloading them.", number)

    def _apply(self, learner: Learner, sealed: Sealed, start: int, sound: bool = True) -> None:
        manifest = sealed.manifest
        self.follower.land(learner, sealed)
        self.landed = manifest
        self.last = max(self.last, manifest, key=lambda x: x.round)
        # A reload replays rounds that the progress has been through.
        if manifest.round >= start:
            void = self.account.land(learner, manifest)
            if self.ledger and not self.account.flight:
                self.ledger.withdraw()
            if learner.run:
                self.notices.landed(manifest, void)
            self.say(due=self._trained_before + self.account.trained)
        due = not manifest.debt or _scribe.is_milestone(self.run, manifest)
        if due and sound and self.lead(lambda: self.scribe.wants(manifest)):
            spool = self.scribe and _scribe.Spool()
            for leaf in learner.shared_leaves():
                if spool:
                    spool.add(leaf)
            if spool:
                self.scribe.publish(spool, manifest)
        self.ended = manifest.last

    def _catch_up(self, learner: Learner, reload: bool, least: int = 0) -> None:
        start = learner.applied

        def target() -> int:
            self.last = self.follower.latest(self.last.round + 1)
            return max(least, start, self.follower.landed_by(self.last))

        def land(sealed: Sealed) -> None:
            nonlocal start
            self._apply(learner, sealed, start)
            start = max(start, learner.applied)

        first = start
        skipped = self.follower.reach(learner, target, reload, land)
        if self.landed.round != learner.applied - 1:
            self.landed = self.follower.after(learner.applied)
        self.ended = self.landed.last
        if skipped:
            # The rounds that it skipped may hold its progress, or a rewind.
            rewound = self.landed.course.rewound
            self.account.drop(learner, everything=rewound is not None and rewound >= first)
        if self.ledger:
            self.ledger.applied = learner.applied
            if not self.account.flight:
                self.ledger.withdraw()

    def _full(self, number: int) -> int:
        """The steps of a round for a site that is in time. The run's last may have fewer."""
        return max(1, min(self.timing.every, self.length - self.timing.step(number, 0)))

    def _begin(self, learner: Learner, number: int, on_time: bool) -> None:
        jumps = self.timing.step(number, 0) != self.timing.step(learner.round, learner.steps)
        learner.round, learner.steps = number, 0
        self.account.begin_round()
        if jumps:
            learner.jump()

        def plan() -> int:
            full, ballot = self._full(number), self.ledger.ballot
            if on_time:
                steps, flight = self.pacing.in_time(self.last, full), self.account.flight
                if flight and flight.ticket.made < number - 1 and self.ledger.uplink:
                    upload_seconds = len(flight.parcel.payload) / self.ledger.uplink
                    return self.pacing.after_a_miss(steps, upload_seconds)
                return steps
            elapsed = self.ledger.runtime.now() - ballot.opened
            return self.pacing.in_what_is_left(self.last, full, elapsed)

        self.planned = self.lead(plan)
        self._set_due(learner)

    def _set_due(self, learner: Learner) -> None:
        if self.landed.last:
            # So that the trainer's parameters are the shared weights.
            self.account.drop(learner, everything=False)
        first = self.timing.step(learner.round, 0)
        self.ended = self.landed.last or (self.run.format == 1 and 0 < self.wishes.steps <= first)
        self.planned = min(self.planned, self._full(learner.round))
        lands = learner.applied < learner.round
        self.due = self.timing.overlap_in(self.planned) if lands else self.planned
        self.due = self.timing.every + 1 if self.ended else self.due
        middle = first + (self._full(learner.round) - 1) / 2
        learner.follow(_lines.amended(self.landed.course.rate, middle))

    def abandon(self, learner: Learner) -> None:
        """After a wait was cut off. Half a snapshot is no state of the run."""
        if self.follower.loading:
            self.account.drop(learner, everything=False)
            learner.run = learner.round = learner.steps = learner.applied = 0

    def leave(self, number: int, seconds: float, finished: bool) -> None:
        """Sees the last payload and snapshot into the store, and tells the others."""
        if self.ledger:
            began = self.ledger.runtime.now()
            self.ledger.leave(number, _format.DONE if finished else _format.LEFT, seconds)
            self.scribe.finish(seconds - (self.ledger.runtime.now() - began), in_full=finished)
