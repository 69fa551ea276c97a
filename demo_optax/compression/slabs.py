"""Working through a large leaf a few rows of tiles at a time.

On a CPU a leaf-sized temporary costs more in page faults than the arithmetic that fills it.
Accelerators prefer few large kernels, and get the whole leaf at once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import lax

from demo_optax.compression.tiling import Tiling

_SLAB_ENTRIES = 2**17


def dispatch(tiling: Tiling, whole: Callable[[], Any], sliced: Callable[[Tiling, int], Any]) -> Any:
    """Calls `sliced(slab's tiling, number of slabs)` where that pays, and `whole()` elsewhere."""
    if tiling.count * tiling.entries <= 4 * _SLAB_ENTRIES:
        return whole()
    rows = tiling.grid[0]
    fitting = max(1, _SLAB_ENTRIES * rows // (tiling.count * tiling.entries))
    height = max(d for d in range(1, fitting + 1) if rows % d == 0)
    slab = dataclasses.replace(tiling, shape=(height * tiling.tile[0], *tiling.padded[1:]))
    return lax.platform_dependent(cpu=lambda: sliced(slab, rows // height), default=whole)
