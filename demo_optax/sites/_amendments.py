"""Changing a live run. An amendment is a record, and the next manifest accepts or refuses it."""

import secrets

from demo_optax.sites import _format, _history, _lines, _presence, _records, _rules, _snapshots
from demo_optax.sites._format import Name
from demo_optax.sites._records import Amendment, Course, Manifest, Run, Verdict
from demo_optax.sites._store import Store

_LARGEST_TOP_K = 64 * 64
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


def _excluded(course: Course, new: Amendment) -> set[Name]:
    return {*course.exclude, *new.exclude} - set(new.include)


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
    excluded = _excluded(course, new)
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
            exclude=sorted(_excluded(course, new)),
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
    counting = joined - _excluded(course, new)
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
