"""Tensor-parallel Flax NNX layers over `demo_optax.domino`. They need the `nn` extra.

Create and call them under `jax.set_mesh`, with plain `jit`. Their parameters are whole arrays,
sharded over `axis_name`, and do not depend on the tile count.
Unless they take a `dtype`, they compute in their input's.
"""

from demo_optax.nn._linear import ColumnParallelLinear, RowParallelLinear
from demo_optax.nn._llama import Llama, causal_attention
from demo_optax.nn._transformer import MLP, Attention, Transformer

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "MLP",
    "Attention",
    "Transformer",
    "Llama",
    "causal_attention",
]
