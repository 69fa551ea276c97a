"""The one client for folders and buckets, under both a run's store and the trainer's corpus."""

from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from demo_optax.sites.store import backend
from demo_optax.sites.store.backend import Failure, Location, Mode
from demo_optax.sites.store.runtime import REMINDER_SECONDS, Runtime, Stopped, log

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta

T = TypeVar("T")

# How long a failure is tried again: one that may pass, one that fresh credentials may mend, and
# one of a server that has never answered.
PASSING_SECONDS = 60.0
RENEWAL_SECONDS = 10.0
_BAD_ADDRESS_SECONDS = 1.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_CHUNK_BYTES = 2**16
_PARTS_AT_ONCE = 4


class Bucket:
    """Bytes under keys in a folder or a bucket, with a site's rules for retries and credentials.

    Each request is tried again while its failure may pass, and otherwise raises an `OSError`.

    Args:
        location: As the `store` of `join`.
        runtime: The clock and threads of the site that owns it. By default it has its own.
        create: Whether a folder that does not exist is made.
        holds: What messages call it, such as "data".
    """

    def __init__(
        self,
        location: Location,
        runtime: Runtime | None = None,
        create: bool = False,
        holds: str = "store",
    ) -> None:
        self._location = location
        self._holds = holds
        self.runtime = runtime or Runtime()
        self.objects = backend.connect(location, create)
        self.label = backend.label(location, self.objects)
        # A folder that is unmounted looks empty for a while, which a bucket cannot.
        self.may_vanish = not isinstance(self.objects, backend.BUCKETS)
        self.uploaded = 0
        self.downloaded = 0
        self._waits_for_ever = False
        self._reported_at: float | None = None
        self._has_answered = False

    def close(self) -> None:
        """Ends every request that is waiting, in any thread, as a site must on SIGTERM."""
        self.runtime.stop(Stopped(f"The {self._holds} {self.label} has been closed."))

    # Bytes.

    def get(self, key: str, most: int) -> bytes | None:
        """None if there is no such object, and no bytes if it has more than `most`."""
        data = bytearray()
        size: int | None = None

        def read() -> bytes | None:
            nonlocal size
            while size is None or len(data) < size:
                start = len(data)
                found = self._open(key, start)
                if found is None:
                    return None
                size = found.meta["size"]
                if size > most:
                    return b""
                try:
                    for chunk in found.stream(_CHUNK_BYTES):
                        data.extend(chunk)
                        self.downloaded += len(chunk)
                    break
                except backend.FAILURES:
                    # obstore ends any request after 30 s, however well it is going.
                    if len(data) == start:
                        raise
            return bytes(data)

        return self.retry(read)

    def _open(self, key: str, offset: int = 0) -> "GetResult | None":
        try:
            if offset:
                return self.objects.get(key, options={"range": {"offset": offset}})
            return self.objects.get(key)
        except FileNotFoundError as error:
            if Failure.of(error).lasting:
                raise
            return None

    def get_range(self, key: str, start: int, end: int, size: int) -> bytes | int | None:
        """Returns those bytes of an object that should have `size` bytes.

        Returns its true size instead if that differs, and None if there is no such object.
        """

        def read() -> bytes | int | None:
            try:
                found = self.objects.get(key, options={"range": (start, end)})
            except FileNotFoundError as error:
                if Failure.of(error).lasting:
                    raise
                return None
            except backend.FAILURES as error:
                # A range beyond an object's end fails as a link does.
                if Failure.of(error).status in (None, 416):
                    true_size = self._head(key)["size"]
                    if true_size != size:
                        return true_size
                raise
            if found.meta["size"] != size:
                return found.meta["size"]
            self.downloaded += end - start
            return bytes(found.bytes())

        return self.retry(read)

    def has(self, key: str) -> bool:
        """Returns whether there is such an object."""
        return self.retry(lambda: self._exists(key))

    def _exists(self, key: str) -> bool:
        try:
            return bool(self._head(key))
        except FileNotFoundError as error:
            if Failure.of(error).lasting:
                raise
            return False

    def _head(self, key: str) -> "ObjectMeta":
        try:
            return self.objects.head(key)
        except backend.FAILURES as error:
            if not Failure.of(error).lasting:
                raise
        # The answer to a HEAD has no room for the store's own code, and that to a GET has.
        return self.objects.get(key).meta

    def _write(self, key: str, data: bytes, mode: Mode) -> bool:
        try:
            written = backend.put(self.objects, key, data, mode)
        except backend.FAILURES as error:
            # To replace an object GCS wants the right to delete, and may say so first.
            if mode == "create" and Failure.of(error).status == 403 and self._exists(key):
                return False
            raise
        self.uploaded += len(data)
        return written

    def _before_a_write(self) -> None:
        """A run's store checks here that it still holds the run."""

    def put(self, key: str, data: bytes, mode: Mode = "overwrite") -> bool:
        """False if the mode is "create" and the key exists, perhaps by this very write's retry."""

        def write() -> bool:
            self._before_a_write()
            return self._write(key, data, mode)

        return self.retry(write)

    def put_file(self, key: str, file: BinaryIO) -> None:
        """Uploads a file of any size, in several parts if it is large."""

        def write() -> None:
            self._before_a_write()
            file.seek(0)
            self.objects.put(key, file, max_concurrency=_PARTS_AT_ONCE)

        self.retry(write)

    def listing(self, folder: str) -> dict[str, "ObjectMeta"]:
        """Each object below a folder, by its key."""
        found = self.retry(lambda: self.objects.list(folder).collect())
        return {meta["path"]: meta for meta in found}

    def delete(self, key: str) -> None:
        """Deletes an object, if there is one."""

        def remove() -> None:
            self._before_a_write()
            try:
                self.objects.delete(key)
            except FileNotFoundError:
                return

        self.retry(remove)

    # Failures.

    def wait_out_failures(self) -> None:
        """From now on it never gives up on a failure that may pass, as a running site must not.

        Nor does it give up at once when its credentials are refused, since they may be renewed.
        """
        self._waits_for_ever = True

    def retry(self, operation: Callable[[], T]) -> T:
        """Calls `operation` until it works, or raises an `OSError` when that is hopeless."""
        pause = _FIRST_PAUSE
        # When failures that last began, and when those that may pass did.
        failing_since: dict[bool, float] = {}
        while True:
            self.runtime.check()
            try:
                result = operation()
            except backend.FAILURES as error:
                failure = Failure.of(error)
                since = failing_since.setdefault(failure.lasting, self.runtime.now())
                if self._gives_up(failure, self.runtime.now() - since):
                    raise OSError(
                        f"The {self._holds} {self.label} failed: {failure.text}. Check its "
                        "address, its credentials, and that they may list, read, write and delete "
                        "there."
                    ) from error
                if failure.lasting:  # The credentials may have been renewed.
                    self.objects = backend.connect(self._location, create=False)
                elif pause > 2 * _FIRST_PAUSE and failure.status != 429:
                    self._report_waiting(failure)
            else:
                self._has_answered = True
                return result
            self.runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _gives_up(self, failure: Failure, seconds: float) -> bool:
        if failure.lasting:
            may_be_renewed = self._waits_for_ever and failure.status is not None
            return not may_be_renewed or seconds >= RENEWAL_SECONDS
        if self._waits_for_ever:
            return False
        is_there = failure.status is not None or (self._has_answered and not self.may_vanish)
        return seconds >= (PASSING_SECONDS if is_there else _BAD_ADDRESS_SECONDS)

    def _report_waiting(self, failure: Failure) -> None:
        now = self.runtime.now()
        if self._reported_at is None or now > self._reported_at + REMINDER_SECONDS:
            log.warning("Waiting for the %s, which is away: %s", self._holds, failure.text)
            self._reported_at = now
