"""Domino proper: micro-batches that stay apart through all layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax import _axis
from demo_optax.domino import _common


class Sublayer(NamedTuple):
    """One all-reduce's worth of a model: `after(x, lax.psum(local(before(x)), axis_name))`.

    Attributes:
        before: Replicated work on the input, such as the norm.
        local: This device's work, up to the unreduced output.
        after: From the input and the reduced output to the next input: bias, dropout, residual.
    """

    before: Callable[[Any], Any]
    local: Callable[[Any], Any]
    after: Callable[[Any, Any], Any]


def _split(x: Any, micro_batches: int) -> list[Any]:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(x)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"x has leaves of shapes {shapes}. Give each the same leading batch axis.")
    what = f"examples of x, whose local shapes are {shapes}"
    _common.check_tiles("micro_batches", micro_batches, shapes[0][0], what)
    # Taking every n-th example moves no data if another mesh axis shards the batch.
    dealt = jax.tree.map(lambda leaf: leaf.reshape(-1, micro_batches, *leaf.shape[1:]), x)
    return [jax.tree.map(lambda leaf, i=i: leaf[:, i], dealt) for i in range(micro_batches)]


def _join(*parts: jax.Array) -> jax.Array:
    return jnp.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])


def pipeline(
    sublayers: Sequence[Sublayer | tuple[Callable[..., Any], ...]],
    x: Any,
    *,
    axis_name: str,
    micro_batches: int = 2,
) -> Any:
    """Applies the sublayers in turn, with each all-reduce behind another micro-batch's matmuls.

    Autodiff mirrors the pipeline, so the backward pass overlaps too. If the `shard_map` is also
    manual over a data axis, cast the weights to varying over it first: otherwise each micro-batch
    reduces their gradients on its own.

    Args:
        sublayers: `Sublayer`s, or tuples of their three functions. They must treat the examples
            independently.
        x: The input, the same on all devices: an array, or a tree of arrays with the same leading
            batch axis. Masks and per-example random keys travel in it.
        axis_name: The tensor-parallel axis.
        micro_batches: Into how many parts the batch is cut. One is plain Megatron.

    Returns:
        The last sublayer's output for the whole batch.
    """
    _axis.size(axis_name)
    layers = [Sublayer(*sublayer) for sublayer in sublayers]
    tiles = _split(x, micro_batches)

    def enter(layer: Sublayer, tile: Any) -> Any:
        # This cast is the backward pass's all-reduce, so it belongs beside the forward one.
        return _axis.vary(layer.before(tile), axis_name)

    if micro_batches == 1 or not layers:
        for layer in layers:
            x = layer.after(x, lax.psum(layer.local(enter(layer, x)), axis_name))
        return x

    def finish(slot: int, partial: Any) -> Any:
        depth, i = divmod(slot, micro_batches)
        tiles[i] = layers[depth].after(tiles[i], lax.psum(partial, axis_name))
        return tiles[i]

    # Slot s is micro-batch s % n of sublayer s // n. While it computes, slot s - 1 communicates.
    slots = len(layers) * micro_batches
    inputs, partial = enter(layers[0], tiles[0]), None
    for slot in range(slots):
        finished = finish(slot - 1, partial) if slot else ()
        partial = layers[slot // micro_batches].local(inputs)
        depth, i = divmod(slot + 1, micro_batches)
        inputs = enter(layers[depth], tiles[i]) if slot + 1 < slots else ()
        partial, inputs = _common.fence((partial, inputs), after=finished)
    finish(slots - 1, partial)
    return jax.tree.map(_join, *tiles)
