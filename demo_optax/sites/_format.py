"""The stored format's keys and payloads. `_records` has the rest. See docs/stores.md.

Keys are only ever built from checked fields.
"""

import hashlib
import re
import struct
from typing import Annotated, NamedTuple

from msgspec import Meta

VERSION = 2
MOST_SITES = 256
LONGEST_NAME = 64
LONGEST_RECORD = 2**24
# The most rounds by which a payload may be late, from format 2 on.
OLDEST = 8

Name = str
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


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


# The last parts of a farewell's key. A site that says `DONE` had finished its loop.
LEFT, DONE = "left", "done"


class Ticket(NamedTuple):
    """Where a payload lies. `made` is the number of rounds that its sender had applied."""

    sender: Sender
    sha256: Digest
    made: int

    @property
    def key(self) -> str:
        return self.sender.key(self.made, self.sha256)

    @property
    def rest(self) -> str:
        """Its other parts lie apart, so that a round's listing stays short."""
        return "d" + self.key.removeprefix("p")

    def key_in(self, round: int) -> str:
        """In a later round, an empty object offers it again."""
        late = self.sender.key(round, f"{self.sha256}.{self.made}")
        return self.key if round == self.made else late


class Farewell(NamedTuple):
    sender: Sender
    word: str


def parse_payload_name(text: str, round: int) -> Ticket | Farewell | None:
    """Of an object in a round's folder. None for a stray file."""
    match = re.fullmatch(rf"(\w+)\.(\d+)\.(?:([0-9a-f]{{64}})(?:\.(\d+))?|({LEFT}|{DONE}))", text)
    if not match:
        return None
    name, incarnation = name_from_key(match[1]), number_in_key(match[2])
    made = number_in_key(match[4] or str(round))
    if name is None or incarnation is None or made is None:
        return None
    sender = Sender(name, incarnation)
    return Farewell(sender, match[5]) if match[5] else Ticket(sender, match[3], made)


class Header(NamedTuple):
    """What precedes a payload's arrays.

    Attributes:
        round: The number of rounds that its sender had applied.
        steps: The local steps that it brings.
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
