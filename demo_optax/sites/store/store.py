"""A run's folder or bucket: bytes and records under keys, over a link that may fail for a while."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from demo_optax.sites.store import backend, keys, records
from demo_optax.sites.store.backend import Failure, Location, Mode
from demo_optax.sites.store.errors import ForeignObject
from demo_optax.sites.store.records import LONGEST_RECORD, Run, RunRecord
from demo_optax.sites.store.runtime import REMINDER_SECONDS, Runtime, Stopped, log

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta

T = TypeVar("T")
R = TypeVar("R", bound=RunRecord)

# How long a failure is tried again: one that may pass, one that fresh credentials may mend, and
# one of a server that has never answered.
PASSING_SECONDS = 60.0
RENEWAL_SECONDS = 10.0
_BAD_ADDRESS_SECONDS = 1.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
# A record is written to a bucket only if that held this run so shortly before.
CONFIRMATION_SECONDS = 1.0
_CHUNK_BYTES = 2**16
FIRST_PART_BYTES = 2**18


class Store:
    """Each request is tried again while its failure may pass.

    A store may stop being this run's. A folder that is unmounted looks empty and still takes
    writes, and any store may be emptied and founded anew. So before a write it checks that the
    run's own record is still there.

    Attributes:
        anchor: A key that shows the store to be there, until it holds a run.
        may_vanish: Whether it can look empty for a while, which a bucket cannot.
        uploaded: The bytes that it has written, and `downloaded` those that it has read.
        part_bytes: How much of a large object the link carries in a few seconds.
    """

    def __init__(self, location: Location, runtime: Runtime, create: bool = False) -> None:
        self._location = location
        self.runtime = runtime
        self.objects = backend.connect(location, create)
        self.label = backend.label(location, self.objects)
        self.anchor: str | None = None
        self._waits_for_ever = False
        self.may_vanish = not isinstance(self.objects, backend.BUCKETS)
        self.uploaded = 0
        self.downloaded = 0
        self.part_bytes = FIRST_PART_BYTES
        self._run: Run | None = None
        self._run_version: tuple[object, ...] | None = None
        self._confirmed_at: float | None = None
        self._reported_at: float | None = None
        self._has_answered = False

    # The run that it belongs to.

    @property
    def run(self) -> Run:
        assert self._run is not None, "history.open_run comes first"
        return self._run

    @property
    def has_run(self) -> bool:
        return self._run is not None

    def bind(self, run: Run) -> None:
        """From now on it marks its records as that run's, and refuses those of any other."""
        self._run = run

    def wait_until_there(self) -> None:
        """Returns once the store holds this run. Raises `Stopped` if it never will again."""
        self.retry(self._confirm_unless_recent)

    def keep_confirmed(self) -> None:
        """Confirms the run in the background, so that a write which follows need not wait."""
        if not self.may_vanish and not self._was_confirmed_within(CONFIRMATION_SECONDS / 2):
            self.runtime.background(self.retry, self._confirm)

    def _was_confirmed_within(self, seconds: float) -> bool:
        return self._confirmed_at is not None and self.runtime.now() < self._confirmed_at + seconds

    def _confirm_unless_recent(self) -> None:
        if self.may_vanish or not self._was_confirmed_within(CONFIRMATION_SECONDS):
            self._confirm()

    def _confirm(self) -> None:
        if self._run is None:
            if self.anchor and self.may_vanish:
                self.objects.head(self.anchor)
            return
        began = self.runtime.now()
        try:
            version = backend.version(self._head(keys.RUN))
        except FileNotFoundError:
            if self.may_vanish:
                raise
            # The answer to a HEAD does not tell a missing object from a missing bucket.
            if self._open(keys.RUN) is None:
                raise self._stop("has been emptied") from None
            return
        if version != self._run_version:
            data = self.get(keys.RUN, LONGEST_RECORD)
            if data is None:
                raise FileNotFoundError(keys.RUN)
            if records.decode(Run, data, keys.RUN).id != self._run.id:
                raise self._stop("now holds another run")
            self._run_version = version
        self._confirmed_at = began

    def _stop(self, what_happened: str) -> Stopped:
        error = Stopped(
            f"The store {self.label} {what_happened}, so this job stops. To take part in a new run "
            "there, join it with a fresh state."
        )
        self.runtime.stop(error)
        return error

    # Records.

    def marked(self, record: R) -> R:
        """The record with this run's id, if there is a run yet."""
        return record if self._run is None else records.replace(record, run=self._run.id)

    def decode(self, kind: type[R], data: bytes, key: str) -> R:
        """Raises `BadObject` unless the bytes are such a record, and this run's."""
        record = records.decode(kind, data, key)
        if self._run is None or record.run == self._run.id:
            return record
        may_lack_id = self._run.has_records_without_id or kind in records.BEFORE_A_FOUNDING
        if record.run is None and may_lack_id:
            return record
        self.retry(self._confirm)  # It may be this job that is out of date.
        raise ForeignObject(key, f"belongs to another run than {keys.RUN!r} does")

    def read(self, kind: type[R], key: str) -> R | None:
        """The record at a key, or None if there is no such object."""
        data = self.get(key, LONGEST_RECORD)
        return None if data is None else self.decode(kind, data, key)

    def create_record(self, key: str, record: R) -> R:
        """Writes a record unless the key exists, and returns whichever lies there then."""
        data = records.encode_checked(self.marked(record), key)
        return self.decode(type(record), self.create(key, data), key)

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

    def has(self, key: str) -> bool:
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

    def put(self, key: str, data: bytes, mode: Mode = "overwrite") -> bool:
        """False if the mode is "create" and the key exists, perhaps by this very write's retry."""

        def write() -> bool:
            self._confirm_unless_recent()
            return self._write(key, data, mode)

        return self.retry(write)

    def create(self, key: str, data: bytes) -> bytes:
        """Writes a small object unless the key exists, and returns whichever lies there then."""
        # AWS may answer two racing writes with "exists" and keep neither.
        while not self.put(key, data, "create"):
            winner = self.get(key, LONGEST_RECORD)
            if winner is not None:
                return winner
            self.runtime.sleep(0.1)
        return data

    def try_to_write_part(self, key: str, data: bytes) -> None:
        """One attempt at an object whose key follows from its content.

        It never replaces one, so it needs no right to delete. No other run can mistake it for its
        own, so a bucket is not asked first which run it holds.
        """
        if self.may_vanish:
            self._confirm()
        while not (self._write(key, data, "create") or self._exists(key)):
            self.runtime.sleep(0.1)

    def listing(self, folder: str) -> dict[str, "ObjectMeta"]:
        """Each object below a folder, by its key."""
        found = self.retry(lambda: self.objects.list(folder).collect())
        return {meta["path"]: meta for meta in found}

    def numbers_in(self, folder: str) -> list[int]:
        """Those of the records in a folder, in order."""
        found = (keys.decode_number(key.removeprefix(f"{folder}/")) for key in self.listing(folder))
        return sorted(number for number in found if number is not None)

    def count(self, folder: str, known: int = 0) -> int:
        """How many records a folder has that are numbered without gaps. It is at least `known`."""
        stride = 1
        while self.has(f"{folder}/{known + stride - 1}"):
            known += stride
            stride *= 2
        while stride > 1:
            stride //= 2
            if self.has(f"{folder}/{known + stride - 1}"):
                known += stride
        return known

    def delete(self, key: str) -> None:
        assert keys.is_ours(key), f"{key!r} was not written by a site"

        def remove() -> None:
            self._confirm_unless_recent()
            try:
                self.objects.delete(key)
            except FileNotFoundError:
                return

        self.retry(remove)

    # Failures.

    def wait_out_failures(self) -> None:
        """From now on it never gives up on a failure that may pass, as a running site must not."""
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
                        f"The store {self.label} failed: {failure.text}. Check its address, its "
                        "credentials, and that they may list, read, write and delete there."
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
            log.warning("Waiting for the store, which is away: %s", failure.text)
            self._reported_at = now
