"""Knowing where a site is in its round, without waiting for the device in every step."""

import collections
import math
import statistics
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp

from demo_optax._base import _host
from demo_optax.sites._tx import SiteState

_TIMED_STEPS = 32


class Place(NamedTuple):
    run: int
    round: int
    steps: int


@jax.jit
def _gathered(*counts: jax.Array) -> jax.Array:
    """A copy, since the next step may donate the state."""
    return jnp.stack(counts)


class Counter:
    """It reads the state's counts only if something could be due, or if that costs no wait.

    Attributes:
        read: Where the site was at the last reading.
    """

    def __init__(self) -> None:
        self.read: Place | None = None
        self._latest: jax.Array | None = None
        self._time, self._paces = 0.0, collections.deque[float](maxlen=_TIMED_STEPS)
        # The calls since that reading, and the most steps that a call has brought.
        self._calls = self._stride = 0
        # Whether the trainer has asked for the step since the last call, and before that one.
        self._asked = self._asked_before = False

    @property
    def pace(self) -> float:
        """The usual seconds a step. The first steps compile, so it takes a few to know."""
        return statistics.median(self._paces) if len(self._paces) > 4 else 0.0

    def latest(self) -> Place | None:
        """Where the site was in the last call. It waits for the device."""
        self._asked = True
        return self.read if self._latest is None else Place(*_host.fetch(self._latest).tolist())

    def look(self, state: SiteState, due: int) -> Place | None:
        """Where the site is now, or None if it must be short of the `due` steps."""
        counts, self._calls = (state.run, state.round, state.steps), self._calls + 1
        # A trainer that asks in every step is about to wait anyway.
        habit = self._asked and self._asked_before
        self._asked_before, self._asked = self._asked, False
        before = self.read
        if before is None or habit or self._may_end(before, due) or _are_ready(counts):
            place = Place(*(int(_host.fetch(x)) for x in counts))
            if before is not None and place[:2] == before[:2] and place.steps > before.steps:
                self._measure(place.steps - before.steps)
            return place
        # On one device, so that the other processes need not take part.
        with jax.set_mesh(None):
            self._latest = _gathered(*(jnp.asarray(x).addressable_data(0) for x in counts))
        return None

    def start_from(self, place: Place) -> None:
        """The clock of the next step starts now."""
        self.read, self._latest, self._calls, self._time = place, None, 0, time.monotonic()

    def _may_end(self, before: Place, due: int) -> bool:
        return not self._stride or before.steps + self._calls * self._stride >= due

    def _measure(self, steps: int) -> None:
        self._stride = max(self._stride, math.ceil(steps / self._calls))
        pace = (time.monotonic() - self._time) / steps
        self._paces.extend([pace] * min(steps, self._calls))


def _are_ready(counts: tuple[jax.Array, ...]) -> bool:
    """A restored state is. Several processes could get different answers, so they do not ask."""
    if jax.process_count() > 1:
        return False
    return all(not hasattr(x, "is_ready") or x.is_ready() for x in counts)
