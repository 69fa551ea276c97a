"""How much a reader has yet to download, and whether it is gaining on the run."""

from typing import NamedTuple

from demo_optax.sites.store import history
from demo_optax.sites.store.records import Manifest
from demo_optax.sites.store.runtime import REMINDER_SECONDS, log
from demo_optax.sites.store.store import Store

# It gives up after this many spells in a row, each of this many rounds, in which it lost ground.
_LOSING_SPELLS = 3
_ROUNDS_A_SPELL = 2
# Each snapshot that it fails to load was collected under it.
_MOST_SNAPSHOTS = 4


class _Measurement(NamedTuple):
    """When a reader looked, the run's latest round then, and the bytes that it lacked."""

    time: float
    latest: Manifest
    bytes_left: int


class CatchUpMeter:
    """Logs a long catch-up, and raises a `RuntimeError` if it cannot end."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._began = store.runtime.now()
        self._logged = self._began
        self._downloaded_before = store.downloaded
        self._snapshots = 0
        self._losing_spells = 0
        self._first: _Measurement | None = None
        self._spell_began: _Measurement | None = None

    def before_a_snapshot(self, rounds: int, size: int, wanted: int) -> None:
        """The snapshot holds that many rounds, in that many bytes, of the `wanted` rounds."""
        now = self._measure(rounds, size)
        self._snapshots += 1
        if self._snapshots > _MOST_SNAPSHOTS and now.time > self._began + REMINDER_SECONDS:
            raise self._too_slow(now, size * self._snapshots)
        first, last = (history.after(self._store, count) for count in (rounds, wanted))
        log.info(
            "Loading the weights of step %d%s: at most %.1f MB.",
            self._store.run.step_after(first),
            f", and the rounds up to step {self._store.run.step_after(last)}"
            if wanted > rounds
            else "",
            (size + last.sent - first.sent) / 1e6,
        )

    def before_a_download(self, applied: int, snapshot_bytes_left: int, must_gain: bool) -> None:
        """Does nothing unless a reminder is due."""
        if self._store.runtime.now() < self._logged + REMINDER_SECONDS:
            return
        now = self._measure(applied, snapshot_bytes_left)
        self._logged = now.time
        log.warning(
            "Catching up at %.3g Mbit/s, with %d rounds and %.1f MB to go.",
            self._megabits_a_second(),
            now.latest.rounds - applied,
            now.bytes_left / 1e6,
        )
        began = self._spell_began = self._spell_began or now
        if now.latest.round < began.latest.round + _ROUNDS_A_SPELL:
            return
        self._spell_began = now
        if now.bytes_left < began.bytes_left:
            self._losing_spells = 0
        else:
            self._losing_spells += 1
        if must_gain and self._losing_spells >= _LOSING_SPELLS:
            raise self._too_slow(now, 0)

    def _measure(self, applied: int, snapshot_bytes: int) -> _Measurement:
        reached = history.after(self._store, applied)
        latest = history.latest_since(self._store, applied)
        left = snapshot_bytes + latest.sent - reached.sent
        now = _Measurement(self._store.runtime.now(), latest, left)
        self._first = self._first or now
        return now

    def _megabits_a_second(self) -> float:
        seconds = self._store.runtime.now() - self._began
        return 8e-6 * (self._store.downloaded - self._downloaded_before) / seconds

    def _too_slow(self, now: _Measurement, snapshot_bytes: int) -> RuntimeError:
        first = self._first or now
        produced = snapshot_bytes + now.latest.sent - first.latest.sent
        needed = 8e-6 * produced / max(now.time - first.time, 1e-3)
        return RuntimeError(
            f"This job cannot catch up with the run. It takes in {self._megabits_a_second():.3g} "
            f"Mbit/s, and needs well over {needed:.3g} Mbit/s. Use a faster link or machine, or "
            "amend the run to a lower top_k."
        )
