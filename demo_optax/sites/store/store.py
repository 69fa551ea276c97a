"""A run's folder or bucket: its records, and the check that it still holds that run."""

from typing import TypeVar

from demo_optax.sites.store import backend, keys, records, upgrade
from demo_optax.sites.store.backend import Location
from demo_optax.sites.store.bucket import Bucket
from demo_optax.sites.store.errors import ForeignObject
from demo_optax.sites.store.records import LONGEST_RECORD, Run, RunRecord
from demo_optax.sites.store.runtime import Runtime, Stopped

R = TypeVar("R", bound=RunRecord)

# A record is written to a bucket only if that held this run so shortly before.
CONFIRMATION_SECONDS = 1.0
FIRST_PART_BYTES = 2**18


class Store(Bucket):
    """The folder or bucket of one run.

    A store may stop being this run's. A folder that is unmounted looks empty and still takes
    writes, and any store may be emptied and founded anew. So before a write it checks that the
    run's own record is still there.

    Attributes:
        anchor: A key that shows the store to be there, until it holds a run.
        part_bytes: How much of a large object the link carries in a few seconds.
    """

    def __init__(self, location: Location, runtime: Runtime, create: bool = False) -> None:
        super().__init__(location, runtime, create)
        self.anchor: str | None = None
        self.part_bytes = FIRST_PART_BYTES
        self._run: Run | None = None
        self._run_version: tuple[object, ...] | None = None
        self._confirmed_at: float | None = None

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

    def require_complete_run(self, purpose: str) -> None:
        """Raises a `ValueError` that the store cannot do that, if its run's record lacks a part."""
        if self.run.incomplete:
            raise ValueError(f"The store {self.label} cannot {purpose} yet. {self.run.incomplete}")

    def wait_until_there(self) -> None:
        """Returns once the store holds this run. Raises `Stopped` if it never will again."""
        self.retry(self._before_a_write)

    def keep_confirmed(self) -> None:
        """Confirms the run in the background, so that a write which follows need not wait."""
        if not self.may_vanish and not self._was_confirmed_within(CONFIRMATION_SECONDS / 2):
            self.runtime.background(self.retry, self._confirm)

    def _was_confirmed_within(self, seconds: float) -> bool:
        return self._confirmed_at is not None and self.runtime.now() < self._confirmed_at + seconds

    def _before_a_write(self) -> None:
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
        if self._run is None:
            return record
        record = upgrade.of_record(self._run, record)
        if record.run == self._run.id or (record.run is None and kind in records.BEFORE_A_FOUNDING):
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
        super().delete(key)
