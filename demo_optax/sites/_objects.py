"""Opening a folder or a bucket with obstore, and reading its failures."""

import os
import re
import secrets
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import obstore.store
from obstore import exceptions
from obstore.store import ObjectStore

# A folder, a URL, a store, or a function that makes a store with fresh credentials.
Location: TypeAlias = str | os.PathLike[str] | ObjectStore | Callable[[], ObjectStore]
Mode = Literal["create", "overwrite"]

FAILURES = (exceptions.BaseError, OSError, NotImplementedError)
BUCKETS = (obstore.store.S3Store, obstore.store.GCSStore, obstore.store.AzureStore)
_LASTING = (
    exceptions.PermissionDeniedError,
    exceptions.UnauthenticatedError,
    exceptions.InvalidPathError,
    exceptions.NotSupportedError,
    NotImplementedError,
    PermissionError,
)
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "OperationTimedOut")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")


class NoRunError(ValueError):
    """A call needs a run, and the store holds none, or is a folder that does not exist."""


class Failure(NamedTuple):
    """`status` is HTTP's, or 0 if no server answered."""

    text: str
    status: int
    lasting: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """obstore gives the status and the store's answer only as text."""
        text = str(error).partition("\n\nDebug source")[0]
        found = re.search(r"status code: ((\d{3})[\w ]*)", text)
        if not found:
            return cls(text.partition("\n")[0], 0, isinstance(error, _LASTING))
        code, message = (re.search(f"<{tag}>([^<\n]*)", text) for tag in ("Code", "Message"))
        words = ": ".join(part[1].rstrip(". ") for part in (found, code, message) if part)
        status, name = int(found[2]), code[1] if code else ""
        passing = status in _PASSING_STATUSES or name in _PASSING_CODES
        lasting = status < 500 and not passing and (status != 404 or name in _NO_BUCKET)
        return cls(words, status, lasting or status == 501)


def connect(store: Location, create: bool) -> ObjectStore:
    if callable(store):
        return connect(store(), create)
    if not isinstance(store, str | os.PathLike):
        if not all(hasattr(store, name) for name in ("put", "get", "head", "list", "delete")):
            raise ValueError(f"store must be a folder, a URL or an obstore store, got {store!r}.")
        return store
    text = os.fspath(store)
    try:
        if not re.match(r"\w+://", text):
            path = Path(text).expanduser().resolve()
            if not create and not path.exists():
                raise NoRunError(
                    f"store {text!r} cannot be opened: there is no such folder. Give the one that "
                    "the sites joined."
                )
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
            f"store {text!r} cannot be opened: {Failure.of(error).text}. Give a folder, or a URL "
            "that starts with s3://, gs:// or az://."
        ) from None


def label(store: Location, objects: ObjectStore) -> str:
    """For messages. The `repr` of Azure's store panics."""
    if isinstance(store, str | os.PathLike):
        return os.fspath(store)
    return f"{type(objects).__name__}({getattr(objects, 'prefix', None) or ''})"


def put(objects: ObjectStore, key: str, data: bytes, mode: Mode) -> bool:
    """False if the mode is "create" and the key exists."""
    if isinstance(objects, obstore.store.LocalStore):
        return _put_durably(Path(objects.prefix or "/", key), data, mode)
    try:
        if isinstance(objects, BUCKETS):
            # An upload in several parts needs further rights.
            objects.put(key, data, mode=mode, use_multipart=False)
        else:
            objects.put(key, data, mode=mode)
    except exceptions.AlreadyExistsError:
        if mode == "overwrite":
            raise
        return False
    return True


def _put_durably(path: Path, data: bytes, mode: Mode) -> bool:
    """obstore never syncs a file, so a power cut could leave an empty manifest."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync_folder(path.parent.parent)
    # obstore lists no file with such a name.
    staged = path.with_name(f"{path.name}#{secrets.randbits(60)}")
    try:
        with staged.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.link if mode == "create" else os.replace)(staged, path)
    except FileExistsError:
        return False
    finally:
        staged.unlink(missing_ok=True)
    _sync_folder(path.parent)
    return True


def _sync_folder(path: Path) -> None:
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
