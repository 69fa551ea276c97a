"""One transformer's `value_and_grad`: as Domino, as plain Megatron, and partitioned by XLA."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.shapes import on_mesh
from demo_optax import nn

# The tile count of each variant. XLA's own gets the same weights and no shard_map.
VARIANTS = {"XLA's partitioning": None, "Megatron": 1, "Domino, 2 tiles": 2, "Domino, 4 tiles": 4}


@dataclasses.dataclass(frozen=True)
class Workload:
    width: int = 2048
    heads: int = 16
    layers: int = 4
    batch: int = 8
    tokens: int = 512
    dtype: str = "bfloat16"

    def model(self, tiles: int | None) -> nn.Transformer:
        sizes = (self.width, 4 * self.width, self.heads, self.layers)
        options = {"is_causal": True, "param_dtype": self.dtype, "rngs": nnx.Rngs(0)}
        return nn.Transformer(*sizes, axis_name="tp", tiles=tiles or 1, **options)

    def step(self, tiles: int | None, mesh: Any) -> tuple[Callable[..., Any], Any, Any]:
        """The function, and its abstract weights and input. A "dp" axis shards the batch."""
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            graph, params = nnx.split(nnx.eval_shape(lambda: self.model(tiles)))

        def loss(params: Any, x: jax.Array) -> jax.Array:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                model = nnx.merge(graph, params)
                return jnp.mean((model(x) if tiles else _automatic(model, x)) ** 2)

        x = jax.ShapeDtypeStruct((self.batch, self.tokens, self.width), self.dtype)
        rows = jax.P("dp") if "dp" in mesh.axis_names else jax.P()
        weights = on_mesh(params, mesh, nnx.get_partition_spec(params))
        return jax.value_and_grad(loss), weights, on_mesh(x, mesh, rows)


def _automatic(model: nn.Transformer, x: jax.Array) -> jax.Array:
    def linear(layer: Any, x: jax.Array) -> jax.Array:
        return x @ layer.kernel[...] + layer.bias[...]

    for norm, layer in zip(model.norms, model.layers, strict=True):
        if isinstance(layer, nn.MLP):
            hidden = jax.nn.gelu(linear(layer.up, norm(x)))
        else:
            qkv = linear(layer.qkv, norm(x)).reshape(*x.shape[:2], model.num_heads, 3, -1)
            hidden = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=3), is_causal=True)
        x += linear(layer.out, hidden.reshape(*x.shape[:2], -1))
    return x
