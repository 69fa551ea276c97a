"""The stored format: keys, payloads and records. docs/sites.md describes it.

Everything read is checked against its type here, and keys are only ever built from checked fields.
"""

import dataclasses
import hashlib
import json
import math
import re
import struct
import typing
from typing import Any, NamedTuple, TypeVar

VERSION = 1
MOST_SITES = 256
LONGEST_NAME = 64
LONGEST_RECORD = 2**24

Name = typing.NewType("Name", str)
Digest = typing.NewType("Digest", str)
T = TypeVar("T")


def is_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= LONGEST_NAME


def name_in_key(name: str) -> str:
    """Hexadecimal, so that no slash, dot or capital means anything to a store."""
    return name.encode().hex()


def name_from_key(text: str) -> Name | None:
    try:
        name = bytes.fromhex(text).decode()
    except ValueError:
        return None
    return Name(name) if is_name(name) and name_in_key(name) == text else None


def digest(data: bytes | memoryview) -> Digest:
    return Digest(hashlib.sha256(data).hexdigest())


def number_in_key(text: str) -> int | None:
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else None


class Sender(NamedTuple):
    """One life of a site. The incarnation grows each time that its name joins."""

    name: Name
    incarnation: int

    def key(self, round: int, last_part: str) -> str:
        return f"p/{round}/{name_in_key(self.name)}.{self.incarnation}.{last_part}"


FAREWELL = "left"


def parse_payload_name(text: str) -> tuple[Sender, str] | None:
    """Its sender, and its digest or `FAREWELL`. None for a stray file."""
    if match := re.fullmatch(rf"(\w+)\.(\d+)\.([0-9a-f]{{64}}|{FAREWELL})", text):
        name, incarnation = name_from_key(match[1]), number_in_key(match[2])
        if name and incarnation is not None:
            return Sender(name, incarnation), match[3]
    return None


class Header(NamedTuple):
    """What precedes a payload's arrays.

    Attributes:
        round: The round that it is for.
        steps: The local steps that the site took in it.
        pace: The site's usual seconds a step.
        check: The norm of the site's shared weights, and two projections of them.
    """

    round: int
    steps: int
    pace: float
    check: tuple[float, ...]

    def write(self) -> bytes:
        return _HEADER.pack(self.round, self.steps, self.pace, *self.check)

    @classmethod
    def read(cls, payload: bytes) -> "Header":
        round, steps, pace, *check = _HEADER.unpack_from(payload)
        return cls(round, steps, pace, tuple(check))


_HEADER = struct.Struct("<IIf3f")
HEADER_BYTES = _HEADER.size


@dataclasses.dataclass(frozen=True)
class Entry:
    """A payload that counts. Its weight is its steps."""

    name: Name
    incarnation: int
    sha256: Digest
    steps: int
    pace: float
    norm: float

    def key(self, round: int) -> str:
        return Sender(self.name, self.incarnation).key(round, self.sha256)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a round was. Its first writer decides, and all sites obey.

    Attributes:
        round: Its number.
        sealer: The site that wrote it.
        entries: The payloads that count, in the order in which they are added.
        left_out: Why a site's payload does not count, though it came in time.
        last_seen: The last round in which each site counted, up to this one.
        debt: The bytes of payloads since the last snapshot. At 0 the sealer writes one.
    """

    round: int
    sealer: Name
    entries: list[Entry]
    left_out: dict[Name, str]
    last_seen: dict[Name, int]
    debt: int

    @property
    def names(self) -> list[Name]:
        return [entry.name for entry in self.entries]

    def pace(self, without: Name | None = None) -> float:
        """The fastest site's, or 0 if none is known."""
        return min((e.pace for e in self.entries if e.pace and e.name != without), default=0.0)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """For each leaf of what is shared, the digests of its pieces."""

    leaves: list[list[Digest]]


@dataclasses.dataclass(frozen=True)
class Run:
    """What never changes in a run. `settings` describes the model and the optimizer."""

    format: int
    id: int
    every: int
    settings: dict[str, str]
    start: Snapshot


@dataclasses.dataclass(frozen=True)
class Presence:
    """A site's heartbeat, which it rewrites every `period` seconds until it has left."""

    token: int
    beats: int
    period: float
    left: bool


def write(record: Any) -> bytes:
    return json.dumps(dataclasses.asdict(record), separators=(",", ":"), allow_nan=False).encode()


def read(kind: type[T], data: bytes, key: str) -> T:
    try:
        value = json.loads(data)
        version = value.get("format", VERSION) if isinstance(value, dict) else VERSION
        if version == VERSION:
            return _checked(kind, value, kind.__name__.lower())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"The store's object {key!r} is damaged, or not this library's: {error}. Put it back "
            "from a copy, or start a run in a new store from a site's weights."
        ) from None
    raise ValueError(
        f"The store has format {version!r:.20}, and this demo_optax reads {VERSION}. Upgrade it."
    )


_VALID = {
    int: lambda x: type(x) is int and 0 <= x < 2**63,
    float: lambda x: type(x) is float and 0 <= x < math.inf,
    bool: lambda x: type(x) is bool,
    str: lambda x: type(x) is str and x.isprintable(),
    Name: is_name,
    Digest: lambda x: type(x) is str and re.fullmatch("[0-9a-f]{64}", x),
}


def _checked(kind: Any, value: Any, where: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is list and isinstance(value, list):
        return [_checked(parts[0], x, f"{where}[]") for x in value]
    if origin is dict and isinstance(value, dict):
        return {
            _checked(parts[0], k, where): _checked(parts[1], x, where) for k, x in value.items()
        }
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = dataclasses.fields(kind)
        return kind(*(_checked(f.type, value.get(f.name), f"{where}.{f.name}") for f in fields))
    if kind in _VALID and _VALID[kind](value):
        return value
    raise ValueError(f"{where} cannot be {value!r:.40}")
