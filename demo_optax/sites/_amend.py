"""Amending a run from outside."""

import math
import numbers
from collections.abc import Iterable, Mapping

from demo_optax._base import _checks
from demo_optax.sites import _amendments, _format, _history, _records
from demo_optax.sites._format import Name
from demo_optax.sites._objects import Location
from demo_optax.sites._records import Amendment, Line
from demo_optax.sites._runtime import Runtime
from demo_optax.sites._store import Store

MOST_STEPS, MOST_POINTS = 10**7, 256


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
            schedule. It stays level after the last. A round's steps all take its value at
            their middle.
        steps: The run's new length.
        top_k: The new `top_k` of `local_demo`. Sites compile their exchange again.
        quorum: The fewest sites in a round, in place of each site's own `quorum`.
        exclude: Sites whose payloads are to have no weight.
        include: Excluded sites that are to count again.
        rewind: The step of a milestone. The weights go back to it, and all sites drop their
            progress and their optimizer's state. The step, the schedule and the data go on.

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
    return _amendments.post(objects, run, _records.replace(new, rewind=milestone))
