"""Changing a live run. An amendment is a record, and the next manifest accepts or refuses it."""

import math
import numbers
import secrets
from collections.abc import Iterable, Mapping

from demo_optax._base import _checks
from demo_optax.sites import _format, _history, _lines, _presence, _records, _rules, _snapshots
from demo_optax.sites._format import Name
from demo_optax.sites._objects import Location
from demo_optax.sites._records import Amendment, Course, Line, Manifest, Run, Verdict
from demo_optax.sites._runtime import Runtime
from demo_optax.sites._store import Store

MOST_STEPS, MOST_POINTS, _LARGEST_TOP_K = 10**7, 256, 64 * 64
_VERDICTS_IN_A_MANIFEST = 16


def read(store: Store, number: int) -> Amendment | None:
    """A damaged one reads as an empty one, which is refused."""
    if (data := store.get(f"a/{number}", _format.LONGEST_RECORD)) is None:
        return None
    try:
        return _records.read(Amendment, data, f"a/{number}")
    except ValueError:
        return Amendment()


def waiting(store: Store, course: Course) -> list[Amendment]:
    found: list[Amendment] = []
    while (amendment := read(store, course.amendments + len(found))) is not None:
        found.append(amendment)
    return found


def _refusal(store: Store, run: Run, before: Manifest, course: Course, new: Amendment) -> str:
    """Why the round after `before` cannot take it, or nothing."""
    reached = (before.round + 2) * run.every
    if _records.replace(new, token=0) == Amendment():
        return "it changes nothing. Give rate, steps, top_k, quorum, exclude, include or rewind"
    if (new.rate or new.top_k) and run.local_demo is None:
        return "rate and top_k are local_demo's, and this run has another recipe"
    if 0 < new.steps <= reached:
        return f"steps is {new.steps:,}, and must be over {reached:,}, where this round ends"
    if new.top_k > _LARGEST_TOP_K or new.quorum > _format.MOST_SITES:
        return f"top_k is at most {_LARGEST_TOP_K:,}, and quorum at most {_format.MOST_SITES}"
    if new.rate != sorted(dict(new.rate).items()) or any(value < 0 for _, value in new.rate):
        return "rate must have rising steps, and no value below 0"
    if new.rate and 0 < (new.steps or course.steps) <= new.rate[0][0]:
        return f"rate begins at step {new.rate[0][0]:,}, when the run has ended. Raise steps too"
    if strangers := sorted(set(new.include) - (set(course.exclude) - set(new.exclude))):
        return f"include has {strangers[0]!r}, which is not excluded, or is in exclude too"
    excluded = {*course.exclude, *new.exclude} - set(new.include)
    if new.exclude and before.sites and excluded >= before.sites.keys():
        return "exclude would leave no site that counts"
    if new.rewind is not None and not _snapshots.has_milestone(store, new.rewind):
        return f"rewind must be a milestone's step: {_snapshots.milestones_text(store, run)}"
    return ""


def decide(
    store: Store, run: Run, before: Manifest, amendments: list[Amendment]
) -> tuple[Course, int | None]:
    """The course after the round that follows `before`, and the milestone that it goes back to."""
    course, number, rewind = before.course, before.round + 1, None
    for new in amendments:
        refusal = _refusal(store, run, before, course, new)
        verdicts = [*course.verdicts, Verdict(number, refusal)][-_VERDICTS_IN_A_MANIFEST:]
        course = _records.replace(course, amendments=course.amendments + 1, verdicts=verdicts)
        if refusal:
            continue
        now, goes_back = number * run.every, new.rewind is not None
        rewind = new.rewind if goes_back else rewind
        course = _records.replace(
            course,
            steps=new.steps or course.steps,
            top_k=new.top_k or course.top_k,
            quorum=new.quorum or course.quorum,
            rate=_lines.replaced(course.rate, new.rate, now) if new.rate else course.rate,
            exclude=sorted({*course.exclude, *new.exclude} - set(new.include)),
            since=number + 1 if new.top_k or goes_back else course.since,
            rewound=number if goes_back else course.rewound,
        )
    return course, rewind


def verdicts(store: Store, run: Run, last: Manifest) -> list[Verdict]:
    """Of all amendments so far. A manifest has the last few, and so leads to those before."""
    found = list(last.course.verdicts)
    while found and len(found) < last.course.amendments:
        earlier = _history.after(store, run, found[0].round).course
        # One round may have decided on more than a manifest lists.
        unlisted = last.course.amendments - len(found) - earlier.amendments
        found[:0] = earlier.verdicts + [Verdict(found[0].round, "no longer on record")] * unlisted
    return found


