"""Telling a site that harms the run by the direction of its payloads."""

import math
from collections.abc import Iterable, Mapping

from demo_optax.sites import _records
from demo_optax.sites._format import Name
from demo_optax.sites._records import Standing

# The rounds that a running score remembers, and that it needs before it is trusted.
_MEMORY = 4
# As shares of the rest's score: below the first a site is suspect, until it is above the second.
_SUSPECT, _CLEARED = 0.3, 0.5
# Where the rest agree less than this, no site stands out.
_LEAST_AGREEMENT = 0.01
# A fault only lowers the scores that a site gives, so of two near equals the higher one decides.
_UPPER_HALF = 0.4


def _median(weighted: Iterable[tuple[float, float]]) -> float:
    pairs = sorted(weighted, reverse=True)
    left = _UPPER_HALF * sum(weight for _, weight in pairs)
    for value, weight in pairs:
        left -= weight
        if left <= 0:
            return value
    return pairs[-1][0]


def updated(
    sites: Mapping[Name, Standing],
    given: Mapping[Name, Mapping[Name, float]],
    rates: Mapping[Name, float],
) -> dict[Name, Standing]:
    """The standings after the scores that each sender has `given`. `rates` are those at work."""
    sites = dict(sites)
    for name, site in sites.items():
        judges = [judge for judge in given if name in given[judge] and not sites[judge].suspect]
        # One small or broken judge says little.
        weight = sum(rates.get(judge, 0.0) for judge in judges)
        if 2 * weight > sum(rate for other, rate in rates.items() if other != name) * _UPPER_HALF:
            score = _median((given[judge][name], rates.get(judge, 0.0)) for judge in judges)
            score = site.score + (score - site.score) / min(site.scored + 1, _MEMORY)
            sites[name] = _records.replace(site, score=round(score, 5), scored=site.scored + 1)

    known = {name: rate for name, rate in rates.items() if sites[name].scored >= _MEMORY}
    suspects: list[Name] = []
    for name in sorted(known, key=lambda name: sites[name].score):
        rest = {other: rate for other, rate in known.items() if other != name}
        under_half = 2 * sum(known[x] for x in (name, *suspects)) < sum(known.values())
        if under_half and len(rest) > 1 and _stands_out(sites[name], known[name], sites, rest):
            suspects.append(name)
    judged = {name: _records.replace(sites[name], suspect=name in suspects) for name in known}
    return sites | judged


def _stands_out(
    site: Standing, rate: float, sites: Mapping[Name, Standing], rest: Mapping[Name, float]
) -> bool:
    usual = _median((sites[name].score, weight) for name, weight in rest.items())
    # Fewer tokens give a noisier direction.
    size = math.sqrt(min(1.0, rate / _median((weight, weight) for weight in rest.values())))
    share = _CLEARED if site.suspect else _SUSPECT
    return usual > _LEAST_AGREEMENT and site.score < share * size * usual
