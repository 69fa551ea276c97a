"""Small pytree helpers."""

from typing import Any

import jax
import jax.numpy as jnp

Names = tuple[str, ...]


def names(path: jax.tree_util.KeyPath) -> Names:
    """A key path as strings, which are the same in a tree and in its raw checkpoint."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def param_name(path: jax.tree_util.KeyPath) -> Names:
    """Identifies a parameter whether or not an NNX Variable wraps it."""
    wrapped = path and path[-1] == jax.tree_util.GetAttrKey("value")
    return names(path[:-1] if wrapped else path)


def unwrap(tree: Any) -> Any:
    """Replaces each NNX Variable by its value, without importing Flax."""

    def is_variable(node: Any) -> bool:
        return hasattr(node, "get_metadata") and hasattr(node, "get_value")

    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def find(tree: Any, kind: Any) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    """The outermost nodes of a type, with their paths."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return [(path, node) for path, node in nodes if isinstance(node, kind)]


def refill(tree: Any, leaves: Any) -> Any:
    """A tree shaped like `tree` that holds `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def float32(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def float32_zeros(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.float32), tree)


def cast_like(tree: Any, params: Any, fallback: Any = None) -> Any:
    """Casts to the parameters' dtypes, or to those of `fallback` when there are no parameters."""
    like = fallback if params is None else params
    leaves = zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True)
    return refill(tree, [leaf.astype(jnp.result_type(other)) for leaf, other in leaves])


def unfused(tree: Any) -> Any:
    """Makes a CPU store these arrays, rather than compute them again inside each loop that reads.

    XLA:CPU does not vectorise a loop that also joins or reshapes its inputs.
    """
    barrier = jax.lax.optimization_barrier
    return jax.lax.platform_dependent(tree, cpu=barrier, default=lambda same: same)
