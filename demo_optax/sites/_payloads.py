"""Payloads on their way to and from the store."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from demo_optax.sites import _blobs, _format, _records
from demo_optax.sites._blobs import Gone, Progress
from demo_optax.sites._format import Farewell, Name, Ticket
from demo_optax.sites._records import Manifest, Offer, Run
from demo_optax.sites._store import Store

# In format 2, an offer and its length come before the payload.
_LENGTH_BYTES = 4


class Parcel(NamedTuple):
    offer: Offer
    payload: bytes


class Sealed(NamedTuple):
    manifest: Manifest
    parcels: list[Parcel]

    @property
    def payloads(self) -> list[bytes]:
        return [parcel.payload for parcel in self.parcels]


class Unsound(Gone):
    """A payload that is there, and cannot be used."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key, self.reason = key, reason

    def __str__(self) -> str:
        return f"{self.key!r} is damaged: {self.reason}"


def upload(
    store: Store, run: Run, ticket: Ticket, parcel: Parcel, is_wanted: Callable[[], bool]
) -> None:
    data, rest = parcel.payload, None
    if run.format > 1:
        offer, rest = _records.write(parcel.offer), ticket.rest
        data = b"".join([len(offer).to_bytes(_LENGTH_BYTES, "little"), offer, data])
    progress = Progress(store, f"Uploading the payload of round {ticket.made}", len(data))
    _blobs.write(store, ticket.key, rest, data, progress, is_wanted)


def _payload_start(first_part: bytes) -> int:
    length = int.from_bytes(first_part[:_LENGTH_BYTES], "little")
    return _LENGTH_BYTES + min(length, _format.LONGEST_RECORD)


def _offer_in(data: bytes, ticket: Ticket) -> Offer:
    try:
        return _records.read(Offer, data[_LENGTH_BYTES : _payload_start(data)], ticket.key)
    except ValueError:
        raise Unsound(ticket.key, "its offer cannot be read") from None


def listed(store: Store, number: int) -> list[Ticket | Farewell]:
    """What a round's folder holds, without stray files."""
    found = (_format.parse_payload_name(path, number) for path in store.listing(f"p/{number}"))
    return [x for x in found if x is not None]


def stored_offers(store: Store, number: int, name: Name) -> Iterator[tuple[Ticket, Offer]]:
    """A name's in a round's folder, each without most of its payload."""
    for ticket in listed(store, number):
        if isinstance(ticket, Ticket) and ticket.sender.name == name:
            with contextlib.suppress(Gone):
                data = _blobs.read_first_part(store, ticket.key, 2 * _format.LONGEST_RECORD)
                progress = Progress(store, "Downloading an offer", size := _payload_start(data))
                data = _blobs.read_rest(store, data, ticket.rest, size, progress)
                yield ticket, _offer_in(data, ticket)


def earlier_offer(store: Store, run: Run, ticket: Ticket) -> Offer | None:
    """That of the same payload, from any life of its sender."""
    stored = stored_offers(store, ticket.made, ticket.sender.name) if run.format > 1 else ()
    return next((offer for other, offer in stored if other.sha256 == ticket.sha256), None)


def download(store: Store, run: Run, ticket: Ticket, size: int) -> Parcel:
    """`size` is the payload's alone."""
    data = _blobs.read_first_part(store, ticket.key, size + _format.LONGEST_RECORD)
    offer, start = Offer(), 0
    if run.format > 1:
        start = _payload_start(data)
        what = f"Downloading {ticket.sender.name}'s payload of round {ticket.made}"
        progress = Progress(store, what, start + size)
        data = _blobs.read_rest(store, data, ticket.rest, start + size, progress)
        offer = _offer_in(data, ticket)
    payload = data[start:]
    if len(payload) != size:
        raise Unsound(ticket.key, f"it has {len(payload):,} bytes in place of {size:,}")
    if _format.digest(payload) != ticket.sha256:
        raise Unsound(ticket.key, "its bytes do not match its digest")
    return Parcel(offer, payload)


class Downloads:
    """Each payload is fetched once, as early as it is known, and held until it lands."""

    def __init__(self, store: Store, run: Run, payload_bytes: Callable[[int], int]) -> None:
        self.store, self.run, self.payload_bytes = store, run, payload_bytes
        self._held: dict[Ticket, Future[Parcel]] = {}

    def hold(self, ticket: Ticket, parcel: Parcel) -> None:
        future: Future[Parcel] = Future()
        future.set_result(parcel)
        self._held[ticket] = future

    def start(self, ticket: Ticket, top_k: int) -> Future[Parcel]:
        if (future := self._held.get(ticket)) is None:
            args = (self.store, self.run, ticket, self.payload_bytes(top_k))
            future = self._held[ticket] = self.store.runtime.spawn(download, *args)
        return future

    def of(self, manifest: Manifest) -> list[Future[Parcel]]:
        return [self.start(e.ticket(manifest.round), manifest.top_k) for e in manifest.entries]

    def sealed(self, manifest: Manifest) -> Sealed:
        try:
            return Sealed(manifest, list(map(self.store.runtime.result, self.of(manifest))))
        finally:
            oldest = manifest.round + 1 - (_format.OLDEST if self.run.format > 1 else 0)
            for ticket in list(self._held):
                counted = manifest.last_seen.get(ticket.sender.name, -1)
                if ticket.made <= counted or ticket.made < oldest:
                    self._held.pop(ticket, None)
