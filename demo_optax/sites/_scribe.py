"""Writing snapshots and milestones behind the training, and collecting what they replace."""

import math
import random
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future

from demo_optax.sites import _format, _presence, _records, _rules, _snapshots
from demo_optax.sites._blobs import Progress
from demo_optax.sites._format import Digest
from demo_optax.sites._records import Manifest, Run, Snapshot
from demo_optax.sites._runtime import log
from demo_optax.sites._snapshots import MILESTONES
from demo_optax.sites._store import Store

# Milestones that a site holds on its disk in case their scribes fail.
_MOST_SPARES = 2
_FIRST_LOOK, _LONGEST_LOOK = 0.1, 600.0


class Spool:
    """A snapshot in a file with no name, so that not even a kill leaves it behind.

    Attributes:
        failure: Why it is incomplete, if it is.
    """

    def __init__(self) -> None:
        self.snapshot, self.failure = Snapshot([]), ""
        self.places: dict[Digest, tuple[int, int]] = {}
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(prefix="demo_optax-")  # noqa: SIM115
        except OSError as error:
            self.failure = str(error)

    def add(self, leaf: memoryview) -> None:
        self.snapshot.leaves.append([])
        try:
            for piece in [] if self.failure else _snapshots.pieces(leaf):
                self.snapshot.leaves[-1].append(sha256 := _format.digest(piece))
                if sha256 not in self.places:
                    self.places[sha256] = self._file.tell(), len(piece)
                    self._file.write(piece)
                    self._file.flush()
        except OSError as error:
            self.failure = str(error)
            self._file.raw.close()

    def read(self, sha256: Digest) -> bytes:
        start, size = self.places[sha256]
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def close(self) -> None:
        self._file.close()


def is_milestone(run: Run, manifest: Manifest) -> bool:
    return manifest.last or _rules.is_milestone(run, manifest.round + 1)


class Scribe:
    """`make_way` returns once the site's payload is uploaded."""

    def __init__(
        self, store: Store, run: Run, name: str, grace: float, make_way: Callable[[], None]
    ) -> None:
        self.store, self.run, self.name, self.grace = store, run, name, grace
        self.make_way = make_way
        self._tasks: list[Future[None]] = []
        self._ending: list[Future[None]] = []

    def _is_named(self, manifest: Manifest) -> bool:
        return (manifest.scribe or manifest.sealer) == self.name

    def wants(self, manifest: Manifest) -> bool:
        """Whether to spool what is shared after that round."""
        self._tasks = [task for task in self._tasks if not task.done()]
        if not is_milestone(self.run, manifest):
            return self._is_named(manifest) and not self._tasks
        has_room = self._is_named(manifest) or len(self._tasks) < _MOST_SPARES
        return has_room and not _snapshots.has_milestone(self.store, manifest.round + 1)

    def publish(self, spool: Spool, manifest: Manifest) -> None:
        if spool.failure:
            log.warning(
                "The snapshot after round %d is skipped: %s. Free the temporary folder, or set "
                "TMPDIR to one that has room for the weights and the outer state.",
                manifest.round,
                spool.failure,
            )
            return
        self._tasks.append(self.store.runtime.background(self._publish, spool, manifest))
        if manifest.last and self._is_named(manifest):
            self._ending = self._tasks[-1:]

    def finish(self, seconds: float, in_full: bool) -> None:
        """`in_full` waits for the run's last milestone however long it takes."""
        self.store.runtime.finish(self._ending if in_full else [], math.inf)
        self.store.runtime.finish(self._tasks, seconds)

    def _publish(self, spool: Spool, manifest: Manifest) -> None:
        number, store = manifest.round + 1, self.store
        shelf = MILESTONES if is_milestone(self.run, manifest) else ""
        size = sum(size for _, size in spool.places.values())
        progress = Progress(store, f"Uploading the snapshot after round {manifest.round}", size)

        def write(sha256: Digest) -> None:
            self.make_way()
            key = f"{shelf}w/{number}/{sha256}"
            if self._is_named(manifest) or not store.has(key):
                _snapshots.write_piece(store, self.run, key, spool.read(sha256), progress)

        try:
            if not self._is_named(manifest) and self._another_writes(number):
                return
            # In their own orders, sites that stand in for a scribe share the work.
            order = random.Random(self.name).sample(list(spool.places), len(spool.places))
            store.runtime.each(write, order, at_once=2)
        finally:
            spool.close()
        store.put(f"{shelf}s/{number}", _records.write(spool.snapshot), "create")
        collect(store, self.run)

    def _another_writes(self, number: int) -> bool:
        """Watches a milestone until it is whole, or has not grown for two graces."""
        runtime, pause, pieces = self.store.runtime, _FIRST_LOOK, 0
        grew = runtime.now()
        while runtime.now() < grew + 2 * self.grace:
            runtime.sleep(pause)
            if _snapshots.has_milestone(self.store, number):
                return True
            if (found := len(self.store.listing(f"{MILESTONES}w/{number}"))) > pieces:
                pieces, grew = found, runtime.now()
            pause = min(2 * pause, _LONGEST_LOOK)
        return False


def _pins(store: Store, below: int) -> list[int]:
    def pin_of(sender: _format.Sender) -> int:
        pin = _presence.read(store, sender).pin
        live = pin is not None and pin < below and _presence.is_alive(store, sender)
        return pin if live and pin is not None else below

    return store.runtime.each(pin_of, list(_presence.newest(store).values()))


def collect(store: Store, run: Run) -> None:
    """Keeps the last two snapshots, what newcomers have pinned, and what rebuilds a milestone.

    Manifests stay: without them, a site that was paused would seal old rounds again.
    """
    numbers = list(shelves := _snapshots.shelves(store, run))
    oldest, margin = numbers[-2:][0], _format.OLDEST if run.format > 1 else 0
    oldest = min([oldest, *_pins(store, oldest)]) if run.format > 1 else oldest
    spans = [(oldest, math.inf)]
    for step in range(0, oldest * run.every + 1, run.keep_every or 2**63):
        if shelves.get(missing := -(-step // run.every)) is None:
            spans.append((max(k for k in numbers if k <= missing), missing))

    def sweep(folder: str, margin: int) -> None:
        def is_unused(path: str) -> bool:
            number = _format.number_in_key(path.partition("/")[0])
            return number is not None and not any(a - margin <= number < b for a, b in spans)

        _snapshots.delete_where(store, folder, is_unused)

    for folder in ("s", "w", "p", "d"):
        sweep(folder, margin if folder in "pd" else 0)
