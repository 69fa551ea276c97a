"""How much a reader has yet to download, and whether it is gaining on the run."""

from collections.abc import Callable

from demo_optax.sites import _history
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._runtime import REMINDER, log
from demo_optax.sites._store import Store

# It gives up after this many spells in a row, each of this many rounds, in which it lost ground.
_LOSING_SPELLS, _ROUNDS_A_SPELL = 3, 2
# Each snapshot that it fails to load was collected under it.
_MOST_SNAPSHOTS = 4


def payload_bytes_between(earlier: Manifest, later: Manifest, size: int) -> int:
    """Format 1 keeps no sum, so its rounds are taken to be like the last."""
    if later.format > 1:
        return later.sent - earlier.sent
    return (later.round - earlier.round) * len(later.entries) * size


class Backlog:
    def __init__(self, store: Store, run: Run, payload_bytes: Callable[[int], int]) -> None:
        self.store, self.run, self.payload_bytes = store, run, payload_bytes
        self._began = self._looked = store.runtime.now()
        self._downloaded, self._snapshots, self._losses = store.downloaded, 0, 0
        self._first: tuple[float, Manifest] | None = None
        self._spell: tuple[int, int] | None = None

    def _measure(self, applied: int, snapshot: int) -> tuple[Manifest, int]:
        at, last = _history.after(self.store, self.run, applied), self._latest(applied)
        self._first = self._first or (self.store.runtime.now(), last)
        return last, snapshot + payload_bytes_between(at, last, self.payload_bytes(0))

    def _latest(self, known: int) -> Manifest:
        return _history.latest(self.store, self.run, known)

    def announce(self, number: int, snapshot: int) -> None:
        """Before it loads that snapshot, of that many bytes."""
        last, left = self._measure(number, snapshot)
        self._snapshots += 1
        if self._snapshots > _MOST_SNAPSHOTS and self.store.runtime.now() > self._began + REMINDER:
            raise self._too_slow(last, snapshot * self._snapshots)
        log.info(
            "Loading the weights after %d rounds, and %d rounds more: at most %.1f MB.",
            number,
            last.round + 1 - number,
            left / 1e6,
        )

    def note(self, applied: int, snapshot: int, must_gain: bool) -> None:
        """`snapshot` is the bytes that are left of one."""
        if self.store.runtime.now() < self._looked + REMINDER:
            return
        last, left = self._measure(applied, snapshot)
        self._looked = self.store.runtime.now()
        log.warning(
            "Catching up at %.3g Mbit/s, with %d rounds and %.1f MB to go.",
            self._rate(),
            last.round + 1 - applied,
            left / 1e6,
        )
        rounds, before = self._spell = self._spell or (last.round, left)
        if last.round >= rounds + _ROUNDS_A_SPELL:
            self._spell, self._losses = (last.round, left), (self._losses + 1) * (left >= before)
            if must_gain and self._losses >= _LOSING_SPELLS:
                raise self._too_slow(last, 0)

    def _rate(self) -> float:
        seconds = self.store.runtime.now() - self._began
        return 8e-6 * (self.store.downloaded - self._downloaded) / seconds

    def _too_slow(self, last: Manifest, snapshots: int) -> RuntimeError:
        began, first = self._first or (self._began, last)
        produced = snapshots + payload_bytes_between(first, last, self.payload_bytes(0))
        needed = 8e-6 * produced / (self.store.runtime.now() - began)
        return RuntimeError(
            f"This job cannot catch up with the run. It takes in {self._rate():.3g} Mbit/s, and "
            f"needs well over {needed:.3g} Mbit/s. Use a faster link or machine, or amend the run "
            "to a lower top_k."
        )
