"""What each of DeMo's update rules does before and after the exchange."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from demo_optax import _checks, _trees

_WITH_MUON = ("muon", "local_muon")


def make(
    update_rule: str, muon_dimensions: Any, muon_beta: jax.typing.ArrayLike
) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """The links before and after the exchange. The sign rule is applied while decoding."""
    _checks.choice("update_rule", update_rule, ("sign", "sgd", *_WITH_MUON))
    _checks.number("muon_beta", muon_beta, 0, 1, "[)")
    if muon_dimensions is not None and update_rule not in _WITH_MUON:
        raise ValueError(
            f"muon_weight_dimension_numbers has no effect with update_rule={update_rule!r}. "
            "Remove it, or pass update_rule='muon' or 'local_muon'."
        )

    def finish(momenta: optax.Updates, _: Any) -> optax.Updates:
        rule = _unit_rms if local else _orthogonalize
        return _map_with_dimensions(
            lambda m, numbers: jnp.sign(m) if numbers is None else rule(_trees.float32(m), numbers),
            momenta,
            muon_dimensions,
        )

    local = update_rule == "local_muon"
    return (
        _local_muon(muon_dimensions, muon_beta) if local else optax.identity(),
        optax.stateless(finish) if update_rule in _WITH_MUON else optax.identity(),
    )


def _map_with_dimensions(fn: Any, tree: Any, dimensions: Any) -> Any:
    """Maps `fn(leaf, its dimension numbers or None)`. `dimensions` may be a prefix of `tree`."""
    if callable(dimensions):
        dimensions = dimensions(tree)
    elif dimensions is None:
        dimensions = jax.tree.map(lambda x: MuonDimensionNumbers() if x.ndim == 2 else None, tree)
    return jax.tree.map(
        lambda numbers, part: jax.tree.map(lambda x: fn(x, numbers if x.size else None), part),
        dimensions,
        tree,
        is_leaf=lambda node: node is None or isinstance(node, MuonDimensionNumbers),
    )


def _orthogonalize(momentum: jax.Array, numbers: MuonDimensionNumbers) -> jax.Array:
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=numbers)
    return _unit_rms(muon.update(momentum, muon.init(momentum))[0], numbers)


def _unit_rms(direction: jax.Array, numbers: MuonDimensionNumbers) -> jax.Array:
    # Each matrix of a stack is scaled alone, so that scanning layers changes nothing.
    axes = np.hstack([numbers.reduction_axis, numbers.output_axis]).tolist()
    rms = jnp.sqrt(jnp.mean(direction**2, axis=axes, keepdims=True))
    return direction / jnp.where(rms > 0, rms, 1)


def _local_muon(dimensions: Any, beta: jax.typing.ArrayLike) -> optax.GradientTransformation:
    """optax's Muon direction of a worker's own gradients. Other leaves pass through."""

    def for_tree(tree: Any) -> optax.GradientTransformation:
        mask = _map_with_dimensions(lambda _, numbers: numbers is not None, tree, dimensions)
        covered = _map_with_dimensions(lambda _, n: n or optax.MaskedNode(), tree, dimensions)
        muon = optax.contrib.scale_by_muon(beta=beta, weight_dimension_numbers=lambda _: covered)
        return optax.masked(muon, lambda _: mask)

    def init(params: optax.Params) -> optax.OptState:
        _checks.floating(params)
        return for_tree(params).init(_trees.float32(params))

    def update(updates: optax.Updates, state: optax.OptState, params: Any = None) -> Any:
        return for_tree(updates).update(_trees.float32(updates), state)

    return optax.GradientTransformation(init, update)
