"""The stored format: keys, payloads and records. docs/sites.md describes it.

Everything read is checked against its type here, and keys are only ever built from checked fields.
"""

import hashlib
import re
import struct
import sys
from collections.abc import Iterable
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

VERSION = 1
MOST_SITES = 256
LONGEST_NAME = 64
LONGEST_RECORD = 2**24

Name = str
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Size = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= LONGEST_NAME


def name_in_key(name: str) -> str:
    """Hexadecimal, so that no slash, dot or capital means anything to a store."""
    return name.encode().hex()


def name_from_key(text: str) -> Name | None:
    try:
        name = bytes.fromhex(text).decode()
    except ValueError:
        return None
    return name if is_name(name) and name_in_key(name) == text else None


def digest(data: bytes | memoryview) -> Digest:
    return hashlib.sha256(data).hexdigest()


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


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A JSON object. A new field needs a default, which its absence then means."""


R = TypeVar("R", bound=Record)


def _check_text(names: Iterable[str], texts: Iterable[str] = ()) -> None:
    """What is read here ends up in keys and on terminals."""
    if not all(map(is_name, names)) or not all(text.isprintable() for text in texts):
        raise ValueError("it holds a name that is too long, or text that is not printable")


class Entry(Record, frozen=True):
    """A payload that counts. Its weight is its steps."""

    name: Name
    incarnation: Count
    sha256: Digest
    steps: Count
    pace: Size
    norm: Size

    def __post_init__(self) -> None:
        _check_text([self.name])

    def key(self, round: int) -> str:
        return Sender(self.name, self.incarnation).key(round, self.sha256)


class Manifest(Record, frozen=True):
    """What a round was. Its first writer decides, and all sites obey.

    Attributes:
        round: Its number.
        sealer: The site that wrote it.
        entries: The payloads that count, in the order in which they are added.
        left_out: Why a site's payload does not count, though it came in time.
        last_seen: The last round in which each site counted, up to this one.
        debt: The bytes of payloads since the last snapshot. At 0 the sealer writes one.
    """

    round: Count
    sealer: Name
    entries: Annotated[list[Entry], Meta(max_length=MOST_SITES)]
    left_out: dict[Name, str]
    last_seen: dict[Name, Count]
    debt: Count

    def __post_init__(self) -> None:
        _check_text([self.sealer, *self.left_out, *self.last_seen], self.left_out.values())

    @property
    def names(self) -> list[Name]:
        return [entry.name for entry in self.entries]

    def pace(self, without: Name | None = None) -> float:
        """The fastest site's, or 0 if none is known."""
        return min((e.pace for e in self.entries if e.pace and e.name != without), default=0.0)


class Snapshot(Record, frozen=True):
    """For each leaf of what is shared, the digests of its pieces."""

    leaves: list[list[Digest]]


class Run(Record, frozen=True):
    """What never changes in a run. `settings` describes the model and the optimizer."""

    format: Count
    id: Count
    every: Count
    settings: dict[str, str]
    start: Snapshot

    def __post_init__(self) -> None:
        _check_text([], [*self.settings, *self.settings.values()])


class Presence(Record, frozen=True):
    """A site's heartbeat, which it rewrites every `period` seconds until it has left."""

    token: Count
    beats: Count
    period: Size
    left: bool


class _Versioned(Record, frozen=True):
    """Any record, of which only the format is read."""

    format: Count = 1


def write(record: Record) -> bytes:
    return msgspec.json.encode(record)


def read(kind: type[R], data: bytes, key: str) -> R:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version == VERSION:
            return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(
            f"The store's object {key!r} is damaged, or not this library's: {error}. Put it back "
            "from a copy, or start a run in a new store from a site's weights."
        ) from None
    raise ValueError(
        f"The store has format {version}, and this demo_optax reads {VERSION}. Upgrade it."
    )
