"""Opening a folder or a bucket with obstore, and reading its failures."""

import importlib.util
import os
import re
import secrets
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import obstore.store
from obstore import exceptions
from obstore.store import ObjectStore

from demo_optax.sites.store.errors import NoRunError

if TYPE_CHECKING:
    from obstore import ObjectMeta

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
_PASSING_CODES = {
    "RequestTimeout",
    "IncompleteBody",
    "OperationTimedOut",
    "OperationAborted",
    "InternalError",
    "ServiceUnavailable",
    "SlowDown",
}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
# S3 and Azure delete in batches, and answer 200 with an error for each key. Azure's is a status.
_FAILED_DELETE = re.compile(r"request failed for key .* \(code: (\w+)\)")
# One folder of a path, as pathlib leaves a URL's scheme.
_SCHEME = re.compile(r"\s*(s3a?|gc?s|az|azure|adl|abfss?|https?|file):", re.IGNORECASE)
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_AWS_VARIABLES = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
# boto3 renews credentials a quarter of an hour before they expire.
_AWS_LIFETIME = timedelta(minutes=10)
_AWS_ADVICE = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or install boto3 and run `aws configure` or "
    "`aws sso login`. For a public bucket, set AWS_SKIP_SIGNATURE=true."
)
# With no credentials, obstore asks the metadata service that a cloud's own machines have.
_ASKING_FOR_CREDENTIALS = {
    "/latest/api/token": _AWS_ADVICE,
    "/computeMetadata/": "Set GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true.",
    "/identity/oauth2/token": "Set AZURE_STORAGE_ACCOUNT_KEY, or AZURE_SKIP_SIGNATURE=true.",
}


class Failure(NamedTuple):
    """What an error of obstore says.

    Attributes:
        text: For a message.
        status: HTTP's, or None if no server answered.
        lasting: Whether trying again cannot help.
    """

    text: str
    status: int | None
    lasting: bool

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """obstore gives the status and the store's answer only as text."""
        text = str(error).partition("\n\nDebug source")[0]
        if found := _FAILED_DELETE.search(text):
            code = found[1]
            if code.isdecimal():
                return cls(text, int(code), _lasts(int(code), ""))
            return cls(text, 200, code not in _PASSING_CODES)
        for request, advice in _ASKING_FOR_CREDENTIALS.items():
            if request in text:
                return cls(f"it has no credentials. {advice.rstrip('.')}", None, lasting=False)
        found = re.search(r"status code: ((\d{3})[\w ]*)", text)
        if not found:
            return cls(text.partition("\n")[0], None, isinstance(error, _LASTING))
        code, message = (_element(text, tag) for tag in ("Code", "Message"))
        words = ": ".join(part.rstrip(". ") for part in (found[1], code, message) if part)
        return cls(words, int(found[2]), _lasts(int(found[2]), code))


def _element(xml: str, tag: str) -> str:
    found = re.search(f"<{tag}>([^<\n]*)", xml)
    return found[1] if found else ""


def _lasts(status: int, code: str) -> bool:
    if status in _PASSING_STATUSES or code in _PASSING_CODES:
        return False
    if status == 404:
        return code in _NO_BUCKET
    return status < 500 or status == 501


def open_store(store: Location, *, create: bool = False) -> ObjectStore:
    """Opens a folder or a bucket with the credentials that a site would use, as for its data.

    Args:
        store: As for `join`.
        create: Whether a folder that does not exist is made.

    Returns:
        An obstore store.
    """
    return connect(store, create)


def _aws_profile(url: str) -> dict[str, Any]:
    """obstore reads only the environment, so boto3 reads what `aws configure` or SSO has left."""
    files = [os.environ.get(name, default) for name, default in _AWS_FILES.items()]
    has_a_profile = any(Path(file).expanduser().is_file() for file in files)
    is_wanted = url.startswith("s3") and has_a_profile and not _AWS_VARIABLES & os.environ.keys()
    if not is_wanted or importlib.util.find_spec("boto3") is None:
        return {}
    providers = importlib.import_module("obstore.auth.boto3")
    try:
        return {"credential_provider": providers.Boto3CredentialProvider(ttl=_AWS_LIFETIME)}
    except Exception as error:  # botocore has a kind for each cause.
        raise ValueError(f"AWS's profile gives no credentials ({error}). {_AWS_ADVICE}") from None


def connect(store: Location, create: bool) -> ObjectStore:
    """Opens a store. With `create`, a folder that does not exist is made."""
    if callable(store):
        return connect(store(), create)
    if not isinstance(store, str | os.PathLike):
        if not all(hasattr(store, name) for name in ("put", "get", "head", "list", "delete")):
            raise ValueError(f"store must be a folder, a URL or an obstore store, got {store!r}.")
        return store
    text = os.fspath(store)
    try:
        if not re.match(r"\w+://", text):
            return _open_folder(text, create)
        if text.startswith("file:"):
            return obstore.store.from_url(text, mkdir=create, automatic_cleanup=True)
        # `Store` does the long waiting, and says that it does.
        retries: obstore.store.RetryConfig = {
            "max_retries": 2,
            "retry_timeout": timedelta(seconds=10),
        }
        return obstore.store.from_url(text, retry_config=retries, **_aws_profile(text))
    except (exceptions.BaseError, OSError) as error:
        raise ValueError(
            f"store {text!r} cannot be opened: {Failure.of(error).text}. Give a folder, or a URL "
            "that starts with s3://, gs:// or az://."
        ) from None


def _open_folder(text: str, create: bool) -> ObjectStore:
    """Opens a local folder, and refuses text that was not meant as one."""
    if not text.strip():
        raise ValueError("store is empty, as from a variable that is not set. Give its address.")
    if any(map(_SCHEME.match, Path(text).parts)):
        raise ValueError(
            f"store {text!r} looks like a URL, and would be taken for a folder. Give it as a "
            "string with two slashes, such as 's3://bucket/run': pathlib drops one of them."
        )
    path = Path(text).expanduser().resolve()
    if not create and not path.exists():
        raise NoRunError(
            f"store {text!r} cannot be opened: there is no such folder. Give the one that the "
            "sites joined."
        )
    return obstore.store.LocalStore(path, mkdir=create, automatic_cleanup=True)


def version(meta: "ObjectMeta") -> tuple[object, ...]:
    """It differs once an object has been replaced."""
    return meta["e_tag"], meta["size"], meta["last_modified"]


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
        if mode == "create":
            os.link(staged, path)
        else:
            os.replace(staged, path)
    except FileExistsError:
        return False
    finally:
        staged.unlink(missing_ok=True)
    _sync_folder(path.parent)
    return True


def _sync_folder(path: Path) -> None:
    """Makes the names in a folder survive a power cut."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
