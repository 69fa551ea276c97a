"""Seeded property tests of the array maths."""

import jax
import numpy as np
import pytest

from demo_optax.kernels import packing
from demo_optax.kernels.tiles import tiling, topk


def test_packed_fields_come_back():
    rng = np.random.default_rng(0)
    widths = [0, 1, 1, 5, 12, 12, 16, 32]
    shapes = [(rng.integers(0, 6), rng.integers(1, 9)) for _ in widths]
    fields = [
        rng.integers(2**w, size=s, dtype=np.uint32) for w, s in zip(widths, shapes, strict=True)
    ]
    packed = jax.jit(lambda fields: packing.pack_fields(fields, widths))(fields)
    unpacked = jax.jit(lambda packed: packing.unpack_fields(packed[None], shapes, widths))(packed)
    for field, result in zip(fields, unpacked, strict=True):
        np.testing.assert_array_equal(result[0], field)


@pytest.mark.parametrize("entries, k", [(4096, 8), (4096, 32), (1000, 3), (97, 2), (6, 6)])
def test_top_k_is_exact_with_ties_and_clusters(entries, k):
    tiles = np.random.default_rng(0).standard_normal((5, entries), np.float32)
    tiles[0] = 0
    tiles[1] = np.round(tiles[1])
    tiles[2, :k] *= 100
    tiles[3, :: max(1, entries // k)] *= 100
    indices = np.asarray(jax.jit(topk.largest, static_argnums=1)(tiles, k))
    assert all(len(set(row)) == k for row in indices)
    kept = np.sort(np.abs(np.take_along_axis(tiles, indices, axis=1)))
    np.testing.assert_array_equal(kept, np.sort(np.abs(tiles))[:, -k:])


def test_large_leaves_of_any_shape_get_tiles_of_about_the_square():
    rng = np.random.default_rng(0)
    shapes = [tuple(int(2**x) for x in rng.uniform(0, 12, rng.integers(2, 5))) for _ in range(3000)]
    for shape in filter(lambda shape: np.prod(shape) >= 2**16, shapes):
        chosen = tiling.choose(shape, shape, 64)
        assert chosen.count * 4096 <= 1.5 * np.prod(shape), chosen
        assert np.prod(chosen.sides) == chosen.entries <= 2 * 4096, chosen
        assert np.prod(chosen.padded) <= 1.5 * np.prod(shape), chosen
