"""What sites have measured on the shared weights, under the rounds that those weights hold.

The rounds go on counting through a rewind, so each number stands for one set of weights for good.
"""

import collections
from collections.abc import Iterable

from demo_optax.sites.store import keys, records
from demo_optax.sites.store.errors import BadObject
from demo_optax.sites.store.records import Evaluation
from demo_optax.sites.store.store import Store


def write(store: Store, rounds: int, evaluation: Evaluation) -> None:
    """Replaces any that the site has made of the same weights."""
    store.put(keys.evaluation(rounds, evaluation.site), records.encode(store.marked(evaluation)))


def keys_by_rounds(store: Store) -> dict[int, list[str]]:
    """The keys of all evaluations, oldest first."""
    found = collections.defaultdict(list)
    for key in sorted(filter(keys.is_ours, store.listing(keys.EVALUATIONS))):
        found[int(key.split("/")[1])].append(key)
    return dict(sorted(found.items()))


def read(store: Store, wanted: Iterable[str]) -> list[Evaluation]:
    """The run does not depend on them, so one that is damaged or another run's is passed over."""

    def read_one(key: str) -> Evaluation | None:
        try:
            return store.read(Evaluation, key)
        except BadObject:
            return None

    return [x for x in store.runtime.each(read_one, list(wanted)) if x is not None]
