"""The DCT coefficients of a stack of matrices, a few rows of tiles at a time.

So the temporaries do not grow with the stack. If it is stored in shards, each device works on its
own, and the tiles are still those of the whole matrices.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax._base import _compat
from demo_optax._base._types import Shape, Tree
from demo_optax._layout import _shards
from demo_optax._layout._shards import DimAxes
from demo_optax.kernels import fusion, packing
from demo_optax.kernels.tiles import bases, coefficients, quantize, topk
from demo_optax.kernels.tiles.coefficients import Code
from demo_optax.kernels.tiles.tiling import Tiling

ENTRIES_AT_ONCE = 2**22


def choose(x: jax.Array, tiling: Tiling, code: Code, stored: DimAxes) -> tuple[jax.Array, ...]:
    """The codes of the indices that each tile keeps, and the values there, as [*grid, k]."""
    grid = _even_grid(tiling, stored)

    def some(strips: jax.Array) -> tuple[jax.Array, ...]:
        tiles = dataclasses.replace(tiling, shape=strips.shape).split(strips)
        indices, values = code.choose(bases.forward(tiles, _basis(tiling)))
        indices = indices.astype(packing.narrowest(code.widths[0]))
        return tuple(y.reshape(len(strips), -1, code.k) for y in (indices, values))

    def on_device(x: jax.Array) -> tuple[jax.Array, ...]:
        strips = x.reshape(-1, tiling.tile[1], x.shape[2])
        chosen = _in_turn(some, [strips], strips[0].size)
        return tuple(y.reshape(len(x), -1, *y.shape[1:]) for y in chosen)

    padded = _pad(x, [tiles * side for tiles, side in zip(grid, tiling.tile, strict=True)])
    chosen = _per_shard(on_device, [stored], stored)(padded)
    return tuple(y[tuple(map(slice, tiling.grid))] for y in chosen)


def mean(
    indices: jax.Array,
    signs: jax.Array,
    scales: jax.Array,
    weights: jax.Array,
    tiling: Tiling,
    code: Code,
    stored: DimAxes,
) -> jax.Array:
    """The matrices, from [senders, *grid, k] indices and signs and [senders, count] scales."""
    grid = _even_grid(tiling, stored)
    (_, height, width) = tiling.tile

    def on_device(*arrays: jax.Array) -> jax.Array:
        indices, signs, scales, weights = arrays
        senders, count, rows, columns, k = indices.shape

        def some(indices: jax.Array, signs: jax.Array, scales: jax.Array) -> jax.Array:
            values = code.unless_skipped(
                indices, quantize.decode(signs, scales[..., None, None], 1)
            )
            kept = [
                y.swapaxes(0, 1).reshape(senders, -1, k) for y in (code.indices(indices), values)
            ]
            own = dataclasses.replace(tiling, shape=(len(signs), height, columns * width))
            return coefficients.mean(*fusion.unfused(kept), weights, _basis(tiling), own)

        codes = [y.reshape(senders, -1, columns, k) for y in (indices, signs)]
        by_strip = [y.swapaxes(0, 1) for y in (*codes, jnp.repeat(scales, rows, axis=1))]
        # Many senders' codes outweigh the strip itself.
        entries = columns * max(tiling.entries, senders * k)
        return _in_turn(some, by_strip, entries).reshape(count, rows * height, columns * width)

    senders = len(weights)
    codes = [_pad(y, (senders, *grid, code.k)) for y in (indices, signs)]
    axes = [((), *stored), ((), *stored), ((), *stored[:1]), ()]
    run = _per_shard(on_device, axes, stored)
    return tiling.crop(run(*codes, _pad(scales, (senders, grid[0])), weights))


def signed_sums(
    x: jax.Array, indices: jax.Array, signs: jax.Array, tiling: Tiling, code: Code, stored: DimAxes
) -> jax.Array:
    """[senders, count] sums of each matrix's coefficients at a sender's indices, with its signs."""
    grid = _even_grid(tiling, stored)
    senders = len(indices)

    def some(strips: jax.Array, indices: jax.Array, signs: jax.Array) -> jax.Array:
        tiles = dataclasses.replace(tiling, shape=strips.shape).split(strips)
        places = code.indices(indices).reshape(len(tiles), -1)
        values = topk.take(bases.forward(tiles, _basis(tiling)), places).reshape(indices.shape)
        return code.unless_skipped(indices, jnp.where(signs > 0, values, -values)).sum(axis=-1)

    def on_device(x: jax.Array, indices: jax.Array, signs: jax.Array) -> jax.Array:
        strips = x.reshape(-1, tiling.tile[1], x.shape[2])
        (_, count, rows, columns, k) = signs.shape
        codes = [jnp.moveaxis(y, 0, 3).reshape(-1, columns, senders, k) for y in (indices, signs)]
        entries = columns * max(tiling.entries, senders * k)
        return _in_turn(some, [strips, *codes], entries).reshape(count, rows, columns, senders)

    padded = _pad(x, [tiles * side for tiles, side in zip(grid, tiling.tile, strict=True)])
    codes = [_pad(y, (senders, *grid, code.k)) for y in (indices, signs)]
    run = _per_shard(on_device, [stored, ((), *stored), ((), *stored)], stored)
    return run(padded, *codes).sum(axis=(1, 2)).T[:, : tiling.grid[0]]


def _basis(tiling: Tiling) -> bases.Basis:
    return [bases.dct(side) for side in tiling.sides] or None


def _even_grid(tiling: Tiling, stored: DimAxes) -> Shape:
    """With tiles of zeros at its ends, so that each device gets whole tiles."""
    if not any(stored):
        return tiling.grid
    sizes = jax.sharding.get_abstract_mesh().shape
    pieces = (math.prod(sizes[name] for name in names) for names in stored)
    return tuple(tiles + -tiles % n for tiles, n in zip(tiling.grid, pieces, strict=True))


def _pad(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    extra = [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == tuple(shape) else jnp.pad(x, extra)


def _per_shard(
    fn: Callable[..., Tree], inputs: Sequence[DimAxes], result: DimAxes
) -> Callable[..., Tree]:
    """Runs `fn` on each device's shard, if the result is split."""
    if not any(result):
        return fn
    names = set(jax.sharding.get_abstract_mesh().axis_names)
    specs = tuple(map(_shards.spec, inputs))
    return _compat.shard_map(fn, in_specs=specs, out_specs=_shards.spec(result), axis_names=names)


def rows_at_once(rows: int, entries: int, limit: int) -> int:
    """The most rows of that many entries that divide `rows` and fit the limit, and at least 1."""
    fitting = max(1, min(rows, limit // entries))
    return max(n for n in range(1, fitting + 1) if rows % n == 0)


def _in_turn(fn: Callable[..., Tree], arrays: Sequence[jax.Array], entries: int) -> Tree:
    """`fn` of arrays with a row for each strip of that many entries."""
    strips = len(arrays[0])
    size = rows_at_once(strips, entries, ENTRIES_AT_ONCE)
    if size >= strips:
        return fn(*arrays)
    results = lax.map(lambda xs: fn(*xs), [x.reshape(-1, size, *x.shape[1:]) for x in arrays])
    return jax.tree.map(lambda y: y.reshape(strips, *y.shape[2:]), results)
