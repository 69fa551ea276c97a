"""Adam's moments with a variance that can freeze, as the 1-bit family shares them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax import _checks, _trees

# The kind of communication in a step, as `metrics` reports it.
DENSE, ONEBIT, LOCAL = 0, 1, 2

# A variance this far below its tensor's mean would amplify compression noise 10⁴ times.
_UNUSED = 1e-8


class Variance(NamedTuple):
    """Adam's second moment.

    Attributes:
        count: How often it has been updated.
        nu: The moving average of the squared mean gradient.
        typical: For each leaf, the value that its unused entries borrow.
    """

    count: jax.Array  # type: ignore[assignment]
    nu: optax.Updates
    typical: jax.Array


def per_leaf(values: Any) -> jax.Array:
    """A vector with one scalar for each leaf."""
    return jnp.array(jax.tree.leaves(values), jnp.float32)


def leaf_means(tree: Any) -> jax.Array:
    return per_leaf([jnp.sum(leaf) / float(max(leaf.size, 1)) for leaf in jax.tree.leaves(tree)])


def mean_of_positive(values: jax.Array) -> jax.Array:
    return jnp.sum(values) / jnp.maximum(jnp.sum(values > 0, dtype=jnp.float32), 1)


def current(value: optax.ScalarOrSchedule, count: jax.Array) -> jax.Array:
    return jnp.asarray(value(count) if callable(value) else value, jnp.float32)


def check_freeze_step(name: str, value: Any) -> None:
    _checks.integer(name, value, why=": the variance needs dense steps before it can freeze")


def init_variance(params: optax.Params) -> Variance:
    _checks.floating(params)
    typical = jnp.zeros(len(jax.tree.leaves(params)), jnp.float32)
    return Variance(jnp.zeros((), jnp.int32), _trees.float32_zeros(params), typical)


def add_decay(
    updates: optax.Updates, params: optax.Params, strength: jax.Array, mask: Any
) -> optax.Updates:
    """Adds `strength` times the parameters in float32, where the mask says so."""
    params = _trees.float32(params)
    decay = optax.add_decayed_weights(strength, mask)
    return decay.update(updates, decay.init(params), params)[0]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Adam's hyperparameters, and the equations that use them."""

    b1: Any
    b2: Any
    eps: Any
    bias_correction: bool
    max_update: Any

    def __post_init__(self) -> None:
        _checks.number("b1", self.b1, 0, 1)
        _checks.number("b2", self.b2, 0, 1)
        _checks.number("eps", self.eps, 0, ends="()")
        if self.max_update is not None:
            _checks.number("max_update", self.max_update, 0, ends="(]")

    def momentum(self, mu: optax.Updates, grads: optax.Updates) -> optax.Updates:
        return optax.tree.update_moment(grads, mu, self.b1, 1)

    def second_moment(self, nu: optax.Updates, grads: optax.Updates) -> optax.Updates:
        return optax.tree.update_moment_per_elem_norm(grads, nu, self.b2, 2)

    def refresh(self, variance: Variance, grads: optax.Updates) -> Variance:
        nu = self.second_moment(variance.nu, grads)
        means = leaf_means(nu)
        # A tensor that is unused as a whole borrows from the rest of the model.
        typical = jnp.where(means > 0, means, mean_of_positive(means))
        return Variance(optax.safe_increment(variance.count), nu, typical)

    def correction(self, decay: Any, count: jax.Array) -> jax.Array:
        """What a moving average of `count` terms is divided by."""
        if not self.bias_correction:
            return jnp.ones(count.shape, jnp.float32)
        return 1 - jnp.asarray(decay, jnp.float32) ** count.astype(jnp.float32)

    def root(self, nu: optax.Updates, count: jax.Array) -> optax.Updates:
        """√v + ε."""
        factor = 1 / self.correction(self.b2, count)
        return jax.tree.map(lambda v: jnp.sqrt(v * factor) + self.eps, nu)

    def safe_root(self, variance: Variance, compressed: Any = True) -> optax.Updates:
        """√v + ε for a compressed momentum, which is not small where the variance is."""
        least = jnp.where(compressed, _UNUSED * variance.typical, -1)
        nu = [
            jnp.where(v <= least[i], variance.typical[i], v)
            for i, v in enumerate(jax.tree.leaves(variance.nu))
        ]
        return self.root(_trees.refill(variance.nu, nu), variance.count)

    def direction(
        self, mu: optax.Updates, variance: Variance, count: jax.Array, compressed: Any
    ) -> optax.Updates:
        """Adam's m / (√v + ε). For a compressed m it borrows variances, and is bounded."""
        factor = 1 / self.correction(self.b1, count)
        root = self.safe_root(variance, compressed)
        direction = jax.tree.map(lambda m, d: m * factor / d, mu, root)
        if self.max_update is None:
            return direction
        limit = jnp.where(compressed, self.max_update, jnp.inf)
        return jax.tree.map(lambda leaf: jnp.clip(leaf, -limit, limit), direction)
