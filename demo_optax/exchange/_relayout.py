"""Moving error buffers out of one layout and into another, on the host."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from demo_optax._base import _trees
from demo_optax._base._types import Json, PyTree
from demo_optax.exchange import _buffers
from demo_optax.kernels.tiles import bases
from demo_optax.kernels.tiles.tiling import Tiling


def check_shapes(
    field: str, tree: PyTree, before: Sequence[Sequence[int]], after: Sequence[Sequence[int]]
) -> None:
    """Refuses a saved state whose parameters, which are the leaves of `tree`, had other shapes."""
    for (path, _), old, new in zip(jax.tree.leaves_with_path(tree), before, after, strict=True):
        if tuple(old) != tuple(new):
            name = "/".join((field, *_trees.names(path)))
            raise ValueError(f"{name} is for a parameter of shape {tuple(old)}, not {tuple(new)}")


def _block(piece: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    return (*(slice(i * size, (i + 1) * size) for i, size in zip(piece, shape, strict=True)), ...)


def _tiles(leaf: Sequence[Json], domain: str) -> tuple[tuple[int, ...], Tiling, bases.Basis]:
    pieces, *tiling = map(tuple, leaf)
    (basis,) = bases.make(domain, [tiling[2]], 0, jnp.int32(0))
    return pieces, Tiling(*tiling), basis


def demo_shape(leaf: Sequence[Json]) -> tuple[int, ...]:
    """The parameter's shape, from its entry in DeMo's layout."""
    return tuple(pieces * size for pieces, size in zip(leaf[0], leaf[1], strict=True))


def demo_to_dense(residual: np.ndarray, leaf: Sequence[Json], domain: str) -> np.ndarray:
    """A stored residual in the shape of its parameter."""
    pieces, tiling, basis = _tiles(leaf, domain)
    dense = np.zeros(demo_shape(leaf), np.float32)
    for piece in np.ndindex(pieces) if dense.size else ():
        tiles = jnp.asarray(residual[_block(piece, tiling.grid)]).reshape(tiling.count, -1)
        dense[_block(piece, tiling.shape)] = tiling.join(bases.inverse(tiles, basis))
    return dense


def demo_from_dense(dense: np.ndarray, leaf: Sequence[Json], domain: str) -> np.ndarray:
    """The inverse of `demo_to_dense`."""
    pieces, tiling, basis = _tiles(leaf, domain)
    grid = [count * size for count, size in zip(pieces, tiling.grid, strict=True)]
    residual = np.zeros((*grid, tiling.entries), np.float32)
    for piece in np.ndindex(pieces) if dense.size else ():
        tiles = bases.forward(tiling.split(jnp.asarray(dense[_block(piece, tiling.shape)])), basis)
        residual[_block(piece, tiling.grid)] = tiles.reshape(*tiling.grid, -1)
    return residual


def _devices(leaves: Sequence[Json], mesh: dict[str, int]) -> Iterator[list[tuple[int, ...]]]:
    """For each distinct device of a worker, which shard of each leaf it holds."""
    names: list[str] = sum(leaves[0][2], [])

    def index(position: dict[str, int], axes: list[str]) -> int:
        return sum(
            position[a] * math.prod(map(mesh.__getitem__, axes[i + 1 :]))
            for i, a in enumerate(axes)
        )

    for coordinates in np.ndindex(*(mesh[name] for name in names)):
        position = dict(zip(names, coordinates, strict=True))
        yield [tuple(index(position, axes) for axes in leaf[2]) for leaf in leaves]


def onebit_owed(
    worker: list[np.ndarray], server: list[np.ndarray], scales: list[np.ndarray], layout: Json
) -> list[np.ndarray]:
    """What the mean is still owed: the mean worker error plus the servers' errors.

    The arrays have a leading worker axis.
    """
    owed = [
        np.array(_buffers.worker_error(*pair).mean(axis=0))
        for pair in zip(worker, scales, strict=True)
    ]
    errors = [_buffers.server_error(*pair) for pair in zip(server, scales, strict=True)]
    for members in layout["buffers"]:
        leaves = [layout["leaves"][i] for i in members]
        shapes = [tuple(np.floor_divide(shape, pieces).astype(int)) for shape, pieces, _ in leaves]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        length = _buffers.segment_length(ends[-1], layout["workers"])
        for pieces in _devices(leaves, layout["mesh"]):
            segments = np.hstack([errors[i][:, *p] for i, p in zip(members, pieces, strict=True)])
            parts = np.split(segments[:, :length].ravel(), ends)
            for i, piece, shape, part in zip(members, pieces, shapes, parts, strict=False):
                owed[i][_block(piece, shape)] += part.reshape(shape)
    return owed
