"""Holding a name: a heartbeat tells a site that is alive from one that was killed."""

import secrets

import msgspec

from demo_optax.sites import _format
from demo_optax.sites._format import Name, Presence, Sender
from demo_optax.sites._store import Store

_LONGEST_PERIOD = 5.0
_SILENT_BEATS = 3


def _key(sender: Sender) -> str:
    return f"n/{_format.name_in_key(sender.name)}/{sender.incarnation}"


def newest(store: Store) -> dict[Name, Sender]:
    """The last incarnation of each name that has joined."""
    senders = []
    for path in store.sizes("n"):
        text, _, number = path.partition("/")
        name, incarnation = _format.name_from_key(text), _format.number_in_key(number)
        if name and incarnation is not None:
            senders.append(Sender(name, incarnation))
    return {sender.name: sender for sender in sorted(senders)}


def read(store: Store, sender: Sender) -> Presence:
    data = store.get(_key(sender), _format.LONGEST_RECORD)
    return _format.read(Presence, data or b"", _key(sender))


def _is_alive(store: Store, sender: Sender) -> bool:
    """No clocks are shared, so this watches the heartbeat."""
    first = now = read(store, sender)
    period = min(first.period, _LONGEST_PERIOD)
    deadline = store.runtime.now() + _SILENT_BEATS * period
    while now == first and not now.left and store.runtime.now() < deadline:
        store.runtime.sleep(period / 4)
        now = read(store, sender)
    return now != first and not now.left


class Lease:
    """Claims a name, and keeps it until `release`."""

    def __init__(self, store: Store, name: Name, grace: float) -> None:
        self.store, before = store, newest(store).get(name)
        self.sender = Sender(name, before.incarnation + 1 if before else 0)
        period = min(max(grace / 4, 0.25), _LONGEST_PERIOD)
        self._presence = Presence(secrets.randbits(63), 0, float(period), False)
        key, claim = _key(self.sender), _format.write(self._presence)
        if (before and _is_alive(store, before)) or store.create(key, claim, 2**10) != claim:
            raise ValueError(
                f"name {name!r} is in use by a site that is running. Give each site its own name."
            )
        if store.put(key, claim, "create"):
            store.delete(key)
            raise ValueError(
                f"store {store.objects} lets a create-only write replace an object, so sites could "
                "disagree on a round. Use one that honours If-None-Match, as S3, GCS and Azure do."
            )
        store.anchor, self._released = key, False
        store.runtime.spawn(self._beat)

    def _write(self) -> None:
        beats = self._presence.beats + 1
        self._presence = msgspec.structs.replace(self._presence, beats=beats, left=self._released)
        self.store.put(_key(self.sender), _format.write(self._presence))

    def _beat(self) -> None:
        successor = _key(self.sender._replace(incarnation=self.sender.incarnation + 1))
        while not self.store.has(successor):
            self.store.runtime.sleep(self._presence.period)
            self._write()
        self.store.runtime.stop(
            f"Another job took the name {self.sender.name!r} while this one was silent. End one of "
            "them, or join again under a new name."
        )

    def release(self) -> None:
        self._released = True
        self._write()
