"""Starting a run in an empty store, with its first weights and its founder's files."""

import contextlib
import itertools
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from demo_optax.sites.store import blobs, collection, history, keys, records, snapshots
from demo_optax.sites.store.blobs import TransferLog
from demo_optax.sites.store.errors import BadObject
from demo_optax.sites.store.keys import Digest
from demo_optax.sites.store.records import File, Run, SnapshotIndex
from demo_optax.sites.store.store import Store

_START = snapshots.permanent(0)
# Sites write these before a founding. A payload that an earlier run's site has left is ignored.
_ALLOWED_BEFORE_A_RUN = tuple(
    f"{folder}/"
    for folder in (
        keys.HEARTBEATS,
        keys.CLAIMS,
        keys.INTENTS,
        keys.EVALUATIONS,
        keys.FILES,
        keys.PAYLOADS,
        keys.PAYLOAD_PARTS,
        _START.pieces_folder,
    )
)
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")


def open_run_or_check_room(store: Store) -> Run | None:
    """The store's run. If it has none, it must hold nothing where a run keeps its objects."""
    run = history.open_run(store)
    if run is not None:
        return run
    listings = store.runtime.each(store.listing, list(keys.PATTERNS))
    in_the_way = sorted(filter(_is_in_the_way, itertools.chain(*listings)))
    if not in_the_way:
        return None
    # Another site may have founded a run since the first look.
    run = history.open_run(store)
    if run is not None:
        return run
    if all(map(keys.is_ours, in_the_way)) and store.listing(keys.HEARTBEATS):
        raise BadObject(keys.RUN, f"is missing, though {in_the_way[0]!r} belongs to a run")
    raise ValueError(
        f"store {store.label} holds {in_the_way[0]!r}, where a run keeps its own objects. Give an "
        "empty folder or prefix."
    )


def _is_in_the_way(key: str) -> bool:
    if key.endswith(_LEFT_BY_FILE_MANAGERS):
        return False
    return not (keys.is_ours(key) and key.startswith(_ALLOWED_BEFORE_A_RUN))


class FirstLeaf(NamedTuple):
    """How an array of the first snapshot is stored."""

    digests: list[Digest]
    kept_bytes: int


def write_first_leaf(store: Store, leaf: memoryview, transfer: TransferLog) -> FirstLeaf:
    """Uploads one array of the first snapshot. Sites with the same weights share the work."""
    pieces = snapshots.pieces(leaf)
    kept = max(map(snapshots.bytes_in_use, pieces), default=4)
    digests = [keys.digest(snapshots.narrowed(piece, kept)) for piece in pieces]
    distinct = dict(zip(digests, pieces, strict=True))

    def write(sha256: Digest) -> None:
        key = _START.piece_key(sha256)
        if not store.has(key):
            blobs.write(store, key, snapshots.narrowed(distinct[sha256], kept), transfer)

    store.runtime.each(write, list(distinct), at_once=4)
    return FirstLeaf(digests, kept)


def file_records(files: Mapping[str, bytes]) -> dict[str, File]:
    return {name: File(keys.digest(data), len(data)) for name, data in files.items()}


def write_files(store: Store, files: Mapping[str, bytes]) -> None:
    transfer = TransferLog(store, "Uploading the files", sum(map(len, files.values())))
    for data in files.values():
        blobs.write(store, keys.file(keys.digest(data)), data, transfer)


def read_files(store: Store) -> dict[str, bytes]:
    """The founder's files, by their names."""
    files = store.run.files
    transfer = TransferLog(store, "Downloading the files", sum(x.size for x in files.values()))

    def read(file: File) -> bytes:
        return blobs.read(store, keys.file(file.sha256), file.sha256, file.size, transfer)

    return dict(zip(files, store.runtime.each(read, list(files.values())), strict=True))


def found(store: Store, draft: Run, first_weights: list[FirstLeaf]) -> Run:
    """Starts the run, unless another site is first. Returns whichever run it is.

    The first weights and the files must have been uploaded.
    """
    id = 1 + secrets.randbelow(2**31 - 1)
    digests = [leaf.digests for leaf in first_weights]
    start = SnapshotIndex(digests, kept_bytes=[leaf.kept_bytes for leaf in first_weights])
    ours = records.replace(draft, id=id, start=start)
    store.create(keys.RUN, records.encode_checked(ours, keys.RUN))
    winner = history.require_run(store)
    unused = set(itertools.chain(*digests)) - set(itertools.chain(*winner.start.leaves))

    def is_unused(key: str) -> bool:
        return key.rpartition("/")[2].partition(".")[0] in unused

    if unused:
        # This site may have no right to delete under the milestones.
        with contextlib.suppress(OSError):
            collection.delete_where(store, _START.pieces_folder, is_unused)
    return winner
