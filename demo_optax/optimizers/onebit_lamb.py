"""1-bit LAMB: LAMB for a warm-up, then frozen trust ratios that a fresh variance adjusts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax import _axis, _checks, _trees
from demo_optax.exchange import onebit
from demo_optax.optimizers import _adam


class LayerState(NamedTuple):
    """Vectors with one entry for each leaf.

    Attributes:
        coefficient: What multiplied the learning rate in the last step.
        average: The moving average of the warm-up's coefficients.
        average_count: How many coefficients went into that average.
        factor: The adjustment of the average in compressed steps.
        momentum_scale: What brings the momenta to a common size for their shared exchange.
    """

    coefficient: jax.Array
    average: jax.Array
    average_count: jax.Array
    factor: jax.Array
    momentum_scale: jax.Array


class OneBitLambState(NamedTuple):
    """State of `onebit_lamb`. Only `errors` differs between workers."""

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    mu: optax.Updates
    variance: _adam.Variance
    fresh_nu: optax.Updates
    layers: LayerState
    errors: onebit.OneBitErrors


def _norms(tree: optax.Updates) -> jax.Array:
    return jnp.sqrt(_adam.per_leaf(jax.tree.map(lambda leaf: jnp.sum(leaf**2), tree)))


def _scale(tree: optax.Updates, factors: jax.Array) -> optax.Updates:
    return _trees.refill(tree, [leaf * factors[i] for i, leaf in enumerate(jax.tree.leaves(tree))])


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 1)


def onebit_lamb(
    learning_rate: optax.ScalarOrSchedule,
    *,
    freeze_step: int,
    axis_name: str | None = None,
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Any = None,
    bias_correction: bool = True,
    max_update: jax.typing.ArrayLike | None = 1.0,
    min_coeff: jax.typing.ArrayLike = 0.01,
    max_coeff: jax.typing.ArrayLike = 10.0,
    coeff_beta: jax.typing.ArrayLike = 0.9,
    factor_min: jax.typing.ArrayLike = 0.5,
    factor_max: jax.typing.ArrayLike = 4.0,
    factor_threshold: jax.typing.ArrayLike = 0.1,
) -> optax.GradientTransformationExtraArgs:
    """The 1-bit LAMB optimizer, which equals `optax.lamb` with clipped ratios until `freeze_step`.

    After that the momentum travels as signs, and each tensor's coefficient is its warm-up average
    times a factor: the largest ratio of the frozen variance's root to that of a fresh variance,
    which is rebuilt from the exchanged momenta. All workers get the same coefficients.

    The arguments up to `max_update` are those of `onebit_adam`.

    Args:
        min_coeff: The smallest trust ratio in the warm-up.
        max_coeff: The largest trust ratio in the warm-up.
        coeff_beta: The decay of the trust ratio's moving average.
        factor_min: The smallest factor.
        factor_max: The largest factor.
        factor_threshold: The largest relative change of the factor in one step.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, optax, demo_optax as dx
        >>> params = jnp.array([2.0, -2.0])
        >>> tx = dx.onebit_lamb(0.25, freeze_step=100)
        >>> updates, state = tx.update(2 * params, tx.init(params), params)
        >>> [round(x, 3) for x in optax.apply_updates(params, updates).tolist()]
        [1.5, -1.5]

    References:
        Li et al., 1-bit LAMB, https://arxiv.org/abs/2104.06069
    """
    _checks.rate("learning_rate", learning_rate)
    _checks.rate("weight_decay", weight_decay)
    _adam.check_freeze_step("freeze_step", freeze_step)
    _checks.bounds("min_coeff", min_coeff, "max_coeff", max_coeff)
    _checks.bounds("factor_min", factor_min, "factor_max", factor_max)
    _checks.number("coeff_beta", coeff_beta, 0, 1)
    _checks.number("factor_threshold", factor_threshold, 0, 1, "[]")
    rule = _adam.Rule(b1, b2, eps, bias_correction, max_update)

    def init(params: optax.Params) -> OneBitLambState:
        def full(value: float, dtype: Any = jnp.float32) -> jax.Array:
            return jnp.full(len(jax.tree.leaves(params)), value, dtype)

        return OneBitLambState(
            count=jnp.zeros((), jnp.int32),
            phase=jnp.int32(_adam.DENSE),
            variance=_adam.init_variance(params),
            mu=_trees.float32_zeros(params),
            fresh_nu=_trees.float32_zeros(params),
            layers=LayerState(full(1), full(0), full(0, jnp.int32), full(1), full(1)),
            errors=onebit.init(params, axis_name, fused=True),
        )

    def directions(state: OneBitLambState, params: optax.Params, frozen: Any) -> tuple[Any, Any]:
        """Adam's direction, without and with weight decay."""
        adam = rule.direction(state.mu, state.variance, state.count, frozen)
        strength = _adam.current(weight_decay, state.count - 1)
        return adam, _adam.add_decay(adam, params, strength, weight_decay_mask)

    @_axis.branch("dense")
    def warm_up(grads: optax.Updates, state: OneBitLambState) -> OneBitLambState:
        grads = _axis.mean(grads, axis_name)
        return state._replace(
            phase=jnp.int32(_adam.DENSE),
            mu=rule.momentum(state.mu, grads),
            variance=rule.refresh(state.variance, grads),
            # Equal to the variance here, but one array returned twice would be copied.
            fresh_nu=rule.second_moment(state.fresh_nu, grads),
        )

    @_axis.branch("onebit")
    def compressed(grads: optax.Updates, state: OneBitLambState) -> OneBitLambState:
        scales = state.layers.momentum_scale
        scaled = _scale(rule.momentum(state.mu, grads), scales)
        scaled, errors = onebit.mean(scaled, state.errors, axis_name, fused=True)
        mu = _scale(scaled, 1 / scales)
        gain = 1 / (1 - b1)
        implied_grads = jax.tree.map(lambda new, old: (new - b1 * old) * gain, mu, state.mu)
        fresh_nu = _trees.unfused(rule.second_moment(state.fresh_nu, implied_grads))
        # Waiting for the old momentum's last reader lets the new take its place without a copy.
        mu = optax.tree.add_scale(mu, 0.0, fresh_nu)
        phase = jnp.int32(_adam.ONEBIT)
        return state._replace(phase=phase, mu=mu, fresh_nu=fresh_nu, errors=errors)

    @_axis.branch("dense")
    def trust_ratios(state: OneBitLambState, params: optax.Params) -> LayerState:
        param_norms = _norms(_trees.float32(params))
        direction_norms = _norms(directions(state, params, False)[1])
        defined = (param_norms > 0) & (direction_norms > 0)
        trust = jnp.clip(_ratio(param_norms, direction_norms), min_coeff, max_coeff)
        average = coeff_beta * state.layers.average + (1 - coeff_beta) * trust
        sizes = jnp.sqrt(_adam.leaf_means(jax.tree.map(jnp.square, state.mu)))
        return state.layers._replace(
            coefficient=jnp.where(defined, trust, 1),
            average=jnp.where(defined, average, state.layers.average),
            average_count=state.layers.average_count + defined.astype(jnp.int32),
            momentum_scale=_ratio(_adam.mean_of_positive(sizes), sizes),
        )

    @_axis.branch("onebit")
    def adjusted_ratios(state: OneBitLambState, params: optax.Params) -> LayerState:
        layers, variance = state.layers, state.variance
        frozen = rule.root(variance.nu, variance.count)
        ratios = optax.tree.div(frozen, rule.root(state.fresh_nu, state.count))
        factor = _adam.per_leaf(jax.tree.map(lambda ratio: jnp.max(ratio, initial=0), ratios))
        if not (isinstance(weight_decay, int | float) and weight_decay == 0):
            # The part of the step that is weight decay needs no adjustment.
            adam_share = jnp.minimum(1, _ratio(*map(_norms, directions(state, params, True))))
            factor = adam_share * factor + (1 - adam_share)
        factor = jnp.clip(factor, factor_min, factor_max)
        change = factor_threshold * layers.factor
        factor = jnp.clip(factor, layers.factor - change, layers.factor + change)
        average = _ratio(layers.average, rule.correction(coeff_beta, layers.average_count))
        average = jnp.where(layers.average_count > 0, average, 1)
        return layers._replace(coefficient=average * factor, factor=factor)

    def update(
        updates: optax.Updates, state: OneBitLambState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, OneBitLambState]:
        _checks.has_params("onebit_lamb", params)
        _axis.require_local(updates, axis_name)
        rate = _adam.current(learning_rate, state.count)
        state = state._replace(
            count=optax.safe_increment(state.count), errors=onebit.localize(state.errors, axis_name)
        )
        frozen = state.count > freeze_step
        # Two conditionals, since XLA:CPU copies a variance that one branch both reads and returns.
        state = lax.cond(frozen, compressed, warm_up, _trees.float32(updates), state)
        layers = lax.cond(frozen, adjusted_ratios, trust_ratios, state, params)
        state = state._replace(layers=layers)
        # Computed again, since a result of the branches would be a temporary copy of the model.
        _, direction = directions(state, params, frozen)
        return _trees.cast_like(_scale(direction, -rate * state.layers.coefficient), params), state

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
