"""Arrays and values between the devices and the hosts of a job."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from demo_optax._base import _trees

T = TypeVar("T")

_SHORTEST_PART, _LONGEST_PART = 2**12, 2**24


def fetch(leaf: jax.typing.ArrayLike) -> np.ndarray:
    """The whole array, on every process. A typed key becomes its integers."""
    leaf = _trees.key_data(leaf)
    if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        return multihost_utils.process_allgather(leaf, tiled=True)
    # `np.asarray(leaf)` would keep a copy on the host for as long as the array lives.
    return np.asarray(leaf.copy() if isinstance(leaf, jax.Array) and leaf.size > 2**16 else leaf)


def place(value: np.ndarray, like: jax.Array) -> jax.Array:
    """Undoes `fetch`, with the dtype and sharding of `like`."""
    if _trees.is_key(like):
        data = place(value, jax.random.key_data(like))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    value = value.astype(jnp.result_type(like))
    if not isinstance(like, jax.Array) or not like.committed:
        return jnp.asarray(value)
    return jax.make_array_from_callback(like.shape, like.sharding, value.__getitem__)


def lead(fn: Callable[[], T]) -> T:
    """Calls `fn` in the job's first process, and gives all of them its result or its exception."""
    if jax.process_count() == 1:
        return fn()
    data = b""
    if jax.process_index() == 0:
        try:
            data = pickle.dumps((fn(), None))
        except Exception as error:
            data = pickle.dumps((None, error))
    size = int.from_bytes(_broadcast(len(data).to_bytes(8), 8))
    # Few lengths, since each compiles a collective.
    length = min(max(_SHORTEST_PART, 1 << size.bit_length()), _LONGEST_PART)
    parts = [_broadcast(data[start : start + length], length) for start in range(0, size, length)]
    result, failure = pickle.loads(b"".join(parts))
    if failure:
        raise failure
    return result


def _broadcast(data: bytes, length: int) -> bytes:
    words = np.frombuffer(data.ljust(length, b"\0"), np.uint32)
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()
