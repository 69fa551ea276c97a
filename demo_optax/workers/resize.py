"""Carrying an optimizer state over to another worker count, mesh or tiling."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from demo_optax import _layout, _trees
from demo_optax.exchange.onebit import OneBitErrors
from demo_optax.optimizers.demo import ScaleByDemoState
from demo_optax.workers import _relayout

Names = _trees.Names
Converted = Iterator[tuple[Names, Any]]


def resize_workers(old_state: Any, fresh_state: optax.OptState) -> optax.OptState:
    """Fits a state to another worker count, mesh shape, `chunk_size` or `basis`.

    What all workers share, such as step counts and variances, is kept as it is. What they own is
    averaged, and every new worker starts from that mean. DeMo's residual is tiled anew where
    needed, and 1-bit server errors join the worker errors. If nothing changed, neither does the
    state. It runs on the host, outside `jit`, and every process must call it.

    Args:
        old_state: The state to carry over, or the plain dicts and lists that Orbax restores from
            it when given no target.
        fresh_state: The result of the new optimizer's `init`.

    Returns:
        A state with the structure and shardings of `fresh_state`.

    Examples:
        >>> import jax.numpy as jnp, demo_optax as dx
        >>> params = jnp.ones((64, 64))
        >>> old, new = dx.scale_by_demo(chunk_size=64), dx.scale_by_demo(chunk_size=16)
        >>> _, state = old.update(params, old.init(params))
        >>> int(dx.resize_workers(state, new.init(params)).count)
        1
    """
    fresh = _by_name(fresh_state)
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in fresh.values()):
        raise ValueError("fresh_state must hold real arrays: pass tx.init(params), outside jit.")
    old = _Old({name: _to_host(leaf) for name, leaf in _by_name(old_state).items()})
    values: dict[Names, Any] = {}
    with jax.set_mesh(None):
        for path, state in _trees.find(fresh_state, (ScaleByDemoState, OneBitErrors)):
            convert = _demo if isinstance(state, ScaleByDemoState) else _errors
            prefix = _trees.names(path)
            values |= {prefix + name: value for name, value in convert(old, prefix, state)}
    values |= {name: old.fit(name, leaf) for name, leaf in fresh.items() if name not in values}
    if unused := old.arrays.keys() - old.used:
        raise _mismatch(min(unused), "has no place in fresh_state")
    return _trees.refill(fresh_state, [_place(values[name], like) for name, like in fresh.items()])


def _by_name(tree: Any) -> dict[Names, Any]:
    return {_trees.names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _to_host(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def _place(value: np.ndarray, like: Any) -> Any:
    value = np.broadcast_to(value, np.shape(like)).astype(jax.numpy.result_type(like))
    if not isinstance(like, jax.Array) or not like.committed:
        return jax.numpy.asarray(value)
    return jax.make_array_from_callback(like.shape, like.sharding, value.__getitem__)


def _mismatch(name: Names, problem: str) -> ValueError:
    return ValueError(
        f"old_state's {'/'.join(name)} {problem}. Both states must come from the same model and "
        "the same chain of transformations."
    )


class _Old:
    """The old arrays, and the leading worker axis, if any, of the old and the new state."""

    def __init__(self, arrays: dict[Names, np.ndarray]) -> None:
        self.arrays = arrays
        self.used: set[Names] = set()
        self.leading: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def take(self, name: Names) -> np.ndarray:
        if name not in self.arrays:
            raise _mismatch(name, "is missing")
        self.used.add(name)
        return self.arrays[name]

    def take_by_worker(self, name: Names) -> np.ndarray:
        return self.take(name) if self.leading and self.leading[0] else self.take(name)[None]

    def layout(self, prefix: Names) -> Any:
        name = (*prefix, "layout")
        return _layout.read(self.take(next((n for n in self.arrays if n[:-1] == name), name)))

    def fit(self, name: Names, like: Any) -> np.ndarray:
        value, shape = self.take(name), np.shape(like)
        if value.shape == shape:
            return value
        if self.leading is None and shape and like.sharding.shard_shape(shape)[0] == 1:
            self.leading = value.shape[:1], shape[:1]
        before, after = self.leading or ((), ())
        inner = shape[len(after) :]
        if (value.shape, shape) != (before + inner, after + inner):
            raise _mismatch(name, f"has shape {value.shape}, which does not fit {shape}")
        return self.take_by_worker(name).mean(axis=0)


def _fresh_layout(state: Any) -> tuple[Names, np.ndarray]:
    ((key, text),) = state.layout.items()
    return ("layout", key), _to_host(text)


def _check_shapes(prefix: Names, names: list[Names], old: list[Any], new: list[Any]) -> None:
    if len(old) != len(new):
        raise _mismatch(prefix, f"is for {len(old)} parameters, not {len(new)}")
    for name, before, after in zip(names, old, new, strict=True):
        if before != after:
            raise _mismatch(prefix + name, f"is for a parameter of shape {before}, not {after}")


def _demo(old: _Old, prefix: Names, state: ScaleByDemoState) -> Converted:
    old.leading = old.take((*prefix, "energy")).shape[:-1], state.energy.shape[:-1]
    key, text = _fresh_layout(state)
    yield key, text
    before, after = old.layout(prefix), _layout.read(text)
    if before == after:
        return
    names = [("residual", *name) for name in _by_name(state.residual)]
    shapes = (list(map(_relayout.demo_shape, layout["leaves"])) for layout in (before, after))
    _check_shapes(prefix, names, *shapes)
    for name, source, target in zip(names, before["leaves"], after["leaves"], strict=True):
        rows = old.take_by_worker(prefix + name)
        rows = rows if old.leading[0] == old.leading[1] else rows.mean(axis=0, keepdims=True)
        dense = (_relayout.demo_to_dense(row, source, before["domain"]) for row in rows)
        rows = np.stack([_relayout.demo_from_dense(x, target, after["domain"]) for x in dense])
        yield name, rows if old.leading[1] else rows[0]


def _errors(old: _Old, prefix: Names, state: OneBitErrors) -> Converted:
    old.leading = old.take((*prefix, "position")).shape, state.position.shape
    key, text = _fresh_layout(state)
    yield key, text
    before, after = old.layout(prefix), _layout.read(text)
    if before == after:
        return
    names = list(_by_name(state.worker))
    shapes = ([tuple(leaf[0]) for leaf in layout["leaves"]] for layout in (before, after))
    _check_shapes((*prefix, "worker"), names, *shapes)
    worker, server, scales = (
        [old.take_by_worker((*prefix, field, *name)) for name in names]
        for field in ("worker", "server", "scales")
    )
    # With a scale of zero, the stored value is the error itself.
    for name, owed in zip(
        names, _relayout.onebit_owed(worker, server, scales, before), strict=True
    ):
        yield from [(("worker", *name), owed), (("server", *name), 0), (("scales", *name), 0)]
    yield ("position",), 0
