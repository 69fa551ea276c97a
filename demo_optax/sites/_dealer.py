"""Dealing examples, so that no two sites train on the same one.

A site claims blocks of indices, each by creating the next record in `t/`. Before that it notes in
`b/` where it will try, so that its next life finds the same block.
"""

import collections
import threading
from concurrent.futures import Future

import numpy as np

from demo_optax.sites import _format, _history, _payloads, _records
from demo_optax.sites._follower import Lead
from demo_optax.sites._format import Name
from demo_optax.sites._records import Claim, Intent, Place, Standing
from demo_optax.sites._store import Store

TAKES_A_BLOCK = 64
# A life that died between its intent and its claim leaves a search that would never end.
_LONGEST_SEARCH = 512
_LONGEST_RECORD = 2**10


def last_place(store: Store, name: Name) -> Place:
    """That of the name's last payload, whether it has counted or may yet."""
    if (run := _history.read_run(store)) is None:
        return 0, 0
    _history.require_format_2(store, run, "deal examples")
    last = _history.latest(store, run)
    offered = (offer.place for _, offer in _payloads.stored_offers(store, last.round + 1, name))
    return max([last.sites.get(name, Standing()).place, *offered])


class Dealer:
    """Only a job's first process has a `store`.

    Attributes:
        place: That of the last example trained on, or (0, 0) before any was taken.
    """

    def __init__(self, store: Store, name: Name, lead: Lead) -> None:
        self.store, self.name, self.lead = store, name, lead
        self.place: Place = (0, 0)
        self._cursor: Place | None = None
        self._blocks: dict[int, Claim] = {}
        self._ahead: tuple[int, Future[Claim]] | None = None
        # The sizes of the takes that have not been trained on.
        self._untrained: collections.deque[int] = collections.deque()
        self._claims_known, self._lock = 0, threading.Lock()

    def take(self, count: int) -> np.ndarray:
        with self._lock:
            if self._cursor is None:
                self.place = self._cursor = self.lead(lambda: last_place(self.store, self.name))
            (number, used), parts, left = self._cursor, [], count
            while left:
                if number not in self._blocks:
                    self._blocks[number] = self.lead(lambda: self._next(number, count))  # noqa: B023
                block = self._blocks[number]
                parts.append(
                    np.arange(block.start + used, min(block.start + used + left, block.end))
                )
                used, left = used + len(parts[-1]), left - len(parts[-1])
                if left:
                    number, used = number + 1, 0
            self._cursor = number, used
            self._untrained.append(count)
        return np.concatenate(parts)

    def trained(self, examples: int | None) -> None:
        """On that many of the examples taken, or else on the oldest take."""
        left = self._untrained[0] if examples is None and self._untrained else examples
        while left and self._untrained:
            count = min(left, self._untrained[0])
            self._untrained[0], left = self._untrained[0] - count, left - count
            if not self._untrained[0]:
                self._untrained.popleft()
            number, used = self.place[0], self.place[1] + count
            while used > (size := self._blocks[number].end - self._blocks[number].start):
                del self._blocks[number]
                number, used = number + 1, used - size
            self.place = number, used

    def _next(self, number: int, count: int) -> Claim:
        """That block, while the one after it is claimed in the background."""
        runtime, size = self.store.runtime, TAKES_A_BLOCK * count
        ahead = self._ahead[1] if self._ahead and self._ahead[0] == number else None
        block = runtime.result(ahead) if ahead else self._claim(number, size)
        self._ahead = number + 1, runtime.spawn(self._claim, number + 1, size)
        return block

    def _claim(self, block: int, size: int) -> Claim:
        store, key = self.store, f"b/{_format.name_in_key(self.name)}/{block}"
        store.wait_until_there()
        if (data := store.get(key, _LONGEST_RECORD)) is None:
            intent = Intent(store.count("t", self._claims_known))
            data = store.create(key, _records.write(intent), _LONGEST_RECORD)
        number = _records.read(Intent, data, key).first
        while True:
            start = self._read(number - 1).end if number else 0
            for _ in range(_LONGEST_SEARCH):
                key, ours = f"t/{number}", Claim(self.name, block, start, start + size)
                data = store.create(key, _records.write(ours), _LONGEST_RECORD)
                won = _records.read(Claim, data, key)
                self._claims_known, number, start = number + 1, number + 1, won.end
                if (won.owner, won.block) == (self.name, block):
                    return won
            number = store.count("t", number)

    def _read(self, number: int) -> Claim:
        key = f"t/{number}"
        return _records.read(Claim, self.store.get(key, _LONGEST_RECORD) or b"", key)
