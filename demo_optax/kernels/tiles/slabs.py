"""Working through a large array a few rows of tiles at a time.

On a CPU an array-sized temporary costs more in page faults than the arithmetic that fills it.
Accelerators prefer few large kernels, and get the whole array at once.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax._base._types import Tree
from demo_optax.kernels.tiles import quantize
from demo_optax.kernels.tiles.tiling import Tiling

_SLAB_ENTRIES = 2**17


def _dispatch(
    tiling: Tiling, whole: Callable[[], Tree], sliced: Callable[[Tiling, int], Tree]
) -> Tree:
    """Calls `sliced(slab's tiling, number of slabs)` where that pays, and `whole()` elsewhere."""
    if tiling.count * tiling.entries <= 4 * _SLAB_ENTRIES:
        return whole()
    rows = tiling.grid[0]
    fitting = max(1, _SLAB_ENTRIES * rows // (tiling.count * tiling.entries))
    height = max(d for d in range(1, fitting + 1) if rows % d == 0)
    slab = dataclasses.replace(tiling, shape=(height * tiling.tile[0], *tiling.padded[1:]))
    return lax.platform_dependent(cpu=lambda: sliced(slab, rows // height), default=whole)


def update(
    fn: Callable[..., tuple[jax.Array, Tree]], tiling: Tiling, tiles: jax.Array, x: jax.Array
) -> tuple[jax.Array, Tree]:
    """`fn(tiles, the tiles of x)`, which returns new tiles, and arrays with a row for each."""

    def sliced(slab: Tiling, count: int) -> tuple[jax.Array, Tree]:
        def in_place(
            tiles: jax.Array, inputs: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, Tree]:
            i, rows = inputs
            new, others = fn(lax.dynamic_index_in_dim(tiles, i, keepdims=False), slab.split(rows))
            return lax.dynamic_update_index_in_dim(tiles, new, i, 0), others

        inputs = (jnp.arange(count), tiling.pad(x).reshape(count, *slab.shape))
        outputs = lax.scan(in_place, tiles.reshape(count, slab.count, -1), inputs, unroll=2)
        return jax.tree.map(lambda x: x.reshape(tiling.count, x.shape[-1]), outputs)

    return _dispatch(tiling, lambda: fn(tiles, tiling.split(x)), sliced)


def assemble(
    fn: Callable[..., jax.Array], tiling: Tiling, inputs: Sequence[jax.Array], sign: bool
) -> jax.Array:
    """The array, or its sign, whose tiles `fn` makes from inputs shaped [workers, count, k]."""

    def whole() -> jax.Array:
        result = tiling.join(fn(*inputs))
        return jnp.sign(result) if sign else result

    def sliced(slab: Tiling, count: int) -> jax.Array:
        def one(inputs: list[jax.Array]) -> jax.Array:
            return slab.join(quantize.sign_code(fn(*inputs)) if sign else fn(*inputs))

        by_slab = [x.reshape(len(x), count, slab.count, -1).swapaxes(0, 1) for x in inputs]
        result = tiling.crop(lax.map(one, by_slab).reshape(tiling.padded))
        return quantize.from_sign_code(result) if sign else result

    return _dispatch(tiling, whole, sliced)
