"""An object store that may be away for a while."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from demo_optax.sites import _objects
from demo_optax.sites._objects import Failure, Location, Mode
from demo_optax.sites._runtime import REMINDER, Runtime, log

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta

T = TypeVar("T")

_LONGEST_PAUSE = 2.0
# The seconds for which a failure is tried again. A site that has joined waits out a passing one.
PASSING_SECONDS, RENEWAL_SECONDS, _BAD_ADDRESS_SECONDS = 60.0, 10.0, 1.0
_CHUNK_BYTES = 2**16
FIRST_PART_BYTES = 2**18


class Store:
    """Keys and bytes. Once it has an anchor, it waits out whatever may pass.

    A folder that is unmounted looks empty and still takes writes, which would fork the run. So
    nothing is written there unless the anchor, a key that is never deleted, can be seen.

    Attributes:
        part_bytes: How much of a large object the link carries in a few seconds.
    """

    def __init__(self, location: Location, runtime: Runtime, create: bool = False) -> None:
        self._location, self.runtime = location, runtime
        self.objects = _objects.connect(location, create)
        self.label = _objects.label(location, self.objects)
        self.may_vanish = not isinstance(self.objects, _objects.BUCKETS)
        self.anchor: str | None = None
        self.uploaded = self.downloaded = 0
        self.part_bytes = FIRST_PART_BYTES
        self._reported, self._answered = -REMINDER, False

    def retry(self, operation: Callable[[], T]) -> T:
        pause, since = 0.05, dict[bool, float]()
        while True:
            self.runtime.check()
            try:
                result, self._answered = operation(), True
                return result
            except _objects.FAILURES as error:
                failure, now = Failure.of(error), self.runtime.now()
                if now - since.setdefault(failure.lasting, now) >= self._patience(failure):
                    raise OSError(
                        f"The store {self.label} failed: {failure.text}. Check its address, its "
                        "credentials, and that they may list, read, write and delete there."
                    ) from error
                if failure.lasting and failure.status:  # The credentials may have been renewed.
                    self.objects = _objects.connect(self._location, create=False)
                elif pause > 0.1 and failure.status != 429 and now > self._reported + REMINDER:
                    log.warning("Waiting for the store, which is away: %s", failure.text)
                    self._reported = now
            self.runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _patience(self, failure: Failure) -> float:
        if failure.lasting:
            return RENEWAL_SECONDS if self.anchor and failure.status else 0.0
        if self.anchor:
            return math.inf
        is_there = failure.status or (self._answered and not self.may_vanish)
        return PASSING_SECONDS if is_there else _BAD_ADDRESS_SECONDS

    def _see_anchor(self) -> None:
        if self.anchor and self.may_vanish:
            self.objects.head(self.anchor)

    def wait_until_there(self) -> None:
        self.retry(self._see_anchor)

    def _open(self, key: str, offset: int = 0) -> "GetResult | None":
        try:
            if offset:
                return self.objects.get(key, options={"range": {"offset": offset}})
            return self.objects.get(key)
        except FileNotFoundError as error:
            if Failure.of(error).lasting:
                raise
            return None

    def get(self, key: str, most: int) -> bytes | None:
        """None if there is no such object, and no bytes if it has more than `most`."""
        data, size = bytearray(), math.inf

        def read() -> bytes | None:
            nonlocal size
            while len(data) < size:
                if (found := self._open(key, start := len(data))) is None:
                    return None
                if (size := found.meta["size"]) > most:
                    return b""
                try:
                    for chunk in found.stream(_CHUNK_BYTES):
                        data.extend(chunk)
                        self.downloaded += len(chunk)
                    break
                except _objects.FAILURES:
                    # obstore ends any request after 30 s, however well it is going.
                    if len(data) == start:
                        raise
            return bytes(data)

        return self.retry(read)

    def has(self, key: str) -> bool:
        def look() -> bool:
            try:
                return bool(self.objects.head(key))
            except FileNotFoundError:
                return False
            except _objects.FAILURES as error:
                if not Failure.of(error).lasting:
                    raise
                # The answer to a HEAD has no room for the store's own code.
                return self._open(key) is not None

        return self.retry(look)

    def put_once(self, key: str, data: bytes, mode: Mode = "overwrite") -> bool:
        self._see_anchor()
        written = _objects.put(self.objects, key, data, mode)
        self.uploaded += len(data)
        return written

    def put(self, key: str, data: bytes, mode: Mode = "overwrite") -> bool:
        """False if the mode is "create" and the key exists, perhaps by this very write's retry."""
        return self.retry(lambda: self.put_once(key, data, mode))

    def create(self, key: str, data: bytes, most: int) -> bytes:
        """Writes unless the key exists, and returns whatever won."""
        # AWS may answer two racing writes with "exists" and keep neither.
        while not self.put(key, data, "create"):
            if (winner := self.get(key, most)) is not None:
                return winner
            self.runtime.sleep(0.1)
        return data

    def listing(self, folder: str) -> dict[str, "ObjectMeta"]:
        """Each object below a folder, by its path from there."""
        found = self.retry(lambda: self.objects.list(folder).collect())
        return {meta["path"].removeprefix(f"{folder}/"): meta for meta in found}

    def count(self, folder: str, known: int = 0) -> int:
        """How many records a folder has that are numbered without gaps. It is at least `known`."""
        stride = 1
        while self.has(f"{folder}/{known + stride - 1}"):
            known, stride = known + stride, 2 * stride
        while stride > 1:
            stride //= 2
            if self.has(f"{folder}/{known + stride - 1}"):
                known += stride
        return known

    def delete(self, key: str) -> None:
        def remove() -> None:
            try:
                self.objects.delete(key)
            except FileNotFoundError:
                return

        self.retry(remove)
