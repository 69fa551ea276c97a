"""The plain average."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from demo_optax import _checks
from demo_optax._shards import Layout
from demo_optax.exchange.protocol import Exchange, Leaves, Round


@dataclasses.dataclass(frozen=True)
class Dense(Exchange):
    """Every entry, in one all-reduce.

    Args:
        dtype: What travels: float32, bfloat16 or float16. A CPU widens bfloat16 to float32 on the
            way, and float16 turns what is below 6e-8 into 0.
    """

    dtype: jax.typing.DTypeLike = "float32"

    moves = ("sum",)

    def __post_init__(self) -> None:
        _checks.wire_dtype("dtype", self.dtype)

    def init(self, params: Leaves, layout: Layout) -> optax.EmptyState:
        return optax.EmptyState()

    def send(self, tree: Leaves, state: Any, layout: Layout, round: Round) -> tuple[Leaves, Any]:
        return optax.tree.cast(tree, self.dtype), state

    def receive(self, inbox: Any, state: Any, layout: Layout, round: Round) -> tuple[Leaves, Any]:
        return [total.astype(jnp.float32) / round.weights.sum() for total in inbox], state
