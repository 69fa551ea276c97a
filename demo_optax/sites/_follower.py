"""Following a run from its store. It only reads, and knows nothing of JAX."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from demo_optax.sites import _blobs, _format, _history, _snapshots
from demo_optax.sites._backlog import Backlog
from demo_optax.sites._blobs import Gone, Progress
from demo_optax.sites._format import Digest, Header
from demo_optax.sites._payloads import Downloads, Sealed
from demo_optax.sites._proposal import Terms
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._store import Store

T = TypeVar("T")

# Mixed hardware rounds differently, so the shared weights agree only this far.
_TOLERANCE = 1e-4
_PIECES_AT_ONCE = 8
# Older milestones have lost the payloads after them.
_SNAPSHOTS_WORTH_TRYING = 4


class Lead(Protocol):
    """Calls a function in the site's first process, and gives all of them the result."""

    def __call__(self, fn: Callable[[], T]) -> T: ...


class Reader(Protocol):
    """A copy of what is shared, after `applied` rounds."""

    applied: int

    def check(self) -> tuple[float, ...]: ...
    def land(self, sealed: Sealed) -> None: ...
    def shared_leaves(self) -> Iterator[memoryview]: ...
    def load(self, mend: Callable[[int, memoryview], bool]) -> None:
        """`mend` gets each leaf's position and bytes, and says whether it has changed those."""


def checks_of(sealed: Sealed) -> list[tuple[float, ...]]:
    """Of the weights that a round lands on. A late payload was made on older ones."""
    pairs = zip(sealed.manifest.entries, sealed.payloads, strict=True)
    return [Header.read(x).check for entry, x in pairs if entry.share and not entry.age]


def agreeing(own: tuple[float, ...], checks: list[tuple[float, ...]]) -> int:
    return sum(math.dist(own, check) <= _TOLERANCE * check[0] for check in checks)


class Follower:
    """Brings a copy of what is shared to a round, by snapshots and manifests alone.

    Only a job's first process has a `store`.

    Attributes:
        loading: Whether the reader is half way through a snapshot.
        replaced: Whether the last snapshot differed from what the reader held.
        pin: Told the round from which the reader needs the store, or None once it has caught up.
    """

    def __init__(self, store: Store, run: Run, terms: Terms, lead: Lead) -> None:
        self.store, self.run, self.terms, self.lead = store, run, terms, lead
        self.downloads = Downloads(store, run, terms.payload_bytes)
        self.loading = self.replaced = False
        self.pin: Callable[[int | None], None] = lambda number: None

    def latest(self, known: int) -> Manifest:
        return self.lead(lambda: _history.latest(self.store, self.run, known))

    def after(self, rounds: int) -> Manifest:
        return self.lead(lambda: _history.after(self.store, self.run, rounds))

    def landed_by(self, latest: Manifest) -> int:
        """The rounds that have landed when the one after that manifest begins."""
        return (
            latest.round + 1 if latest.last else max(0, latest.round + 1 - self.terms.timing.delay)
        )

    def land(self, reader: Reader, sealed: Sealed) -> None:
        manifest = sealed.manifest
        if manifest.rewind is None:
            reader.land(sealed)
        else:
            self._load(reader, _snapshots.MILESTONES, manifest.rewind, lambda left: None)
        reader.applied = manifest.round + 1

    def reach(
        self,
        reader: Reader,
        target: Callable[[], int],
        reload: bool,
        land: Callable[[Sealed], None],
        chases: bool = True,
    ) -> bool:
        """Gives `land` rounds until `target()` have landed. Returns whether it skipped some.

        Unless it `chases` the run, it asks for a new target only when it needs a new snapshot.
        """
        backlog: Any = self.store and Backlog(self.store, self.run, self.terms.payload_bytes)
        tried: set[int] = set()
        problems: list[str] = []
        start, skipped = reader.applied, False

        def note(applied: int, left: int = 0) -> None:
            self.pin(applied)
            backlog.note(applied, left, must_gain=chases)

        def fetch(number: int) -> Sealed:
            note(number)
            return self.downloads.sealed(_history.after(self.store, self.run, number + 1))

        while True:
            wanted = target()
            try:
                if reload:
                    shelves = self.lead(lambda: _snapshots.shelves(self.store, self.run))
                    usable = [k for k in shelves if k <= wanted][-_SNAPSHOTS_WORTH_TRYING:]
                    if not (usable := [k for k in usable if k not in tried]):
                        if target() > wanted:
                            continue
                        raise ValueError(
                            f"The store cannot be replayed to round {wanted}: {problems[0]}. Put "
                            "that object back, or join again once a site has written a snapshot."
                        )
                    tried.add(number := usable[-1])
                    self.lead(lambda: backlog.announce(number, self.terms.shared_bytes))  # noqa: B023
                    self._load(reader, shelves[number], number, functools.partial(note, number))
                    reader.applied, reload, skipped = number, False, skipped or number > start
                elif reader.applied >= wanted:
                    break
                while reader.applied < wanted:
                    land(self.lead(functools.partial(fetch, reader.applied)))
                if not chases:
                    break
            except Gone as problem:
                reload = True
                problems.append(str(problem))
        self.pin(None)
        return skipped

    def _load(self, reader: Reader, shelf: str, number: int, note: Callable[[int], None]) -> None:
        index = self.lead(lambda: _snapshots.read_index(self.store, self.run, shelf, number))
        left, what = self.terms.shared_bytes, f"Downloading the weights after {number} rounds"
        progress: Any = self.store and Progress(self.store, what, left)

        def read(wanted: tuple[memoryview, Digest]) -> bytes | None:
            """None if the reader already has it."""
            own, sha256 = wanted
            if _format.digest(own) == sha256:
                return None
            key = f"{shelf}w/{number}/{sha256}"
            return _blobs.read(self.store, key, sha256, len(own), progress)

        def read_all(batch: list[tuple[memoryview, Digest]]) -> list[bytes | None]:
            note(left)
            return self.store.runtime.each(read, batch)

        def mend(position: int, leaf: memoryview) -> bool:
            nonlocal left
            pieces, changed = _snapshots.pieces(leaf), False
            if position >= len(index.leaves) or len(index.leaves[position]) != len(pieces):
                raise Gone(f"'{shelf}s/{number}' is not of this model")
            pairs = zip(pieces, index.leaves[position], strict=True)
            while batch := list(itertools.islice(pairs, _PIECES_AT_ONCE)):
                found = self.lead(functools.partial(read_all, batch))
                for (piece, _), data in zip(batch, found, strict=True):
                    left -= len(piece)
                    if data is not None:
                        piece[:] = data
                        changed = self.replaced = True
            return changed

        self.loading, self.replaced = True, False
        reader.load(mend)
        self.loading = False
