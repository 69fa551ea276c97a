"""1-bit LAMB: LAMB for a warm-up, then frozen trust ratios that a fresh variance adjusts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax import hooks
from demo_optax._base import _checks, _trees
from demo_optax._base._types import TreeOption
from demo_optax._compiler import _branches
from demo_optax._compiler._branches import PASSING, branch
from demo_optax._layout._stacks import Stacked
from demo_optax.exchange import OneBitErrors
from demo_optax.kernels import fusion
from demo_optax.optimizers import _adam, _finish

# An `average_count` that has the next step measure the trust ratios, frozen or not.
NOT_MEASURED = -1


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
    errors: OneBitErrors


@hooks.metrics.register(OneBitLambState)
def _metrics(state: OneBitLambState) -> dict[str, jax.Array]:
    names = ["/".join(_trees.param_name(path)) for path, _ in jax.tree.leaves_with_path(state.mu)]
    coefficients = state.layers.coefficient
    by_leaf = {f"lamb/coefficient/{name}": coefficients[..., i] for i, name in enumerate(names)}
    return {"onebit/phase": state.phase} | by_leaf


def _norms(tree: Stacked) -> jax.Array:
    return jnp.sqrt(tree.reduce(lambda leaf: jnp.sum(leaf**2)))


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 1)


def momentum_scales(mu: Stacked) -> jax.Array:
    sizes = jnp.sqrt(_adam.leaf_means(jax.tree.map(jnp.square, mu)))
    return _ratio(_adam.mean_of_positive(sizes), sizes)


def onebit_lamb(
    learning_rate: optax.ScalarOrSchedule,
    *,
    freeze_step: int,
    axis_name: str | None = None,
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: TreeOption = None,
    bias_correction: bool = True,
    max_update: jax.typing.ArrayLike | None = 1.0,
    clip_spikes: bool = True,
    min_coeff: jax.typing.ArrayLike = 0.01,
    max_coeff: jax.typing.ArrayLike = 10.0,
    coeff_beta: jax.typing.ArrayLike = 0.9,
    factor_min: jax.typing.ArrayLike = 0.5,
    factor_max: jax.typing.ArrayLike = 4.0,
    factor_threshold: jax.typing.ArrayLike = 0.1,
    warmup_dtype: jax.typing.DTypeLike = "float32",
) -> optax.GradientTransformationExtraArgs:
    """The 1-bit LAMB optimizer, which equals `optax.lamb` with clipped ratios until `freeze_step`.

    After that the momentum travels as signs, and each tensor's coefficient is its warm-up average
    times a factor: the largest ratio of the frozen variance's root to that of a fresh variance,
    which is rebuilt from the exchanged momenta. All workers get the same coefficients.

    The arguments not listed here are those of `onebit_adam`.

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
    rule = _adam.Rule(
        b1, b2, eps, bias_correction, max_update, clip_spikes, axis_name, warmup_dtype, fused=True
    )

    def init(params: optax.Params) -> OneBitLambState:
        def full(value: float, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
            return jnp.full(len(jax.tree.leaves(params)), value, dtype)

        return OneBitLambState(
            **rule.init(params),
            fresh_nu=optax.tree.zeros_like(params, jnp.float32),
            layers=LayerState(full(1), full(0), full(0, jnp.int32), full(1), full(1)),
        )

    @branch("dense", PASSING)
    def warm_up(grads: Stacked, state: OneBitLambState) -> OneBitLambState:
        grads = rule.dense_mean(grads)
        state = rule.adam_step(grads, state)
        return state._replace(fresh_nu=rule.second_moment(state.fresh_nu, grads))

    @branch("onebit")
    def compressed(grads: Stacked, state: OneBitLambState) -> OneBitLambState:
        scales = state.layers.momentum_scale
        own_mu = rule.momentum(state.mu, rule.without_spikes(grads, state.variance))
        scaled, errors = rule.onebit_mean(_adam.scale(own_mu, scales), state.errors)
        mu = _adam.scale(scaled, 1 / scales)
        gain = 1 / (1 - b1)
        implied_grads = jax.tree.map(lambda new, old: (new - b1 * old) * gain, mu, state.mu)
        fresh_nu = fusion.unfused(rule.second_moment(state.fresh_nu, implied_grads))
        mu = fusion.after(fresh_nu, mu)
        phase = jnp.int32(_adam.ONEBIT)
        return state._replace(phase=phase, mu=mu, fresh_nu=fresh_nu, errors=errors)

    def directions(
        state: OneBitLambState, decay: Stacked, frozen: jax.typing.ArrayLike
    ) -> tuple[Stacked, Stacked]:
        """Adam's direction, without and with weight decay."""
        adam = rule.direction(state.mu, state.variance, state.count, frozen)
        return adam, optax.tree.add(adam, decay)

    @branch("dense", PASSING)
    def trust_ratios(
        params: Stacked, strengths: jax.Array, state: OneBitLambState
    ) -> OneBitLambState:
        param_norms = _norms(params)
        _, direction = directions(state, _adam.scale(params, strengths), state.count > freeze_step)
        direction_norms = _norms(direction)
        defined = (param_norms > 0) & (direction_norms > 0)
        trust = jnp.clip(_ratio(param_norms, direction_norms), min_coeff, max_coeff)
        average = coeff_beta * state.layers.average + (1 - coeff_beta) * trust
        layers = state.layers._replace(
            coefficient=jnp.where(defined, trust, 1),
            average=jnp.where(defined, average, state.layers.average),
            average_count=jnp.maximum(state.layers.average_count, 0) + defined.astype(jnp.int32),
            momentum_scale=momentum_scales(state.mu),
        )
        return state._replace(layers=layers)

    @branch("onebit")
    def adjusted_ratios(
        params: Stacked, strengths: jax.Array, state: OneBitLambState
    ) -> OneBitLambState:
        layers = state.layers
        variance = state.variance
        frozen = rule.root(variance.nu, variance.count)
        ratios = optax.tree.div(frozen, rule.root(state.fresh_nu, state.count))
        factor = ratios.reduce(lambda ratio: jnp.max(ratio, initial=0))
        if not (isinstance(weight_decay, int | float) and weight_decay == 0):
            # The part of the step that is weight decay needs no adjustment.
            both = directions(state, _adam.scale(params, strengths), True)
            adam_share = jnp.minimum(1, _ratio(*map(_norms, both)))
            factor = adam_share * factor + (1 - adam_share)
        factor = jnp.clip(factor, factor_min, factor_max)
        change = factor_threshold * layers.factor
        factor = jnp.clip(factor, layers.factor - change, layers.factor + change)
        average = _ratio(layers.average, rule.correction(coeff_beta, layers.average_count))
        average = jnp.where(layers.average_count > 0, average, 1)
        return state._replace(layers=layers._replace(coefficient=average * factor, factor=factor))

    def step(
        params: optax.Params, grads: Stacked, state: OneBitLambState
    ) -> tuple[Stacked, OneBitLambState]:
        rate, strength = (_finish.current(x, state.count) for x in (learning_rate, weight_decay))
        strengths = jnp.where(jnp.array(_finish.decaying(params, weight_decay_mask)), strength, 0)
        weights = grads.alike(_trees.float32(params))
        state = state._replace(count=optax.safe_increment(state.count))
        frozen = state.count > freeze_step
        moments = [functools.partial(fn, grads) for fn in (warm_up, compressed)]
        ratios = [
            functools.partial(fn, weights, strengths) for fn in (trust_ratios, adjusted_ratios)
        ]
        measured = jnp.all(state.layers.average_count != NOT_MEASURED)
        state = _branches.in_turn(state, (frozen, moments), (frozen & measured, ratios))
        _, direction = directions(state, _adam.scale(weights, strengths), frozen)
        return _adam.scale(direction, -rate * state.layers.coefficient), state

    def update(
        updates: optax.Updates, state: OneBitLambState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, OneBitLambState]:
        _checks.has_params("onebit_lamb", params)
        updates, state = _adam.on_stacks(functools.partial(step, params), axis_name, updates, state)
        return _trees.as_updates(updates, params), state

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
