"""The manifest that a site would write for a round, from what it has seen of it."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from demo_optax.rounds.timing import Timing
from demo_optax.sites import _format, _lines, _records, _rules, _scores
from demo_optax.sites._format import Name
from demo_optax.sites._records import Course, Entry, Manifest, Metrics, Offer, Run, Standing

_FAR_LARGER = 20
# Dense payloads outweigh a snapshot at once.
_FEWEST_ROUNDS_A_SNAPSHOT = 8
_SNAPSHOTS_SHARE_OF_AN_UPLINK = 0.1
# A quicker upload measures the latency, not the uplink.
_MEASURABLE_SECONDS = 0.5
_ROUNDS_IN_THE_USUAL_LENGTH = 10


@dataclasses.dataclass(frozen=True)
class Terms:
    """What the protocol must know of the model.

    Attributes:
        timing: The steps of a whole round, and when it lands.
        payload_bytes: The size of every payload, for a `top_k`. 0 stands for the run's first.
        shared_bytes: The size of a snapshot.
        norm: The norm of what a payload decodes to, for a `top_k`.
        decay: What a site's progress is multiplied by in each step.
        numbers: This site's rate and weight decay at a step, if its recipe has any.
    """

    timing: Timing
    payload_bytes: Callable[[int], int]
    shared_bytes: int
    norm: Callable[[bytes, int], float]
    decay: float = 1.0
    numbers: Callable[[int], dict[str, float]] = lambda step: {}


class Sound(NamedTuple):
    """A payload that has been downloaded and checked."""

    entry: Entry
    offer: Offer


class Seen(NamedTuple):
    """What a site has seen of a round.

    Attributes:
        present: Each site's payload, or why it cannot count.
        late: The sites that were waited for in vain, or too long.
        away: Those that have left or died.
        course: The settings after the new amendments, and `rewind` the milestone of one.
        seconds: Since the round before was sealed, or 0 if this site did not see that.
    """

    present: Mapping[Name, Sound | str]
    late: Collection[Name]
    away: Collection[Name]
    course: Course
    rewind: int | None
    seconds: float
    time: float


def propose(run: Run, terms: Terms, before: Manifest, sealer: Name, seen: Seen) -> Manifest:
    number = before.round + 1
    left_out = {name: x for name, x in seen.present.items() if isinstance(x, str)}
    sound = {name: x for name, x in seen.present.items() if isinstance(x, Sound)}
    left_out |= _outliers([x.entry for x in sound.values()], before.entries)
    sound = {name: x for name, x in sound.items() if name not in left_out}
    last_seen = before.last_seen | dict.fromkeys(sound, number)
    last_seen = dict(sorted(last_seen.items(), key=lambda item: -item[1])[: _format.MOST_SITES])
    size = terms.payload_bytes(before.course.top_k)
    owed = min(len(sound) * size, terms.shared_bytes // _FEWEST_ROUNDS_A_SNAPSHOT)
    entries = [x.entry for x in sound.values()]
    plain = Manifest(number, sealer, entries, left_out, last_seen, _debt(terms, before, owed))
    if run.format == 1:
        return plain

    sites = _standings(before, last_seen, sound, seen)
    entries = [_weighed(run, terms, seen.course, sites, x) for x in sound.values()]
    for entry in entries:
        gained = (entry.tokens or entry.steps) if entry.weight else 0
        site = sites[entry.name]
        sites[entry.name] = _records.replace(site, counted=site.counted + gained)
    writers = [e.name for e in entries if e.weight and not sites[e.name].away] or [sealer]
    scribe = max(writers, key=lambda name: sites.get(name, Standing()).uplink)
    seconds = before.seconds or seen.seconds
    seconds += ((seen.seconds or seconds) - seconds) / min(number + 1, _ROUNDS_IN_THE_USUAL_LENGTH)
    if 0 < (uplink := sites.get(scribe, Standing()).uplink) < size / _MEASURABLE_SECONDS:
        owed = min(owed, int(_SNAPSHOTS_SHARE_OF_AN_UPLINK * uplink * seconds))
    return _records.replace(
        plain,
        format=run.format,
        entries=entries,
        debt=0 if _rules.is_milestone(run, number + 1) else _debt(terms, before, owed),
        scribe=scribe,
        numbers=_numbers(terms, seen.course, number),
        top_k=before.course.top_k,
        rewind=seen.rewind,
        last=_rules.is_last(run, seen.course, number),
        course=seen.course,
        sites=sites,
        metrics=_mean_metrics([(e.weight or 0.0, sound[e.name].offer.metrics) for e in entries]),
        tokens=before.tokens + sum(entry.tokens for entry in entries if entry.weight),
        sent=before.sent + len(entries) * size,
        seconds=round(seconds, 4),
        time=round(seen.time, 2),
    )


def _debt(terms: Terms, before: Manifest, owed: int) -> int:
    debt = before.debt + max(1, owed)
    return 0 if debt >= terms.shared_bytes else debt


def _outliers(entries: list[Entry], earlier: list[Entry]) -> dict[Name, str]:
    def usual(entry: Entry, others: list[Entry]) -> float:
        """What their norms would be after as many steps as this entry has."""
        norms = [x.norm * max(1, entry.steps / max(1, x.steps)) for x in others if x.norm]
        return statistics.median_low(norms or [0.0])

    found = {}
    for entry in entries:
        peers = usual(entry, [other for other in entries if other is not entry])
        if peers and entry.norm > _FAR_LARGER * max(peers, usual(entry, earlier)):
            found[entry.name] = f"it is {entry.norm / peers:.3g} times as large as its peers'"
    return found


def _standings(
    before: Manifest, names: Collection[Name], sound: Mapping[Name, Sound], seen: Seen
) -> dict[Name, Standing]:
    sites = {}
    for name in sorted(names):
        site = before.sites.get(name, Standing())
        if name in sound:
            entry, offer = sound[name]
            site = _records.replace(
                site,
                incarnation=entry.incarnation,
                pace=entry.pace or site.pace,
                batch=round(offer.tokens / entry.steps, 3) or site.batch,
                uplink=offer.uplink or site.uplink,
                away=False,
                place=max(offer.place, site.place),
                metrics=offer.metrics or site.metrics,
            )
        site = _records.replace(site, away=site.away or name in seen.away)
        if name in seen.late and not site.away:
            strikes = _rules.strikes_after(site, before.round + 1)
            site = _records.replace(site, late=before.round + 1, strikes=strikes)
        sites[name] = site
    given = {name: x.offer.scores for name, x in sound.items()}
    return _scores.updated(sites, given, _rules.rates(sites, seen.course))


def _weighed(
    run: Run, terms: Terms, course: Course, sites: Mapping[Name, Standing], sound: Sound
) -> Entry:
    entry, site = sound.entry, sites[sound.entry.name]
    tokens = sound.offer.tokens or round(site.batch * entry.steps)
    barred = entry.name in course.exclude or (run.guard and site.suspect)
    weight = 0.0 if barred else float(tokens or _rules.usual_batch(sites) * entry.steps)
    decay = terms.decay ** (entry.age * run.every) if terms.decay else 1.0
    return _records.replace(entry, tokens=tokens, weight=weight, decay=decay)


def landing_step(timing: Timing, course: Course, number: int) -> int:
    """The step whose rate a round is applied with."""
    step = timing.landing_step(number)
    return min(step, course.steps - 1) if course.steps else step


def _numbers(terms: Terms, course: Course, number: int) -> dict[str, float]:
    step = landing_step(terms.timing, course, number)
    rate = _lines.amended(course.rate, step)
    return terms.numbers(step) | ({} if rate is None else {"learning_rate": rate})


def _mean_metrics(weighted: list[tuple[float, Metrics]]) -> Metrics:
    names = sorted({name for weight, metrics in weighted if weight for name in metrics})
    means: Metrics = {}
    for name in names[: _records.MOST_METRICS]:
        weights, values = zip(*((w, x[name]) for w, x in weighted if w and name in x), strict=True)
        mean = (
            math.nan if None in values else sum(map(float.__mul__, weights, values)) / sum(weights)
        )
        means[name] = float(f"{mean:.6g}") if math.isfinite(mean) else None
    return means