def in_words(run: Run, amendment: Amendment) -> str:
    points = ", ".join(f"{value:g} at {step:,}" for step, value in amendment.rate)
    parts = [f"rate {points}"] if points else []
    for name in ("steps", "top_k", "quorum"):
        parts += [f"{name} {value:,}"] if (value := getattr(amendment, name)) else []
    for name in ("exclude", "include"):
        parts += [f"{name} {', '.join(names)}"] if (names := getattr(amendment, name)) else []
    if amendment.rewind is not None:
        parts.append(f"rewind to {amendment.rewind * run.every:,}")
    return "; ".join(parts) or "nothing"


def post(store: Store, run: Run, new: Amendment) -> int:
    """Writes an amendment that would be accepted now, and returns its number."""
    _history.require_format_2(store, run, "be amended")
    before = _history.latest(store, run)
    if before.last:
        raise ValueError("The run has ended. Start another from the weights that load gives.")
    earlier = waiting(store, before.course)
    course, _ = decide(store, run, before, earlier)
    joined = set(_presence.newest(store)) if new.exclude or new.quorum else set[Name]()
    refusal = _refusal(store, run, before, course, new)
    if strangers := sorted(set(new.exclude) - joined):
        refusal = f"exclude has {strangers[0]!r}, and the sites are {', '.join(sorted(joined))}"
    counting = joined - ({*course.exclude, *new.exclude} - set(new.include))
    if new.quorum > len(counting):
        refusal = refusal or f"quorum is {new.quorum}, and only {len(counting)} sites could count"
    if _rules.is_last(run, course, before.round + 1) and (new.rate or new.top_k) and not new.steps:
        refusal = refusal or "the last round has begun. Raise steps too"
    if refusal:
        raise ValueError(f"The amendment was not written: {refusal}.")
    data = _records.write_checked(_records.replace(new, token=secrets.randbits(63)), "a")
    number = course.amendments
    while store.create(f"a/{number}", data, _format.LONGEST_RECORD) != data:
        number += 1
    return number


def _line(rate: object) -> Line:
    def is_point(step: object, value: object) -> bool:
        whole = isinstance(step, numbers.Integral) and 0 <= int(step) <= MOST_STEPS
        return whole and isinstance(value, numbers.Real) and 0 <= float(value) < math.inf

    if not (
        isinstance(rate, Mapping)
        and 0 < len(rate) <= MOST_POINTS
        and all(map(is_point, rate, rate.values()))
    ):
        raise ValueError(
            f"rate must map 1 to {MOST_POINTS} whole steps to finite rates of at least 0, such as "
            f"{{70_000: 3e-3, 90_000: 0.0}}, got {rate!r:.200}."
        )
    return sorted((int(step), float(value)) for step, value in rate.items())


def _names(argument: str, names: Iterable[str]) -> list[Name]:
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if len(found) > _format.MOST_SITES or not all(map(_format.is_name, found)):
        raise ValueError(f"{argument} must be a list of sites' names, got {names!r:.200}.")
    return sorted(set(map(str, found)))


def check_steps(name: str, value: int | None) -> None:
    if value is not None:
        _checks.size(name, value)
        _checks.number(name, value, 1, MOST_STEPS, "[]")


def amend(
    store: Location,
    *,
    rate: Mapping[int, float] | None = None,
    steps: int | None = None,
    top_k: int | None = None,
    quorum: int | None = None,
    exclude: Iterable[str] = (),
    include: Iterable[str] = (),
    rewind: int | None = None,
) -> int:
    """Changes a live run. All sites apply the change at the same round, or none does.

    It returns once its record is written. The next round accepts or refuses it, and `status` says
    which. One that makes no sense now raises a `ValueError`, and is not written.

    Args:
        store: As for `join`.
        rate: Steps and the rates there. From the first on, a line through them replaces the
            schedule. It stays level after the last. A round's steps share its value at their middle.
        steps: The run's new length.
        top_k: The new `top_k` of `local_demo`. Sites compile their exchange again.
        quorum: The fewest sites in a round, in place of each site's own `quorum`.
        exclude: Sites whose payloads are to have no weight.
        include: Excluded sites that are to count again.
        rewind: The step of a milestone. The weights go back to it, and all sites drop their progress
            and their optimizer's state. The step, the schedule and the data go on.

    Returns:
        The amendment's number, as `status` shows it.
    """
    for name, value in {"steps": steps, "top_k": top_k, "quorum": quorum}.items():
        check_steps(name, value)
    if rewind is not None:
        _checks.integer("rewind", rewind, 0)
    new = Amendment(
        rate=[] if rate is None else _line(rate),
        steps=int(steps or 0),
        top_k=int(top_k or 0),
        quorum=int(quorum or 0),
        exclude=_names("exclude", exclude),
        include=_names("include", include),
    )
    objects = Store(store, Runtime())
    run = _history.require_run(objects)
    milestone = None if rewind is None else -(-int(rewind) // run.every)
    return post(objects, run, _records.replace(new, rewind=milestone))
