"""Snapshots of all that is shared, in pieces. A milestone is one that is never collected.

Snapshot k holds what is shared once the rounds before k are applied. The index of snapshot 0 is in
the run's own record, so that a site which was paused can never write another start.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping

from demo_optax.sites import _blobs, _format, _history, _records
from demo_optax.sites._blobs import Gone, Progress
from demo_optax.sites._format import Digest
from demo_optax.sites._records import File, Run, Snapshot
from demo_optax.sites._store import Store

PIECE_BYTES = 2**22
MILESTONES = "m/"
_MOST_NAMED = 12


def pieces(leaf: memoryview) -> list[memoryview]:
    return [leaf[i : i + PIECE_BYTES] for i in range(0, len(leaf), PIECE_BYTES)]


def milestones(store: Store, run: Run) -> list[int]:
    """The complete ones, oldest first."""
    return sorted({0, *_history.numbered(store, f"{MILESTONES}s")}) if run.format > 1 else []


def has_milestone(store: Store, number: int) -> bool:
    return not number or store.has(f"{MILESTONES}s/{number}")


def milestones_text(store: Store, run: Run) -> str:
    steps = [f"{number * run.every:,}" for number in milestones(store, run)]
    return ", ".join(steps if len(steps) <= _MOST_NAMED else ["0", "…", *steps[-_MOST_NAMED:]])


def shelves(store: Store, run: Run) -> dict[int, str]:
    """The prefix of each snapshot, oldest first. In format 1, the start may have been collected."""
    found = dict.fromkeys([0, *_history.numbered(store, "s")], "")
    return dict(sorted((found | dict.fromkeys(milestones(store, run), MILESTONES)).items()))


def read_index(store: Store, run: Run, shelf: str, number: int) -> Snapshot:
    if not number:
        return run.start
    key = f"{shelf}s/{number}"
    try:
        return _records.read(Snapshot, store.get(key, _format.LONGEST_RECORD) or b"", key)
    except ValueError:
        raise Gone(f"{key!r} is missing or damaged") from None


def write_piece(store: Store, run: Run, key: str, data: bytes, progress: Progress) -> None:
    _blobs.write(store, key, key if run.format > 1 else None, data, progress)


def write_start(store: Store, run: Run, leaf: memoryview, progress: Progress) -> list[Digest]:
    """One leaf of the first snapshot. Sites that start from the same weights share the work."""
    digests = list(map(_format.digest, parts := pieces(leaf)))
    distinct = dict(zip(digests, parts, strict=True))

    def write(sha256: Digest) -> None:
        if not store.has(key := f"{MILESTONES}w/0/{sha256}"):
            write_piece(store, run, key, bytes(distinct[sha256]), progress)

    store.runtime.each(write, list(distinct), at_once=4)
    return digests


def file_records(files: Mapping[str, bytes]) -> dict[str, File]:
    return {name: File(_format.digest(data), len(data)) for name, data in files.items()}


def read_files(store: Store, run: Run) -> dict[str, bytes]:
    progress = Progress(store, "Downloading the files", sum(x.size for x in run.files.values()))

    def read(file: File) -> bytes:
        return _blobs.read(store, f"f/{file.sha256}", file.sha256, file.size, progress)

    try:
        return dict(zip(run.files, store.runtime.each(read, [*run.files.values()]), strict=True))
    except Gone as error:
        raise ValueError(f"The run's file {error}. Put it back from a copy.") from None


def found_run(store: Store, run: Run, files: Mapping[str, bytes]) -> Run:
    """Starts the run, unless another site is first. Returns whichever run it is."""
    progress = Progress(store, "Uploading the files", sum(map(len, files.values())))
    for name, data in files.items():
        write_piece(store, run, f"f/{run.files[name].sha256}", data, progress)
    data = store.create("run.json", _records.write_checked(run, "run.json"), _format.LONGEST_RECORD)
    winner = _records.read(Run, data, "run.json")
    ours, kept = (set(itertools.chain(*x.start.leaves)) for x in (run, winner))
    if unused := ours - kept:
        # This site may have no right to delete a milestone.
        with contextlib.suppress(OSError):
            delete_where(store, f"{MILESTONES}w/0", lambda path: path.partition(".")[0] in unused)
    return winner


def delete_where(store: Store, folder: str, is_unused: Callable[[str], bool]) -> None:
    unused = [f"{folder}/{path}" for path in store.listing(folder) if is_unused(path)]
    store.runtime.each(store.delete, unused)
