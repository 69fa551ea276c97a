"""Hints that steer XLA's fusion and scheduling on each platform. None changes a value."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from demo_optax._base._types import Tree


def unfused(tree: Tree) -> Tree:
    """Makes a CPU store these arrays, rather than compute them again inside each loop that reads.

    XLA:CPU does not vectorise a loop that also joins or reshapes its inputs.
    """
    return lax.platform_dependent(tree, cpu=lax.optimization_barrier, default=lambda same: same)


def matmul_alone(a: jax.Array, b: jax.Array, precision: lax.Precision) -> jax.Array:
    """A matmul into which a GPU fuses nothing.

    XLA:GPU compiles and times dozens of kernels for each distinct fusion of a matmul, which in
    float32 takes seconds. Bare matmuls of one shape share that search.
    """
    matmul = functools.partial(jnp.matmul, precision=precision)

    def fenced(*both: jax.Array) -> jax.Array:
        return lax.optimization_barrier(matmul(*lax.optimization_barrier(both)))

    return lax.platform_dependent(a, b, cuda=fenced, rocm=fenced, default=matmul)


def after(reader: Tree, tree: Tree) -> Tree:
    """`tree`, computed no sooner than `reader`, which has the same shapes.

    If `reader` is the last to read the buffer that `tree` replaces, XLA then needs no copy of it.
    """
    return jax.tree.map(lambda first, x: jnp.where(first > jnp.inf, first, x), reader, tree)


def later(x: jax.Array, first: jax.Array | None) -> jax.Array:
    """x, computed no sooner than `first`. After a barrier, x could still be made and wait there."""
    if first is None:
        return x
    # A CPU finds a maximum slowly.
    witness = lax.platform_dependent(first, cpu=lambda y: y[(0,) * y.ndim], default=jnp.max)
    return jnp.where(witness > jnp.inf, jnp.zeros((), x.dtype), x)


def cut(x: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """Consecutive parts of the leading axis.

    On a CPU the offsets are hidden from the compiler, so that parts of one size share a kernel.
    """
    starts = [0, *itertools.accumulate(sizes)][:-1]

    def static(x: jax.Array) -> list[jax.Array]:
        return [lax.slice_in_dim(x, a, a + size) for a, size in zip(starts, sizes, strict=True)]

    def dynamic(x: jax.Array) -> list[jax.Array]:
        x = lax.optimization_barrier(x)
        # Without x, so that all arrays that are cut alike share these offsets.
        start, one = lax.optimization_barrier((np.uint32(0), np.uint32(1)))
        parts = []
        for size in sizes:
            parts.append(lax.dynamic_slice_in_dim(x, start, size))
            # XLA would fuse a constant offset into the kernel. It fuses no division with two users.
            start = lax.div(start + np.uint32(size), one)
        return parts

    if len(set(sizes)) == len(sizes) or math.prod(x.shape) >= 2**31:
        return static(x)
    return lax.platform_dependent(x, cpu=dynamic, default=static)


def one_matrix_at_a_time(fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes `vmap` loop over a function that factorises one matrix.

    On a CPU, a batched factorisation hands its matrices to the thread pool that it runs in, and
    waits. As many such calls at once as there are threads wait for each other for ever.
    """
    return jax.custom_batching.sequential_vmap(fn)
