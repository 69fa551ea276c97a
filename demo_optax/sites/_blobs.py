"""Objects of any size over links of any speed, in parts that take a few seconds each.

The first part lies at the object's key, and each other at `REST.OFFSET`. They are written from the
last to the first, so an object that can be seen is whole.
"""

from collections.abc import Callable

from demo_optax.sites import _format
from demo_optax.sites._format import Digest
from demo_optax.sites._runtime import log
from demo_optax.sites._store import Store

_SECONDS_A_PART, _SECONDS_A_REPORT = 4.0, 10.0
_SMALLEST_PART, _LARGEST_PART = 2**14, 2**24


class Gone(Exception):
    """An object that a record names was collected, or is damaged."""


class Progress:
    """Logs how far a long transfer has come."""

    def __init__(self, store: Store, what: str, total: int) -> None:
        self.now, self.what, self.total, self.done = store.runtime.now, what, total, 0
        self.began = self.reported = self.now()

    def add(self, size: int) -> None:
        self.done += size
        if self.now() >= self.reported + _SECONDS_A_REPORT:
            self.reported = self.now()
            rate = 8e-6 * self.done / (self.reported - self.began)
            done, total = self.done / 1e6, self.total / 1e6
            log.info("%s: %.1f of %.1f MB, at %.3g Mbit/s.", self.what, done, total, rate)


def write(
    store: Store,
    key: str,
    rest: str | None,
    data: bytes,
    progress: Progress,
    is_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """With no `rest`, as format 1 needs, it is written in one request."""

    def write_last_part(end: int) -> int:
        start, began = end - store.part_bytes, store.runtime.now()
        start = start if rest and start > _SMALLEST_PART // 2 else 0
        try:
            store.put_once(f"{rest}.{start}" if start else key, data[start:end])
        except Exception:
            if store.runtime.now() - began > _SECONDS_A_PART:
                store.part_bytes = max(_SMALLEST_PART, (end - start) // 4)
            raise
        fitting = (end - start) * _SECONDS_A_PART / max(store.runtime.now() - began, 1e-3)
        if start or fitting < end - start:  # A short remainder's time is mostly latency.
            store.part_bytes = int(
                max(_SMALLEST_PART, min(fitting, 4 * store.part_bytes, _LARGEST_PART))
            )
        progress.add(end - start)
        return start

    end = len(data)
    while is_wanted() and (end := store.retry(lambda: write_last_part(end))):  # noqa: B023
        pass


def read_first_part(store: Store, key: str, most: int) -> bytes:
    if (data := store.get(key, most)) is None:
        store.wait_until_there()
        if (data := store.get(key, most)) is None:
            raise Gone(f"{key!r} is missing")
    return data


def read_rest(store: Store, first: bytes, rest: str, size: int, progress: Progress) -> bytes:
    """Parts until there are `size` bytes, or until one is missing."""
    parts, done = [first], len(first)
    progress.add(done)
    while done < size:
        try:
            parts.append(read_first_part(store, f"{rest}.{done}", 2 * _LARGEST_PART))
        except Gone:
            break
        if not parts[-1]:
            break
        done += len(parts[-1])
        progress.add(len(parts[-1]))
    return b"".join(parts)


def read(store: Store, key: str, sha256: Digest, size: int, progress: Progress) -> bytes:
    """An object that is known by its digest, and whose parts lie beside it."""
    data = read_rest(store, read_first_part(store, key, size), key, size, progress)
    if len(data) != size or _format.digest(data) != sha256:
        raise Gone(f"{key!r} is damaged")
    return data
