"""Averages across workers, as pure stages between which a driver moves the payloads."""

from demo_optax._layout._shards import Layout, Split
from demo_optax.exchange.protocol import Exchange, Round

# isort: split
from demo_optax.exchange._onebit_errors import OneBitErrors
from demo_optax.exchange.dense import Dense
from demo_optax.exchange.low_rank import LowRank, LowRankState
from demo_optax.exchange.onebit import OneBit
from demo_optax.optimizers._demo_state import ScaleByDemoState
from demo_optax.optimizers.demo import Sparse

__all__ = [
    "Exchange",
    "Layout",
    "Split",
    "Round",
    "Dense",
    "Sparse",
    "OneBit",
    "LowRank",
    "ScaleByDemoState",
    "OneBitErrors",
    "LowRankState",
]
