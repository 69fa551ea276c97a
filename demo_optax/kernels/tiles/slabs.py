"""Working through a large array a few rows of tiles at a time.

On a CPU an array-sized temporary costs more in page faults than the arithmetic that fills it, so a
slab fits the cache. Accelerators prefer few large kernels, and take slabs only to save memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from demo_optax.kernels.tiles.tiling import Tiling

Arrays = Sequence[jax.Array]

CPU_ENTRIES = 2**17
# A loop over fewer slabs than this saves a CPU nothing.
_FEWEST_CPU_SLABS = 4


def rows_at_once(rows: int, entries: int, limit: int) -> int:
    """Returns the most rows of that many entries that divide `rows` and fit the limit, or 1."""
    fitting = max(1, min(rows, limit // entries))
    return max(n for n in range(1, fitting + 1) if rows % n == 0)


def apply(
    fn: Callable[..., Arrays],
    tiling: Tiling,
    arrays: Arrays,
    accelerator_entries: int | None,
    tile_entries: int = 0,
    in_place: bool = False,
) -> Arrays:
    """Returns `fn(tiling, *arrays)`, computed on one slab after another where that pays.

    Args:
        fn: Gets a slab's tiling and its part of each array, and returns that slab's results.
        tiling: It has no padding.
        arrays: The leading axis of each array and of each result follows the rows of tiles.
        accelerator_entries: About how many entries an accelerator takes at once, or None for all.
        tile_entries: What a tile counts as, if the temporaries of `fn` outweigh its own entries.
        in_place: Whether the first result replaces the first array, and so can overwrite it.
    """
    rows = tiling.grid[0]
    entries = tiling.count * max(tiling.entries, tile_entries)

    def run(height: int) -> Arrays:
        slabs = rows // height
        if slabs == 1:
            return fn(tiling, *arrays)
        slab = dataclasses.replace(tiling, shape=(tiling.shape[0] // slabs, *tiling.shape[1:]))
        parts = [x.reshape(slabs, len(x) // slabs, *x.shape[1:]) for x in arrays]
        loop = _loop_in_place if in_place else _loop
        return [lax.collapse(y, 0, 2) for y in loop(functools.partial(fn, slab), parts)]

    if entries <= _FEWEST_CPU_SLABS * CPU_ENTRIES:
        return run(rows)
    on_a_cpu = rows_at_once(rows, entries // rows, CPU_ENTRIES)
    elsewhere = _accelerator_rows(rows, entries // rows, accelerator_entries)
    return lax.platform_dependent(
        cpu=lambda: list(run(on_a_cpu)), default=lambda: list(run(elsewhere))
    )


def _accelerator_rows(rows: int, entries: int, limit: int | None) -> int:
    """Returns a slab's rows. It takes up to twice the limit rather than be under a quarter."""
    if limit is None:
        return rows
    fitting = rows_at_once(rows, entries, limit)
    return fitting if 4 * fitting * entries >= limit else rows_at_once(rows, entries, 2 * limit)


def _loop(fn: Callable[..., Arrays], parts: Arrays) -> Arrays:
    return lax.map(lambda own: fn(*own), parts)


def _loop_in_place(fn: Callable[..., Arrays], parts: Arrays) -> Arrays:
    def step(whole: jax.Array, inputs: Arrays) -> tuple[jax.Array, Arrays]:
        i, *own = inputs
        new, *others = fn(lax.dynamic_index_in_dim(whole, i, keepdims=False), *own)
        return lax.dynamic_update_index_in_dim(whole, new, i, 0), others

    first, *rest = parts
    first, others = lax.scan(step, first, (jnp.arange(len(first)), *rest), unroll=2)
    return [first, *others]
