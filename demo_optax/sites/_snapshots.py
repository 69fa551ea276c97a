"""Snapshots of all that is shared, in pieces, and collecting what they make unnecessary.

Snapshot k holds what is shared once the rounds before k are applied. Snapshot 0 is in the run's
own record, so that a site which was paused can never write another start.
"""

import random
import tempfile
from pathlib import Path

from demo_optax.sites import _format, _ledger
from demo_optax.sites._format import Digest, Run, Snapshot
from demo_optax.sites._store import Store

# Small enough for obstore's timeout of 30 s on a link of 2 Mbit/s.
PIECE_BYTES = 2**22


def pieces(leaf: memoryview) -> list[memoryview]:
    return [leaf[i : i + PIECE_BYTES] for i in range(0, len(leaf), PIECE_BYTES)]


class Spool:
    """A snapshot on this machine's disk, so that training can go on while it is uploaded."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="demo_optax-")
        self.snapshot = Snapshot([])

    def add(self, leaf: memoryview) -> None:
        self.snapshot.leaves.append([])
        for piece in pieces(leaf):
            self.snapshot.leaves[-1].append(_format.digest(piece))
            Path(self._folder.name, self.snapshot.leaves[-1][-1]).write_bytes(piece)

    def upload(self, store: Store, number: int) -> None:
        with self._folder as folder:
            paths = list(Path(folder).iterdir())
            # Sites that start together from the same weights then share the work.
            for path in random.SystemRandom().sample(paths, len(paths)):
                if number or not store.has(f"w/0/{path.name}"):
                    store.put(f"w/{number}/{path.name}", path.read_bytes())


def read_run(store: Store) -> Run | None:
    data = store.get("run.json", _format.LONGEST_RECORD)
    return None if data is None else _format.read(Run, data, "run.json")


def found_run(store: Store, spool: Spool, run: Run) -> Run:
    """Starts the run, unless another site is first. Returns whichever run it is."""
    spool.upload(store, 0)
    data = store.create("run.json", _format.write(run), _format.LONGEST_RECORD)
    winner = _format.read(Run, data, "run.json")
    ours, kept = ({piece for leaf in r.start.leaves for piece in leaf} for r in (run, winner))
    for piece in ours - kept:
        store.delete(f"w/0/{piece}")
    return winner


def numbers(store: Store) -> list[int]:
    """The snapshots, oldest first. The start may have been collected."""
    return sorted({0, *filter(None, map(_format.number_in_key, store.sizes("s")))})


def publish(store: Store, spool: Spool, number: int) -> None:
    """Stores a snapshot. The one before it stays, with its payloads, for sites that are loading."""
    spool.upload(store, number)
    store.put(f"s/{number}", _format.write(spool.snapshot), "create")
    oldest = numbers(store)[-2:][0]
    # Manifests stay: without them, a site that was paused would seal old rounds again.
    for folder in ("s", "w", "p"):
        for path in store.sizes(folder):
            age = _format.number_in_key(path.partition("/")[0])
            if age is not None and age < oldest:
                store.delete(f"{folder}/{path}")


def read_index(store: Store, run: Run, number: int) -> Snapshot:
    if not number:
        return run.start
    data = store.get(f"s/{number}", _format.LONGEST_RECORD)
    try:
        return _format.read(Snapshot, data or b"", f"s/{number}")
    except ValueError:
        raise _ledger.Gone(f"'s/{number}' is missing or damaged") from None


def read_piece(store: Store, number: int, sha256: Digest, own: memoryview) -> bytes | None:
    """A piece of a snapshot, or None if it is the site's `own`."""
    if _format.digest(own) == sha256:
        return None
    return _ledger.fetch(store, f"w/{number}/{sha256}", sha256, len(own))
