"""A run, seen from outside."""

import datetime
import time

import msgspec

from demo_optax.analysis.report import table
from demo_optax.sites import _amendments, _backlog, _history, _presence, _snapshots
from demo_optax.sites._format import Name, Sender
from demo_optax.sites._objects import Location
from demo_optax.sites._records import Manifest, Presence, Run, Standing
from demo_optax.sites._runtime import Runtime
from demo_optax.sites._store import Store

# A store's clock and this machine's may differ.
_SILENT_SECONDS = 60.0


class SiteStatus(msgspec.Struct, frozen=True):
    """One site. A figure that is not known is None.

    Attributes:
        state: "running", "left" or "silent", or while it runs "excluded", "guarded" or "suspect".
        last_round: The last round that had its payload.
        pace: Its seconds a step.
        tokens_a_second: While it computes.
        counted: The share of its tokens, or else of its steps, that have counted.
        score: How well its payloads agree with the other sites' progress, as a cosine.
        metrics: Their means over its last round.
        last_word: The seconds since its last heartbeat.
        note: Why its work does not count, or why it ended.
    """

    state: str
    last_round: int | None
    pace: float | None
    tokens_a_second: float | None
    counted: float | None
    score: float | None
    metrics: dict[str, float | None]
    last_word: float
    note: str


class AmendmentStatus(msgspec.Struct, frozen=True):
    """`outcome` is "accepted", "waiting", or "refused" and why. `round` is the one that decided."""

    number: int
    change: str
    outcome: str
    round: int | None


class Status(msgspec.Struct, frozen=True):
    """A run. It prints as text. A figure that is not known is None.

    Attributes:
        format: The store's.
        rounds: How many are sealed, and `step` where they reach.
        steps: The run's length.
        ended: Whether its last round is sealed.
        tokens: All that have counted.
        loss: The last round's, from `metrics`, which are the sites' means by their weights.
        seconds_a_round: Lately, and `seconds_left` at that rate.
        sites: By their names.
        amendments: The last 16 that were decided on, and those that wait.
        milestones: The steps of the complete ones.
        bytes_to_join: What a newcomer must download, and `bytes_a_round` what it must from then on.
    """

    format: int
    rounds: int
    step: int
    steps: int | None
    ended: bool
    tokens: int | None
    loss: float | None
    metrics: dict[str, float | None]
    seconds_a_round: float | None
    seconds_left: float | None
    sites: dict[str, SiteStatus]
    amendments: list[AmendmentStatus]
    milestones: list[int]
    bytes_to_join: int | None
    bytes_a_round: int | None

    def summary(self) -> list[str]:
        length = f" of {self.steps:,}" if self.steps else ""
        lines = [f"{self.rounds:,} rounds are sealed, up to step {self.step:,}{length}."]
        facts = [f"{self.tokens:,} tokens have counted."] if self.tokens else []
        facts += [f"The {name} is {_number(x)}." for name, x in self.metrics.items()]
        if self.ended:
            facts.append("The run has ended.")
        elif self.seconds_a_round:
            facts.append(f"A round takes {self.seconds_a_round:.3g} s.")
            facts += [f"{_duration(self.seconds_left)} is left."] if self.seconds_left else []
        lines += [" ".join(facts)] if facts else []
        if self.bytes_to_join and not self.ended:
            lines.append(
                f"A newcomer downloads {self.bytes_to_join / 1e6:,.2f} MB, and then "
                f"{(self.bytes_a_round or 0) / 1e6:,.2f} MB a round."
            )
        if self.milestones:
            steps = [f"{step:,}" for step in self.milestones]
            lines.append(
                f"Milestones: {', '.join(steps if len(steps) < 9 else ['…', *steps[-8:]])}."
            )
        return lines + ([_history.FORMAT_1_LIMITS] if self.format == 1 else [])

    def site_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        header = ("site", "state", "round", "s a step", "tokens/s", "counted", "score", "loss")
        return (*header, "last word", "note"), [
            (
                name,
                x.state,
                "" if x.last_round is None else f"{x.last_round:,}",
                _number(x.pace, ".3g", ""),
                _number(x.tokens_a_second, ",.0f", ""),
                _number(x.counted, ".0%", ""),
                _number(x.score, ".3f", ""),
                _number(x.metrics["loss"]) if "loss" in x.metrics else "",
                f"{_duration(x.last_word)} ago",
                x.note,
            )
            for name, x in self.sites.items()
        ]

    def __str__(self) -> str:
        lines = [*self.summary(), table(*self.site_table())]
        lines += [table(*amendment_table(self.amendments))] if self.amendments else []
        return "\n".join(lines)


