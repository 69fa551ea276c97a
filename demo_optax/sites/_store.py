"""An object store that may be away for a while, and the clock and threads that wait for it."""

import concurrent.futures
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import obstore.store
from obstore import exceptions
from obstore.store import ObjectStore

log = logging.getLogger("demo_optax.sites")

T = TypeVar("T")
# A folder, a URL or a store.
Location: TypeAlias = str | os.PathLike[str] | ObjectStore

_LONGEST_PAUSE = 2.0
# Seconds between two reports of the same wait.
REMINDER = 30.0
_LASTING = (
    exceptions.PermissionDeniedError,
    exceptions.UnauthenticatedError,
    exceptions.InvalidPathError,
    exceptions.NotSupportedError,
    NotImplementedError,
    PermissionError,
)


class Stopped(RuntimeError):
    """Ends the waits of a site that has left."""


class Runtime:
    """Time and threads, which a simulation replaces."""

    def __init__(self) -> None:
        self._stopped, self._reason = threading.Event(), ""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise Stopped(self._reason)

    def stop(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._stopped.set()

    def spawn(self, fn: Callable[..., T], *args: object) -> concurrent.futures.Future[T]:
        """An executor's threads would keep Python from ending while they wait for other sites."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(fn(*args))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    def wait(self, futures: Iterable[concurrent.futures.Future[Any]], seconds: float) -> None:
        """Until all are done, or for that long."""
        concurrent.futures.wait(futures, seconds)


def connect(store: Location, create: bool) -> ObjectStore:
    """An obstore store for a folder, a URL, or such a store itself."""
    if not isinstance(store, str | os.PathLike):
        if not all(hasattr(store, name) for name in ("put", "get", "head", "list", "delete")):
            raise ValueError(f"store must be a folder, a URL or an obstore store, got {store!r}.")
        return store
    text = os.fspath(store)
    try:
        if not re.match(r"\w+://", text):
            path = Path(text).expanduser().resolve()
            return obstore.store.LocalStore(path, mkdir=create, automatic_cleanup=True)
        if text.startswith("file:"):
            return obstore.store.from_url(text, mkdir=create, automatic_cleanup=True)
        # `Store` does the long waiting, and says that it does.
        retries: obstore.store.RetryConfig = {
            "max_retries": 2,
            "retry_timeout": timedelta(seconds=10),
        }
        return obstore.store.from_url(text, retry_config=retries)
    except (exceptions.BaseError, OSError) as error:
        raise ValueError(
            f"store {text!r} cannot be opened: {_cause(error)}. Give a folder, or a URL that "
            "starts with s3://, gs:// or az://."
        ) from None


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


class Store:
    """Keys and bytes. Once it has an anchor, it waits out whatever may pass.

    A folder that is unmounted looks empty and still takes writes, which would fork the run. So
    nothing is written unless the anchor, a key that is never deleted, can be seen.
    """

    def __init__(self, objects: ObjectStore, runtime: Runtime) -> None:
        self.objects, self.runtime = objects, runtime
        self.anchor: str | None = None
        self.uploaded = self.downloaded = 0
        self._reported = -REMINDER

    def _try(self, operation: Callable[[], T]) -> T:
        pause = 0.05
        while True:
            self.runtime.sleep(0)
            try:
                return operation()
            except (exceptions.BaseError, OSError, NotImplementedError) as error:
                if self.anchor is None or isinstance(error, _LASTING):
                    raise OSError(
                        f"The store {self.objects} failed: {_cause(error)}. Check its address, and "
                        "that this site may list, read, write and delete there."
                    ) from error
                if pause > 0.1 and self.runtime.now() > self._reported + REMINDER:
                    log.warning("Waiting for the store, which is away: %s", _cause(error))
                    self._reported = self.runtime.now()
            self.runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _see_anchor(self) -> None:
        if self.anchor:
            self.objects.head(self.anchor)

    def wait_until_there(self) -> None:
        self._try(self._see_anchor)

    def get(self, key: str, most: int) -> bytes | None:
        """None if there is no such object, and no bytes if it has more than `most`."""

        def read() -> bytes | None:
            try:
                found = self.objects.get(key)
            except FileNotFoundError:
                return None
            return bytes(found.bytes()) if found.meta["size"] <= most else b""

        data = self._try(read)
        self.downloaded += len(data or b"")
        return data

    def has(self, key: str) -> bool:
        def look() -> bool:
            try:
                return bool(self.objects.head(key))
            except FileNotFoundError:
                return False

        return self._try(look)

    def put(
        self, key: str, data: bytes, mode: Literal["create", "overwrite"] = "overwrite"
    ) -> bool:
        """False if the mode is "create" and the key exists, perhaps by this very write's retry."""

        def write() -> bool:
            self._see_anchor()
            try:
                self.objects.put(key, data, mode=mode)
            except exceptions.AlreadyExistsError:
                return False
            return True

        self.uploaded += len(data)
        return self._try(write)

    def create(self, key: str, data: bytes, most: int) -> bytes:
        """Writes unless the key exists, and returns whatever won."""
        while True:
            # AWS may answer two racing writes with "exists" and keep neither.
            self.put(key, data, "create")
            if (winner := self.get(key, most)) is not None:
                return winner
            self.runtime.sleep(0.1)

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of each object below a folder, by its path from there."""
        found = self._try(lambda: self.objects.list(folder or None).collect())
        return {meta["path"].removeprefix(f"{folder}/"): meta["size"] for meta in found}

    def delete(self, key: str) -> None:
        def remove() -> None:
            try:
                self.objects.delete(key)
            except FileNotFoundError:
                return

        self._try(remove)
