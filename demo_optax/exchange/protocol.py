"""What an exchange is."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax

from demo_optax._shards import Layout

Move = Literal["gather", "scatter", "sum"]
Leaves = list[jax.Array]


class Round(NamedTuple):
    """What an exchange knows only while it runs.

    Attributes:
        position: This worker's index.
        weights: Each worker's weight in the mean, from 0 to 1. They are not all 0.
    """

    position: jax.Array
    weights: jax.Array


class Exchange(Protocol):
    """A way to average arrays over workers, with no collective of its own.

    The stages see one device's shard of each leaf, in float32, as a list. In a state, a list
    likewise has an array or None for each leaf. The driver stores it as a tree like the parameters,
    split as they are along its leading dimensions. The rest of a state must be the same on all of a
    worker's devices: see `Split.total`. From one stage to the next, a state may be anything.

    A payload is any tree of arrays, and travels in one collective. Its move decides the inbox:

    | Move | Each array of the inbox |
    |---|---|
    | `"gather"` | Has a new leading axis, over the senders. |
    | `"scatter"` | Has a row for each worker, as the payload must: row j goes to worker j. |
    | `"sum"` | Is the sum over the workers, each times its weight. |

    The payload of a worker with a weight of 0 arrives as zeros. If an exchange holds arrays, such
    as those of `optax.inject_hyperparams`, register it as a pytree.
    """

    @property
    def moves(self) -> Sequence[Move]:
        """How each payload travels, in turn."""

    def init(self, params: Leaves, layout: Layout) -> Any:
        """The state, from the parameters' shapes."""

    def send(self, tree: Leaves, state: Any, layout: Layout, round: Round) -> tuple[Any, Any]:
        """The first payload, and the state."""

    def relay(
        self, i: int, inbox: Any, state: Any, layout: Layout, round: Round
    ) -> tuple[Any, Any]:
        """The payload that follows move `i`, and the state. One move alone needs no `relay`."""
        raise TypeError(f"{type(self).__name__} has several moves, and so needs a relay method.")

    def receive(self, inbox: Any, state: Any, layout: Layout, round: Round) -> tuple[Leaves, Any]:
        """The mean, which must be the same on all workers, and the state."""
