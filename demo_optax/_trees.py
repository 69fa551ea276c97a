"""Small pytree helpers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Names = tuple[str, ...]


def names(path: jax.tree_util.KeyPath) -> Names:
    """A key path as strings, which are the same in a tree and in its raw checkpoint."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def param_name(path: jax.tree_util.KeyPath) -> Names:
    """Identifies a parameter whether or not an NNX Variable wraps it."""
    wrapped = path and path[-1] == jax.tree_util.GetAttrKey("value")
    return names(path[:-1] if wrapped else path)


def is_variable(node: Any) -> bool:
    return hasattr(node, "get_metadata") and hasattr(node, "get_value")


def is_partitioned(node: Any) -> bool:
    return hasattr(node, "unbox") and hasattr(node, "names")


def unwrap(tree: Any) -> Any:
    """Replaces each NNX Variable by its value, without importing Flax."""
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def axis_names(node: Any) -> tuple[Any, ...]:
    """What an NNX Variable or Linen's `Partitioned` calls its axes. Other nodes give ()."""
    if is_variable(node):
        return tuple(node.get_metadata().get("out_sharding") or ())
    return tuple(node.names) if is_partitioned(node) else ()


def find(tree: Any, wanted: Callable[[Any], bool]) -> Iterator[tuple[jax.tree_util.KeyPath, Any]]:
    """The wanted nodes with their paths, each before those inside it."""
    if wanted(tree):
        yield (), tree
    below = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree and wanted(x))
    for path, node in below:
        if node is not tree and wanted(node):
            yield from ((path + rest, inner) for rest, inner in find(node, wanted))


def refill(tree: Any, leaves: Any) -> Any:
    """A tree shaped like `tree` that holds `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def resolve(option: Any, tree: Any) -> Any:
    """An option that is a tree, or a function that returns one. Equinox's trees are callable."""
    return option(tree) if callable(option) and type(option) is not type(tree) else option


def float32(tree: Any) -> Any:
    """Unlike `optax.tree.cast`, it takes Python's numbers too."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), tree)


def as_updates(tree: Any, params: Any, grads: Any = None) -> Any:
    """Casts to the parameters' dtypes, or to the gradients' when there are no parameters."""
    like = jax.tree.leaves(grads if params is None else params)
    return optax.tree.cast_like(tree, refill(tree, map(jnp.asarray, like)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Carries any value through `jit`, which compiles again when `key` changes."""

    value: Any = dataclasses.field(compare=False)
    key: Any

    @classmethod
    def of(cls, value: Any) -> "Static":
        if isinstance(value, np.ndarray):
            return cls(value, (value.dtype, value.shape, value.tobytes()))
        try:
            hash(value)
        except TypeError:
            return cls(value, object())
        return cls(value, (type(value), value))


def hide(tree: Any, traced: Any = jax.Array) -> Any:
    """Makes each leaf that is no instance of `traced` static, until `reveal`."""
    return jax.tree.map(lambda x: x if isinstance(x, traced) else Static.of(x), tree)


def reveal(tree: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def hooked(tree: Any, hook: Any) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    """The nodes whose class has an implementation of one of `hooks`."""
    return list(find(tree, lambda node: hook.dispatch(type(node)) is not hook.dispatch(object)))


def squared_norm(tree: Any) -> jax.Array:
    return jnp.asarray(optax.tree.norm(tree, squared=True), jnp.float32)


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_data(leaf: Any) -> Any:
    """A typed key as the integers that a checkpoint holds. Anything else stays as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
