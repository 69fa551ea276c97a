"""Seeing a leaf as a stack of matrices, and orthogonalising them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from demo_optax._base._types import Scalar

Coefficients = Sequence[Scalar] | jax.Array

# Jordan et al.'s quintic, for five iterations.
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_EPSILON = 1e-8


@dataclasses.dataclass(frozen=True)
class View:
    """Which axes of a leaf count its matrices, their rows and their columns."""

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, rows: int | Sequence[int], columns: int | Sequence[int]) -> "View":
        rows, columns = (tuple(int(a) % rank for a in np.ravel(axes)) for axes in (rows, columns))
        return cls(tuple(a for a in range(rank) if a not in rows + columns), rows, columns)

    @property
    def within(self) -> tuple[int, ...]:
        return self.rows + self.columns

    def stacked(self) -> "View":
        """The view of leaves that lie along a new leading axis."""
        stack, rows, columns = (tuple(a + 1 for a in axes) for axes in dataclasses.astuple(self))
        return View((0, *stack), rows, columns)

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(shape[a] for a in axes) for axes in dataclasses.astuple(self))

    def matrices(self, x: jax.Array) -> jax.Array:
        return x.transpose(self.stack + self.within).reshape(self.shape(x.shape))

    def leaf(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self.stack + self.within
        return matrices.reshape([shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def rms(self, x: jax.Array) -> jax.Array:
        """Of each matrix alone, so that scanning layers changes nothing."""
        return jnp.sqrt(jnp.mean(x**2, axis=self.within, keepdims=True))


# The view of [count, rows, columns].
STACK = View((0,), (1,), (2,))


def newton_schulz(
    x: jax.Array, coefficients: Coefficients, runs: Sequence[int], einsum: Callable[..., jax.Array]
) -> jax.Array:
    """`X ← (a + bR + cR²)·X` with `R = XXᵀ`, `sum(runs)` times, from a norm of 1.

    X is each matrix of a stack, or its transpose if that is wider. Within a run only the small R is
    updated, and the factors are applied to X at its end. That multiplies rounding errors by 3.4 for
    each iteration, so a run's length suits the precision.
    """
    a, b, c = coefficients
    identity = jnp.eye(min(x.shape[1:]), dtype=x.dtype)[None]
    # A transpose would be a copy on a CPU.
    rows_i, rows_j = ("bki", "bkj") if x.shape[1] > x.shape[2] else ("bik", "bjk")
    matmul = functools.partial(einsum, "bij,bjk->bik")

    def factor(gram: jax.Array) -> jax.Array:
        return a * identity + b * gram + c * matmul(gram, gram)

    def iterate(_: object, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        gram, last, product = carry
        gram = matmul(matmul(last, gram), last)
        last = factor(gram)
        return gram, last, matmul(last, product)

    def run(length: int, x: jax.Array, scale: jax.Array | float = 1) -> jax.Array:
        gram = scale * (scale * einsum(f"{rows_i},{rows_j}->bij", x, x))
        carry = (gram, factor(gram), scale * factor(gram))
        *_, product = lax.fori_loop(1, length, iterate, carry) if length > 1 else carry
        return einsum(f"bij,{rows_j}->{rows_i}", product, x)

    scale = 1 / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + _EPSILON)
    if set(runs) == {1}:
        return lax.fori_loop(0, len(runs), lambda _, x: run(1, x), scale * x)
    # Scaling the small matrices saves a copy of X.
    return functools.reduce(lambda x, length: run(length, x), runs[1:], run(runs[0], x, scale))


# For float32, for TF32, and for a TPU's single pass in bfloat16.
RUNS = {"cpu": (5,), "default": (2, 3), "tpu": (1,) * 5}


@functools.partial(jax.jit, static_argnames="view")
def orthogonalize(
    leaf: jax.Array, view: View, coefficients: Coefficients = COEFFICIENTS
) -> jax.Array:
    """Muon's direction: each matrix with its singular values brought near 1."""
    x = view.matrices(leaf)
    iterate = functools.partial(newton_schulz, coefficients=tuple(coefficients))
    # For a matrix that is nearly square, R is no smaller than X.
    if max(x.shape[1:]) < 1.5 * min(x.shape[1:]):
        x = iterate(x, runs=RUNS["tpu"], einsum=jnp.einsum)
    else:
        tf32_or_better = functools.partial(jnp.einsum, precision=lax.Precision.HIGH)
        x = lax.platform_dependent(
            x,
            cpu=functools.partial(iterate, runs=RUNS["cpu"], einsum=jnp.einsum),
            tpu=functools.partial(iterate, runs=RUNS["tpu"], einsum=jnp.einsum),
            default=functools.partial(iterate, runs=RUNS["default"], einsum=tf32_or_better),
        )
    return view.leaf(x, leaf.shape)


# Below this a matrix costs little, and its halves would be a poor stand-in for it.
_SHORTEST_HALF = 32


@functools.partial(jax.jit, static_argnames="view")
def orthogonalize_halves(leaf: jax.Array, view: View) -> jax.Array:
    """The same for each half of a matrix's short side alone, which takes a third of the arithmetic.

    An accelerator does it in bfloat16.
    """
    x = view.matrices(leaf)
    count, rows, columns = x.shape
    short = min(rows, columns)
    if short % 2 or short < 2 * _SHORTEST_HALF:
        halves = STACK
    elif rows <= columns:
        x, halves = x.reshape(count, 2, rows // 2, columns), View((0, 1), (2,), (3,))
    else:
        x, halves = x.reshape(count, rows, 2, columns // 2), View((0, 2), (1,), (3,))

    def in_bfloat16(x: jax.Array) -> jax.Array:
        stack = halves.matrices(x)
        stack /= jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + _EPSILON
        stack = newton_schulz(stack.astype(jnp.bfloat16), COEFFICIENTS, RUNS["tpu"], jnp.einsum)
        return halves.leaf(stack.astype(x.dtype), x.shape)

    x = lax.platform_dependent(x, cpu=lambda x: orthogonalize(x, halves), default=in_bfloat16)
    return view.leaf(x.reshape(count, rows, columns), leaf.shape)
