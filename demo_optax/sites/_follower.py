"""Following a run from its store. It only reads, and knows nothing of JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from demo_optax.sites import _ledger, _snapshots
from demo_optax.sites._format import Run
from demo_optax.sites._ledger import Gone, Sealed
from demo_optax.sites._store import Store

T = TypeVar("T")


class Lead(Protocol):
    """Calls a function in the site's first process, and gives all of them the result."""

    def __call__(self, fn: Callable[[], T]) -> T: ...


class Reader(Protocol):
    """A copy of what is shared, after `applied` rounds."""

    applied: int

    def land(self, payloads: list[bytes], weights: list[int]) -> None: ...
    def shared_leaves(self) -> Iterator[memoryview]: ...
    def load(self, mend: Callable[[int, memoryview], bool]) -> None:
        """`mend` gets each leaf's position and bytes, and says whether it has changed those."""


class Follower:
    """Brings a copy of what is shared to a round, by snapshots and manifests alone."""

    def __init__(self, store: Store, run: Run, payload_bytes: int, lead: Lead) -> None:
        self.store, self.run, self.payload_bytes, self.lead = store, run, payload_bytes, lead

    def sealed(self, known: int) -> int:
        def count() -> int:
            self.store.wait_until_there()
            return _ledger.count_sealed(self.store, known)

        return self.lead(count)

    def reach(
        self,
        reader: Reader,
        target: Callable[[], int],
        reload: bool,
        witness: Callable[[Sealed], object] = lambda sealed: None,
    ) -> bool:
        """Lands rounds until `target()` have. Returns whether a snapshot skipped some.

        `witness` sees each round that lands, before it is counted as applied.
        """
        tried: set[int] = set()
        problems: list[str] = []
        start, skipped = reader.applied, False
        while True:
            wanted = target()
            try:
                if reload:
                    kept = self.lead(lambda: _snapshots.numbers(self.store))
                    if not (usable := [k for k in kept if k <= wanted and k not in tried]):
                        if target() > wanted:
                            continue
                        raise ValueError(
                            f"The store cannot be replayed to round {wanted}: {problems[0]}. Put "
                            "that object back, or join again once a site has written a snapshot."
                        )
                    tried.add(usable[-1])
                    self._load(reader, usable[-1])
                    reload, skipped = False, skipped or reader.applied > start
                elif reader.applied >= wanted:
                    return skipped
                while (number := reader.applied) < wanted:
                    read = functools.partial(_ledger.replay, self.store, number, self.payload_bytes)
                    land(reader, self.lead(read), witness)
            except Gone as problem:
                reload = True
                problems.append(str(problem))

    def _load(self, reader: Reader, number: int) -> None:
        index = self.lead(lambda: _snapshots.read_index(self.store, self.run, number))

        def mend(position: int, leaf: memoryview) -> bool:
            pieces, changed = _snapshots.pieces(leaf), False
            if position >= len(index.leaves) or len(index.leaves[position]) != len(pieces):
                raise Gone(f"'s/{number}' is not of this model")
            for piece, sha256 in zip(pieces, index.leaves[position], strict=True):
                read = functools.partial(_snapshots.read_piece, self.store, number, sha256, piece)
                if (data := self.lead(read)) is not None:
                    piece[:], changed = data, True
            return changed

        reader.load(mend)
        reader.applied = number


def land(reader: Reader, sealed: Sealed, witness: Callable[[Sealed], object]) -> None:
    reader.land(sealed.payloads, [entry.steps for entry in sealed.manifest.entries])
    witness(sealed)
    reader.applied += 1
