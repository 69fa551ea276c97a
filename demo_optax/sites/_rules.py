"""Whose payload may count, who sets a round's length, and who is waited for.

All of it follows from the last manifest, so every site finds the same.
"""

import statistics
from collections.abc import Collection, Mapping

from demo_optax.sites import _format
from demo_optax.sites._format import Name, Ticket
from demo_optax.sites._records import Course, Manifest, Run, Standing

# A site that was late gets no grace for this many rounds, and twice as many each further time.
_DISTRUSTED_ROUNDS, _MOST_STRIKES = 16, 8
# One that has missed more rounds than this is not expected at all.
_MISSED_ROUNDS = 2
# A site that brings this share of a leader's tokens leads too.
_NEARLY = 0.8


def may_count(run: Run, before: Manifest, ticket: Ticket) -> bool:
    """In the round after `before`. Once a payload may not, it never will."""
    name, incarnation = ticket.sender
    age = before.round + 1 - ticket.made
    return (
        0 <= age <= (_format.OLDEST if run.format > 1 else 0)
        and not before.last
        and ticket.made >= before.course.since
        and ticket.made > before.last_seen.get(name, -1)
        and incarnation >= before.sites.get(name, Standing()).incarnation
    )


def uses_tokens(sites: Mapping[Name, Standing]) -> bool:
    return any(site.batch for site in sites.values())


def usual_batch(sites: Mapping[Name, Standing]) -> float:
    """What a step is taken for at a site that gives no tokens."""
    return statistics.fmean([site.batch for site in sites.values() if site.batch] or [1.0])


def rates(sites: Mapping[Name, Standing], course: Course) -> dict[Name, float]:
    """The tokens a second of each site that is at work, and whose pace is known."""
    batch = usual_batch(sites)
    return {
        name: (site.batch or batch) / site.pace
        for name, site in sites.items()
        if site.pace and not site.away and name not in course.exclude
    }


def _recent(before: Manifest, name: Name) -> bool:
    return before.round - before.last_seen.get(name, 0) < _MISSED_ROUNDS


def leaders(before: Manifest) -> dict[Name, float]:
    """The paces of the fewest sites that bring over half of the tokens, and their near equals."""
    sites = before.standings
    found = {k: v for k, v in rates(sites, before.course).items() if _recent(before, k)}
    left, least = sum(found.values()) / 2, 0.0
    for least in sorted(found.values(), reverse=True):
        left -= least
        if left < 0:
            break
    return {name: sites[name].pace for name, rate in found.items() if rate >= _NEARLY * least}


def round_seconds(run: Run, before: Manifest) -> float:
    """How long the next round computes, or 0 if no pace is known. No leader has to wait."""
    return run.every * min(leaders(before).values(), default=0.0)


def has_majority(before: Manifest, course: Course, present: Collection[Name]) -> bool:
    """Only a run that counts tokens needs one."""
    if not uses_tokens(before.sites):
        return True
    found = rates(before.sites, course)
    return not found or 2 * sum(found.get(name, 0.0) for name in present) > sum(found.values())


def _distrusted_rounds(site: Standing) -> int:
    return _DISTRUSTED_ROUNDS * 2 ** (min(max(1, site.strikes), _MOST_STRIKES) - 1)


def strikes_after(site: Standing, number: int) -> int:
    """If it is late for that round. A long spell on time clears the earlier ones."""
    lately = site.late is not None and number - site.late < 4 * _distrusted_rounds(site)
    return site.strikes + 1 if lately else 1


def expected(before: Manifest, course: Course) -> tuple[set[Name], set[Name]]:
    """The sites that get a grace, since they have been on time, and those that get a moment."""
    trusted, others = set[Name](), set[Name]()
    for name, site in before.standings.items():
        if not site.away and name not in course.exclude and _recent(before, name):
            on_time = site.late is None or before.round - site.late >= _distrusted_rounds(site)
            (trusted if on_time else others).add(name)
    return trusted, others


def is_last(run: Run, course: Course, number: int) -> bool:
    return 0 < course.steps <= (number + 1) * run.every


def is_milestone(run: Run, rounds: int) -> bool:
    """Whether a multiple of `keep_every` fell in the last of that many rounds."""
    step = rounds * run.every
    return bool(run.keep_every) and step // run.keep_every > (step - run.every) // run.keep_every