def amendment_table(rows: list[AmendmentStatus]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    return ("amendment", "change", "round", "outcome"), [
        (str(x.number), x.change, "" if x.round is None else f"{x.round:,}", x.outcome)
        for x in rows
    ]


def _number(value: float | None, spec: str = ".4g", unknown: str = "not finite") -> str:
    return unknown if value is None else format(value, spec)


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e10))))


def _site(run: Run, last: Manifest, name: Name, beat: Presence, age: float) -> SiteStatus:
    site, state = last.standings.get(name, Standing()), "running"
    if beat.left or age > _SILENT_SECONDS:
        state = "left" if beat.left else "silent"
    elif name in last.course.exclude:
        state = "excluded"
    elif site.suspect:
        state = "guarded" if run.guard else "suspect"
    # A running site's latest tokens are still on their way.
    owed = beat.trained if state in ("left", "silent") else beat.due
    return SiteStatus(
        state=state,
        last_round=last.last_seen.get(name),
        pace=site.pace or None,
        tokens_a_second=site.batch / site.pace if site.batch and site.pace else None,
        counted=min(1.0, site.counted / owed) if owed else None,
        score=site.score if site.scored else None,
        metrics=site.metrics,
        last_word=age,
        note=f"left out: {last.left_out[name]}" if name in last.left_out else beat.note,
    )


def amendments(
    store: Store, run: Run, last: Manifest, verdicts: list[_amendments.Verdict]
) -> list[AmendmentStatus]:
    """Those of these latest verdicts, and those that wait."""
    decided = range(last.course.amendments - len(verdicts), last.course.amendments)
    records = store.runtime.each(lambda number: _amendments.read(store, number), decided)
    outcomes = [(f"refused: {x.refusal}" if x.refusal else "accepted", x.round) for x in verdicts]
    waiting = _amendments.waiting(store, last.course) if run.format > 1 else []
    pending = "refused: the run had ended" if last.last else "waiting"
    rows = zip([*records, *waiting], [*outcomes, *[(pending, None)] * len(waiting)], strict=True)
    return [
        AmendmentStatus(number, _amendments.in_words(run, x) if x else "missing", *outcome)
        for number, (x, outcome) in enumerate(rows, decided.start)
    ]


def read(store: Store, run: Run, last: Manifest) -> Status:
    senders, written = _presence.newest(store), store.listing("n")

    def site(sender: Sender) -> SiteStatus:
        heard = written[_presence.key(sender).removeprefix("n/")]["last_modified"]
        age = round(max(0.0, time.time() - heard.timestamp()), 1)
        return _site(run, last, sender.name, _presence.read(store, sender), age)

    step, length = _history.step_after(run, last), last.course.steps
    to_join = a_round = None
    if run.format > 1:
        snapshot = max(k for k in _snapshots.shelves(store, run) if k <= last.round + 1)
        since = _history.after(store, run, snapshot)
        to_join = run.shared_bytes + _backlog.payload_bytes_between(since, last, 0)
        earlier = _history.after(store, run, max(0, last.round - 1))
        a_round = (last.sent - earlier.sent) // max(1, last.round - earlier.round)
    return Status(
        format=run.format,
        rounds=last.round + 1,
        step=step,
        steps=length or None,
        ended=last.last,
        tokens=last.tokens or None,
        loss=last.metrics.get("loss"),
        metrics=last.metrics,
        seconds_a_round=last.seconds or None,
        seconds_left=(length - step) / run.every * last.seconds
        if length and last.seconds
        else None,
        sites=dict(zip(senders, store.runtime.each(site, [*senders.values()]), strict=True)),
        amendments=amendments(store, run, last, last.course.verdicts),
        milestones=[min(k * run.every, step) for k in _snapshots.milestones(store, run)],
        bytes_to_join=to_join,
        bytes_a_round=a_round,
    )


def status(store: Location) -> Status:
    """The state of the run in a store, and of each site. It only reads.

    Args:
        store: As for `join`.
    """
    objects = Store(store, Runtime())
    run = _history.require_run(objects)
    return read(objects, run, _history.latest(objects, run))
