"""Snapshots of all that is shared, in pieces. A milestone is one that a run can go back to.

The index of the first snapshot is in the run's own record, so that a site which was paused can
never write another start.
"""

import itertools
import tempfile
import threading

from demo_optax.sites.store import blobs, keys, retention
from demo_optax.sites.store.blobs import TransferLog
from demo_optax.sites.store.errors import BadObject
from demo_optax.sites.store.keys import Digest, SnapshotId
from demo_optax.sites.store.records import SnapshotIndex
from demo_optax.sites.store.store import Store

PIECE_BYTES = 2**22


def pieces(leaf: memoryview) -> list[memoryview]:
    return [leaf[i : i + PIECE_BYTES] for i in range(0, len(leaf), PIECE_BYTES)]


def bytes_in_use(piece: memoryview) -> int:
    """How many of every four bytes must be stored. A bfloat16 weight in float32 has two zeros."""
    data = bytes(piece)
    if len(data) % 4:
        return 4
    unused = itertools.takewhile(lambda i: data[i::4].count(0) == len(data) // 4, range(3))
    return 4 - len(list(unused))


def narrowed(piece: memoryview, kept: int) -> bytes:
    """The piece with only the last `kept` of every four bytes."""
    data = bytes(piece)
    return data if kept == 4 else b"".join(data[i::4] for i in range(4 - kept, 4))


def widened(data: bytes, kept: int) -> bytes:
    """Undoes `narrowed`."""
    if kept == 4:
        return data
    count = len(data) // kept
    piece = bytearray(4 * count)
    for i in range(kept):
        piece[4 - kept + i :: 4] = data[i * count : (i + 1) * count]
    return bytes(piece)


def is_stored_as(piece: memoryview, kept: int, sha256: Digest) -> bool:
    """Whether this is the piece that was stored with that digest."""
    if kept == 4:
        return keys.digest(piece) == sha256
    return bytes_in_use(piece) <= kept and keys.digest(narrowed(piece, kept)) == sha256


def permanent(rounds: int) -> SnapshotId:
    """Where a snapshot lies that is never collected."""
    return SnapshotId(rounds, is_permanent=True)


def _start(store: Store) -> SnapshotId:
    """If the run does not keep it, it may have been collected."""
    return SnapshotId(0, is_permanent=store.run.keeps_its_start)


def _permanent_rounds(store: Store) -> list[int]:
    """The rounds of each complete one, oldest first."""
    found = set(store.numbers_in(f"{keys.MILESTONES}/{keys.SNAPSHOTS}"))
    if _start(store).is_permanent:
        found.add(0)
    return sorted(found)


def has_permanent(store: Store, rounds: int) -> bool:
    if rounds == 0:
        return _start(store).is_permanent
    return store.has(permanent(rounds).index_key)


def available(store: Store) -> list[SnapshotId]:
    """All that are complete, oldest first."""
    found = {0: _start(store)}
    for rounds in store.numbers_in(keys.SNAPSHOTS):
        found.setdefault(rounds, SnapshotId(rounds, is_permanent=False))
    for rounds in _permanent_rounds(store):
        found[rounds] = permanent(rounds)
    return sorted(found.values())


def milestones(store: Store) -> list[int]:
    """The rounds of those that are not about to be collected, oldest first."""
    if store.run.incomplete:
        return []
    found = available(store)
    kept = retention.thinned([id.rounds for id in found])
    return [id.rounds for id in found if id.is_permanent or (id.rounds and id.rounds in kept)]


def find(store: Store, rounds: int) -> SnapshotId | None:
    """The complete snapshot after that many rounds, of either kind."""
    if has_permanent(store, rounds):
        return permanent(rounds)
    id = SnapshotId(rounds, is_permanent=False)
    return id if rounds and store.has(id.index_key) else None


def require(store: Store, rounds: int) -> SnapshotId:
    """`find`, for one that must be there."""
    id = find(store, rounds)
    if id is None:
        other = SnapshotId(rounds, is_permanent=False).index_key
        raise BadObject(permanent(rounds).index_key, f"is missing, and so is {other!r}")
    return id


def read_index(store: Store, id: SnapshotId) -> SnapshotIndex:
    """Raises `BadObject` unless it is there, and is that snapshot's."""
    if id.rounds == 0:
        return store.run.start
    index = store.read(SnapshotIndex, id.index_key)
    if index is None:
        raise BadObject(id.index_key, "is missing")
    if index.rounds not in (None, id.rounds):
        raise BadObject(id.index_key, f"is that of the snapshot after {index.rounds} rounds")
    return index


def check(store: Store, id: SnapshotId) -> None:
    """Reads all of a snapshot, and raises `BadObject` for any piece that is not sound."""
    digests = sorted(set(itertools.chain(*read_index(store, id).leaves)))
    transfer = TransferLog(store, "Checking the milestone", store.run.shared_bytes)

    def check_piece(sha256: Digest) -> None:
        blobs.check(store, id.piece_key(sha256), sha256, PIECE_BYTES, transfer)

    store.runtime.each(check_piece, digests)


class SnapshotFile:
    """A snapshot that waits for its upload, in a file with no name, which not even a kill leaves.

    Attributes:
        leaves: For each array so far, the digests of its pieces.
        failure: Why it is incomplete, if it is.
    """

    def __init__(self) -> None:
        self.leaves: list[list[Digest]] = []
        self.failure: str | None = None
        # The offset and the size of each distinct piece.
        self._spans: dict[Digest, tuple[int, int]] = {}
        self._lock = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(prefix="demo_optax-")  # noqa: SIM115
        except OSError as error:
            self.failure = str(error)

    @property
    def digests(self) -> list[Digest]:
        return list(self._spans)

    @property
    def size(self) -> int:
        return sum(size for _, size in self._spans.values())

    def add(self, leaf: memoryview) -> None:
        if self.failure:
            return
        try:
            self.leaves.append([self._add_piece(piece) for piece in pieces(leaf)])
        except OSError as error:
            self.failure = str(error)
            self._file.raw.close()

    def _add_piece(self, piece: memoryview) -> Digest:
        sha256 = keys.digest(piece)
        if sha256 not in self._spans:
            self._spans[sha256] = (self._file.tell(), len(piece))
            self._file.write(piece)
            self._file.flush()
        return sha256

    def read(self, sha256: Digest) -> bytes:
        start, size = self._spans[sha256]
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)

    def close(self) -> None:
        self._file.close()
