"""Three numbers by which sites compare their shared weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _host
from demo_optax._base._types import Shape
from demo_optax.sites._runner import Runner


def of_each(leaves: list[jax.Array], runner: Runner) -> list[tuple[float, float, float]]:
    """Of leaves of any real dtype, wherever they stand in their tree."""
    sums = [runner.run(of_leaf, None, leaf, signs(0, leaf.shape)) for leaf in leaves]
    return [(float(a) ** 0.5, float(b), float(c)) for a, b, c in map(_host.fetch, sums)]


def of(weights: optax.Params, runner: Runner) -> tuple[float, ...]:
    """The norm, and two projections on signs. Each of those moves about as far as the weights."""
    leaves = enumerate(jax.tree.leaves(weights))
    sums = [runner.run(of_leaf, None, leaf, signs(i, leaf.shape)) for i, leaf in leaves]
    total = sum(map(_host.fetch, sums), np.zeros(3))
    total[0] **= 0.5
    # As a payload's header holds them.
    return tuple(total.astype(np.float32).tolist())


@functools.cache
def signs(position: int, shape: Shape) -> list[np.ndarray]:
    # Unlike a Generator's, the stream of a RandomState never changes.
    streams = (np.random.RandomState([position, axis]) for axis in range(len(shape)))
    bits = (stream.randint(2, size=(2, n)) for stream, n in zip(streams, shape, strict=True))
    return [(2 * x - 1).astype(np.float32) for x in bits]


def of_leaf(leaf: jax.Array, signs: list[jax.Array]) -> jax.Array:
    leaf = leaf.astype(jnp.float32)

    def project(side: int) -> jax.Array:
        x = leaf
        for row in reversed(signs):
            x = jnp.matmul(x, row[side], precision="highest")
        return x

    return jnp.stack([jnp.sum(leaf**2), project(0), project(1)])
