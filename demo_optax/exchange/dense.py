"""The plain average."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _checks
from demo_optax._layout._shards import Layout
from demo_optax.exchange.protocol import Exchange, Leaves, Payload, Round


@dataclasses.dataclass(frozen=True)
class Dense(Exchange):
    """Every entry, in one all-reduce.

    Args:
        dtype: What travels: float32, bfloat16 or float16. A CPU widens bfloat16 to float32 on the
            way, and float16 turns what is below 6e-8 into 0.
    """

    dtype: jax.typing.DTypeLike = "float32"

    moves = ("sum",)
    stored_as = ("Dense", ("dtype",))

    def __post_init__(self) -> None:
        _checks.wire_dtype("dtype", self.dtype)

    def init(self, params: Leaves, layout: Layout) -> optax.EmptyState:
        return optax.EmptyState()

    def send(
        self, tree: Leaves, state: optax.EmptyState, layout: Layout, round: Round
    ) -> tuple[Leaves, optax.EmptyState]:
        return optax.tree.cast(tree, self.dtype), state

    def receive(
        self, inbox: Payload, state: optax.EmptyState, layout: Layout, round: Round
    ) -> tuple[Leaves, optax.EmptyState]:
        return [total.astype(jnp.float32) / round.weights.sum() for total in inbox], state
