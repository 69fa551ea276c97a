"""The rules φ that turn DeMo's decoded momentum into a direction with an RMS of 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from demo_optax import _checks, _trees


def make(update_rule: str, muon_dimensions: Any) -> optax.GradientTransformation:
    _checks.choice("update_rule", update_rule, ("sign", "sgd", "muon"))
    if update_rule == "muon":
        return optax.stateless(lambda momenta, _: _muon(momenta, muon_dimensions))
    if muon_dimensions is not None:
        raise ValueError(
            f"muon_weight_dimension_numbers has no effect with update_rule={update_rule!r}. "
            "Remove it, or pass update_rule='muon'."
        )
    return optax.identity()  # the sign is taken while decoding


def _muon(momenta: optax.Updates, dimensions: Any) -> optax.Updates:
    if callable(dimensions):
        dimensions = dimensions(momenta)
    elif dimensions is None:
        dimensions = jax.tree.map(
            lambda m: MuonDimensionNumbers() if m.ndim == 2 else None, momenta
        )
    return jax.tree.map(
        lambda numbers, subtree: jax.tree.map(lambda m: _orthogonalize(m, numbers), subtree),
        dimensions,
        momenta,
        is_leaf=lambda node: node is None or isinstance(node, MuonDimensionNumbers),
    )


def _orthogonalize(momentum: jax.Array, numbers: MuonDimensionNumbers | None) -> jax.Array:
    if numbers is None or momentum.size == 0:
        return jnp.sign(momentum)
    momentum = _trees.float32(momentum)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    direction, _ = muon.update(momentum, muon.init(momentum))
    # Each matrix of a stack is scaled alone, so that scanning layers changes nothing.
    axes = np.hstack([numbers.reduction_axis, numbers.output_axis]).tolist()
    rms = jnp.sqrt(jnp.mean(direction**2, axis=axes, keepdims=True))
    return direction / jnp.where(rms > 0, rms, 1)
