"""How long a step takes on a link. It is an estimate, fitted to the slow-link benchmarks."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from demo_optax._base import _checks
from demo_optax.analysis.plan._collectives import Found
from demo_optax.analysis.report import table

# TCP's headers and acknowledgements.
_OVERHEAD = 1.07
_ROUND_TRIPS_OF_SITES = 10


@dataclasses.dataclass(frozen=True)
class Link:
    bandwidth: float
    round_trip: float
    step_time: float

    def __post_init__(self) -> None:
        _checks.number("bandwidth", self.bandwidth, 0, ends="()")
        _checks.number("round_trip", self.round_trip, 0)
        _checks.number("step_time", self.step_time, 0, ends="()")

    @property
    def agreeing(self) -> float:
        """What a round of sites takes with no payload."""
        return _ROUND_TRIPS_OF_SITES * self.round_trip

    def transfer(self, size: float) -> float:
        return 8 * _OVERHEAD * size / self.bandwidth

    def on_mesh(self, found: Sequence[Found], hidden: bool = False) -> float:
        """Collectives on a ring, with a round trip for each hop."""
        waiting = 0.0
        for c, period in found:
            hops = (c.devices - 1) * (2 if c.kind == "all-reduce" else 1)
            # Over gloo, an all-to-all took as long as if its two directions took turns.
            size = c.received * (2 if c.kind == "all-to-all" else 1)
            waiting += (hops * self.round_trip + self.transfer(size)) * c.times / period
        return self._step(waiting, hidden)

    def on_sites(self, payload: float, sites: int, every: int, hidden: bool) -> float:
        """A site uploads its payload, and then downloads each other one's."""
        return self._step((self.agreeing + self.transfer(sites * payload)) / every, hidden)

    def _step(self, waiting: float, hidden: bool) -> float:
        return max(self.step_time, waiting) if hidden else self.step_time + waiting


class Times(NamedTuple):
    upload: float
    download: float
    on_mesh: float
    on_sites: float | None


@dataclasses.dataclass(frozen=True)
class Advice:
    methods: dict[str, Times]
    every: int
    top_k: int

    def __repr__(self) -> str:
        def seconds(time: float | None) -> str:
            return "" if time is None else f"{time:,.3f}"

        rows = [
            (name, round(up), round(down), seconds(on_mesh), seconds(on_sites))
            for name, (up, down, on_mesh, on_sites) in self.methods.items()
        ]
        return (
            table(("estimate for a step", "upload", "download", "s, mesh", "s, sites"), rows)
            + f"\nOn sites, local_demo(every={self.every}, top_k={self.top_k}, delay=1) keeps "
            "this link hidden."
        )
