"""Holding a name: a heartbeat tells a site that is alive from one that was killed."""

import secrets

from demo_optax.sites import _format, _records
from demo_optax.sites._format import Name, Sender
from demo_optax.sites._records import Presence
from demo_optax.sites._runtime import Stopped
from demo_optax.sites._store import Store

# GCS and R2 take one write of a key in a second.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 1.1, 5.0
_SILENT_BEATS = 3
_LONGEST_NOTE = 300


def key(sender: Sender) -> str:
    return f"n/{_format.name_in_key(sender.name)}/{sender.incarnation}"


def newest(store: Store) -> dict[Name, Sender]:
    """The last incarnation of each name that has joined."""
    senders = []
    for path in store.listing("n"):
        text, _, number = path.partition("/")
        name, incarnation = _format.name_from_key(text), _format.number_in_key(number)
        if name and incarnation is not None:
            senders.append(Sender(name, incarnation))
    return {sender.name: sender for sender in sorted(senders)}


def read(store: Store, sender: Sender) -> Presence:
    """A heartbeat that is missing or broken is a dead site's."""
    data = store.get(key(sender), _format.LONGEST_RECORD)
    try:
        return _records.read(Presence, data or b"", key(sender))
    except ValueError:
        return Presence(0, 0, 0.0, True)


def silence(presence: Presence) -> float:
    """The seconds without a beat after which a site is dead."""
    return _SILENT_BEATS * min(presence.period, _LONGEST_PERIOD)


def is_alive(store: Store, sender: Sender) -> bool:
    """No clocks are shared, so this watches the heartbeat."""
    first = now = read(store, sender)
    deadline = store.runtime.now() + silence(first)
    while now == first and not now.left and store.runtime.now() < deadline:
        store.runtime.sleep(silence(first) / 12)
        now = read(store, sender)
    return now != first and not now.left


class Lease:
    """Claims a name, and keeps it until `release`.

    Attributes:
        presence: What the next beat says.
    """

    def __init__(self, store: Store, name: Name, grace: float) -> None:
        self.store, before = store, newest(store).get(name)
        self.sender = Sender(name, before.incarnation + 1 if before else 0)
        period = min(max(grace / 4, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        trained = read(store, before).trained if before else 0
        self.presence = Presence(secrets.randbits(63), 0, float(period), False, trained, trained)
        self._key, claim, self._beats = key(self.sender), _records.write(self.presence), 0
        if (before and is_alive(store, before)) or store.create(self._key, claim, 2**10) != claim:
            raise ValueError(
                f"name {name!r} is in use by a site that is running. Give each site its own name."
            )
        if store.put(self._key, claim, "create"):
            store.delete(self._key)
            raise ValueError(
                f"store {store.label} lets a create-only write replace an object, so sites could "
                "disagree on a round. Use one that honours If-None-Match, as S3, GCS and Azure do."
            )
        store.anchor = self._key
        store.runtime.background(self._beat)

    def say(self, **changes: int | str | None) -> None:
        if isinstance(note := changes.get("note"), str):
            changes["note"] = _records.printable(note)[:_LONGEST_NOTE]
        self.presence = _records.replace(self.presence, **changes)

    def _write(self) -> None:
        self._beats += 1
        beat = _records.replace(self.presence, beats=self._beats)
        self.store.put(self._key, _records.write(beat))

    def _beat(self) -> None:
        successor = key(self.sender._replace(incarnation=self.sender.incarnation + 1))
        while not self.store.has(successor):
            self.store.runtime.sleep(self.presence.period)
            if self.presence.left:
                return
            self._write()
        raise Stopped(
            f"Another job took the name {self.sender.name!r} while this one was silent. End one of "
            "them, or join again under a new name."
        )

    def release(self) -> None:
        self.say(left=True)
        self._write()
