"""How each parameter is split inside a worker, and running a compressor on the shards.

An optax `init` takes nothing but the parameters, so `distribute` hands the split down through a
context variable while it traces. Outside `distribute`, every leaf is one shard.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from demo_optax import _axis, _trees

# The mesh axes that split each dimension of an array.
DimAxes = tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Worker:
    """The inside of a worker: its mesh axes, and how they split each parameter."""

    axis_name: str
    count: int
    inner_axes: Mapping[str, int]
    splits: Mapping[_trees.Names, DimAxes]


@dataclasses.dataclass(frozen=True)
class Split:
    """One parameter's shards."""

    shape: tuple[int, ...]
    axes: DimAxes
    pieces: tuple[int, ...]

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(size // pieces for size, pieces in zip(self.shape, self.pieces, strict=True))


_WORKER: contextvars.ContextVar[Worker | None] = contextvars.ContextVar("worker", default=None)


@contextlib.contextmanager
def inside(worker: Worker) -> Iterator[None]:
    token = _WORKER.set(worker)
    try:
        yield
    finally:
        _WORKER.reset(token)


def worker_count(axis_name: _axis.AxisName) -> int:
    """The axis's size, which `distribute` knows even where the axis is not mapped."""
    worker = _WORKER.get()
    return worker.count if worker and worker.axis_name == axis_name else _axis.size(axis_name)


def sizes(axis_names: set[str]) -> dict[str, int]:
    worker = _WORKER.get()
    return {name: worker.inner_axes[name] for name in axis_names} if worker else {}


def dim_axes(spec: P, rank: int) -> DimAxes:
    entries = (*spec, *[None] * (rank - len(spec)))
    return tuple(() if e is None else (e,) if isinstance(e, str) else tuple(e) for e in entries)


def spec(axes: DimAxes) -> P:
    # XLA's own results have no trailing None, and another spelling would compile a step again.
    while axes and not axes[-1]:
        axes = axes[:-1]
    return P(*(names or None for names in axes))


def splits(tree: Any) -> list[Split]:
    """The split of each leaf of a tree that is shaped like the parameters."""
    worker = _WORKER.get()
    sharded = worker is not None and any(any(axes) for axes in worker.splits.values())
    result = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        shape = jnp.shape(leaf)
        if worker is None or not sharded:
            result.append(Split(shape, ((),) * len(shape), (1,) * len(shape)))
            continue
        axes = worker.splits.get(_trees.param_name(path))
        if axes is None or len(axes) != len(shape):
            raise ValueError(
                f"The compressor got a leaf {jax.tree_util.keystr(path)} of shape {shape} that is "
                "not one of the sharded parameters. Remove the wrapper that restructures them, "
                "such as optax.flatten."
            )
        pieces = tuple(math.prod(worker.inner_axes[name] for name in names) for names in axes)
        result.append(Split(shape, axes, pieces))
    return result


def shard_map(
    fn: Callable[..., Any], *, in_specs: tuple[Any, ...], out_specs: Any, axis_names: set[str]
) -> Callable[..., Any]:
    """`jax.shard_map` with `check_vma` off. Empty inputs are made inside: they crash JAX 0.11."""

    def mapped(*args: Any) -> Any:
        mesh, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(args)
        specs = jax.tree.leaves(jax.tree.broadcast(in_specs, args))

        def empty(i: int) -> jax.Array:
            dims = zip(leaves[i].shape, dim_axes(specs[i], leaves[i].ndim), strict=True)
            shape = [size // math.prod(mesh.shape[name] for name in axes) for size, axes in dims]
            return jnp.zeros(shape, leaves[i].dtype)

        def local(given: dict[int, Any]) -> Any:
            filled = [given[i] if i in given else empty(i) for i in range(len(leaves))]
            return fn(*_trees.refill(args, filled))

        kept = [i for i, leaf in enumerate(leaves) if jnp.size(leaf)]
        return jax.shard_map(
            local,
            in_specs=({i: specs[i] for i in kept},),
            out_specs=out_specs,
            axis_names=axis_names,
            check_vma=False,
        )({i: leaves[i] for i in kept})

    return mapped


def per_shard(
    fn: Callable[[list[Any], Any], tuple[list[Any], Any]],
    leaf_splits: list[Split],
    inputs: list[Any],
    shared: Any,
) -> tuple[list[Any], Any]:
    """Runs `fn` once on each device of a worker, on that device's shards of all leaves.

    `fn` takes and returns a list with an entry for each leaf, holding arrays whose leading
    dimensions are split like that leaf. It also returns None, or statistics with a row for each
    leaf, which come back summed over the leaves and their shards. Its second argument is `shared`:
    an array that it closed over instead would be typed for the outer mesh.
    """
    worker = _WORKER.get()
    inner_axes = worker.inner_axes if worker else {}
    # Replicas of a shard share its weight, so that it counts once.
    weights = [math.prod(split.pieces) / math.prod(inner_axes.values()) for split in leaf_splits]

    def run(shards: list[Any], shared: Any) -> tuple[list[Any], Any]:
        outputs, statistics = fn(shards, shared)
        if statistics is None:
            return outputs, None
        total = jnp.sum(statistics * jnp.array(weights, jnp.float32)[:, None], axis=0)
        return outputs, lax.psum(total, tuple(inner_axes)) if inner_axes else total

    if worker is None or not inner_axes:
        return run(inputs, shared)
    specs = [spec(split.axes) for split in leaf_splits]
    both = (specs, P())
    return shard_map(run, in_specs=both, out_specs=both, axis_names=set(inner_axes))(inputs, shared)
