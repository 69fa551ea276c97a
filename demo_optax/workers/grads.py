"""Each worker's own gradient, with no all-reduce."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from demo_optax import _axis, _checks, _shards, _specs, _trees
from demo_optax.optimizers.zero_one_adam import ZeroOneAdamState

Offsets = dict[_trees.Names, jax.Array]


def _offsets(opt_state: optax.OptState) -> Offsets:
    return {
        _trees.param_name(path): leaf
        for _, state in _trees.find(opt_state, ZeroOneAdamState)
        for path, leaf in jax.tree.leaves_with_path(state.offset)
    }


def _shift(params: optax.Params, offsets: Offsets) -> optax.Params:
    unknown = offsets.keys() - {_trees.param_name(p) for p, _ in jax.tree.leaves_with_path(params)}
    if unknown:
        raise ValueError(
            f"opt_state holds local progress for {'/'.join(min(unknown))!r}, which is not among "
            "the parameters. Pass the same tree of parameters as the optimizer's init got."
        )

    def shift(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        offset = offsets.get(_trees.param_name(path))
        if offset is None:
            return leaf
        return (leaf.astype(offset.dtype) + offset.reshape(leaf.shape)).astype(leaf.dtype)

    return jax.tree.map_with_path(shift, params)


def local_params(params: optax.Params, opt_state: optax.OptState, axis_name: str) -> optax.Params:
    """The point at which a worker differentiates, inside `shard_map`, `pmap` or `vmap`.

    It marks the parameters as differing between workers, which keeps `jax.grad` from summing the
    gradients, and adds the worker's own progress under `zero_one_adam`. Call it outside the
    differentiated function, and give the original parameters to the optimizer.

    Args:
        params: The shared parameters.
        opt_state: This worker's optimizer state.
        axis_name: The axis of the workers.

    Returns:
        A tree like `params`.
    """
    _axis.size(axis_name)
    return _shift(_axis.vary(params, axis_name), _offsets(opt_state))


def worker_grads(
    loss_fn: Callable[..., Any], mesh: _specs.AnyMesh, axis_name: str, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, but keeps the workers' results apart.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`, which sees one worker's part of the batch. If a
            key is given, it is also called with `key=`.
        mesh: The device mesh.
        axis_name: The mesh axis of the workers.
        has_aux: Whether `loss_fn` returns a pair of the loss and something else.

    Returns:
        `fn(params, opt_state, batch, *args, key=None)`. It splits the leading axis of each leaf
        of `batch` between the workers, gives `args` to all of them, and folds the worker's index
        into `key`. It returns what `value_and_grad` does, with a leading worker axis on every leaf.

    Examples:
        >>> import jax, jax.numpy as jnp, demo_optax as dx
        >>> mesh = jax.make_mesh((1,), ("dp",))
        >>> grad_fn = dx.worker_grads(lambda w, x: jnp.sum(x @ w), mesh, "dp")
        >>> with jax.set_mesh(mesh):
        ...     losses, grads = grad_fn(jnp.ones(3), None, jnp.ones((4, 3)))
        >>> losses.shape, grads.shape
        ((1,), (1, 3))
    """
    _checks.mesh_axis(mesh, axis_name)
    workers = mesh.shape[axis_name]
    explicit = axis_name in _specs.explicit_axes(mesh)

    def value_and_grad(params: Any, index: jax.Array, *args: Any, **kwargs: Any) -> Any:
        def loss(params: Any) -> Any:
            result = loss_fn(params, *args, **kwargs)
            value, *aux = result if has_aux else (result,)
            # A factor of 1 that is batched makes every cotangent so, which JAX 0.10 requires of
            # the operands of Domino's barriers.
            value *= jnp.where(index >= 0, 1, 1)
            return (value, *aux) if has_aux else value

        with _axis.vmapped_over(axis_name):
            return jax.value_and_grad(loss, has_aux=has_aux)(params)

    def split(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        shape = jnp.shape(leaf)
        if not shape or shape[0] % workers or not shape[0]:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} has shape {shape}, which {workers} workers "
                f"cannot share. Make its leading size a multiple of {workers}, or pass it after "
                "the batch to give all workers the same value."
            )
        leaf = jnp.asarray(leaf)
        axes = _specs.keep(_specs.known_axes(leaf), lambda axis: axis != axis_name)
        axes = _specs.keep(axes, _specs.explicit_axes(mesh).__contains__)
        spec = _shards.spec(((axis_name,) if explicit else (), *axes))
        return jax.lax.reshape(
            leaf,
            (workers, shape[0] // workers, *shape[1:]),
            out_sharding=spec if _specs.explicit_axes(mesh) else None,
        )

    def on_workers(tree: Any) -> Any:
        def constrain(leaf: jax.Array) -> jax.Array:
            free = P.UNCONSTRAINED if len(mesh.axis_names) > 1 else None
            return jax.lax.with_sharding_constraint(leaf, P(axis_name, *[free] * (leaf.ndim - 1)))

        return jax.tree.map(constrain, tree)

    def fn(
        params: optax.Params,
        opt_state: optax.OptState,
        batch: Any,
        *args: Any,
        key: jax.Array | None = None,
    ) -> Any:
        # Only arrays cross into the mapped function, so flags and callables stay what they are.
        arg_leaves = jax.tree.leaves(args)
        arrays = {i: leaf for i, leaf in enumerate(arg_leaves) if isinstance(leaf, jax.Array)}

        def one(params: Any, arrays: Any, key: Any, offsets: Any, batch: Any, index: Any) -> Any:
            shared = _trees.refill(args, [arrays.get(i, leaf) for i, leaf in enumerate(arg_leaves)])
            keyword = {} if key is None else {"key": jax.random.fold_in(key, index)}
            return value_and_grad(_shift(params, offsets), index, batch, *shared, **keyword)

        def every(params: Any, arrays: Any, key: Any, offsets: Any, batch: Any) -> Any:
            mapped = jax.vmap(one, (None, None, None, 0, 0, 0), spmd_axis_name=axis_name)
            own = on_workers((offsets, batch, jnp.arange(workers)))
            return on_workers(mapped(params, arrays, key, *own))

        @jax.jit
        def run(params: Any, arrays: Any, key: Any, offsets: Any, batch: Any) -> Any:
            grad_specs = jax.tree.map(
                lambda leaf: _shards.spec(((axis_name,), *_specs.known_axes(leaf))), params
            )
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                auto = (axis_name,) if explicit else ()
                batch = jax.tree.map_with_path(split, batch)
                return _specs.as_auto(every, mesh, auto, (P(axis_name), grad_specs))(
                    params, arrays, key, offsets, batch
                )

        return run(params, arrays, key, _offsets(opt_state), batch)

    return fn
