"""0/1 Adam: ever rarer variance refreshes, then local steps between 1-bit exchanges."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from demo_optax import hooks
from demo_optax._base import _checks, _trees
from demo_optax._base._types import TreeOption
from demo_optax._compiler import _branches, _final
from demo_optax._compiler._branches import PASSING, branch
from demo_optax._layout._stacks import Stacked
from demo_optax.exchange import onebit
from demo_optax.kernels import fusion
from demo_optax.optimizers import _adam, _finish


class Interval(NamedTuple):
    """A number of steps that doubles after it has been used often enough."""

    steps: jax.Array
    uses: jax.Array

    def use(self, patience: int, longest: int = 2**29) -> "Interval":
        doubles = self.uses + 1 >= patience
        steps = jnp.minimum(jnp.where(doubles, 2 * self.steps, self.steps), longest)
        return Interval(steps.astype(jnp.int32), jnp.where(doubles, 0, self.uses + 1))


class ZeroOneAdamState(NamedTuple):
    """State of `zero_one_adam`.

    Attributes:
        count: The number of updates so far.
        phase: The kind of communication in the last step.
        mu: The shared momentum, as of the last exchange.
        variance: The shared variance.
        offset: How far this worker has moved from the parameters since the last exchange.
        mu_offset: How far its momentum has moved from `mu`.
        rate_sum: The sum of the learning rates since the last exchange.
        variance_interval: The steps between variance refreshes.
        exchange_interval: The steps between exchanges.
        errors: This worker's compression errors.
    """

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    mu: optax.Updates
    variance: _adam.Variance
    offset: optax.Updates
    mu_offset: optax.Updates
    rate_sum: jax.Array
    variance_interval: Interval
    exchange_interval: Interval
    errors: onebit.OneBitErrors


@hooks.offset.register(ZeroOneAdamState)
def _offset(state: ZeroOneAdamState) -> optax.Updates:
    return state.offset


@hooks.metrics.register(ZeroOneAdamState)
def _metrics(state: ZeroOneAdamState) -> dict[str, jax.Array]:
    """The phase, the two intervals, and how far the workers have moved apart."""
    drift = _trees.squared_norm(state.offset) / state.errors.position.size
    return {
        "onebit/phase": state.phase,
        "zero_one/exchange_interval": state.exchange_interval.steps,
        "zero_one/variance_interval": state.variance_interval.steps,
        "zero_one/local_drift": jnp.sqrt(drift),
    }


def zero_one_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    var_freeze_step: int,
    local_step_scaler: int,
    var_update_scaler: int = 16,
    local_step_clipper: int = 16,
    axis_name: str | None = None,
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: TreeOption = None,
    bias_correction: bool = True,
    max_update: jax.typing.ArrayLike | None = 4.0,
    clip_spikes: bool = True,
    warmup_dtype: jax.typing.DTypeLike = "float32",
) -> optax.GradientTransformationExtraArgs:
    """The 0/1 Adam optimizer.

    Up to step `var_freeze_step + 1`, dense steps refresh the variance at growing intervals, and
    the steps between them average the gradient at one bit an entry. After that each worker takes
    local steps, and the workers average their progress, at one bit, at growing intervals.

    The parameters stay the same on all workers. A worker's own progress is an offset in its state,
    which `worker_grads` and `local_params` add. So this must come last in its chain: a later
    transformation would not see the offset, and `distribute` refuses one.

    The arguments not listed here are those of `onebit_adam`.

    Args:
        var_freeze_step: Local steps begin, and the variance is final, at this step plus two.
        local_step_scaler: The interval between exchanges doubles after this many steps.
        var_update_scaler: The interval between refreshes doubles after this many refreshes.
        local_step_clipper: The longest interval between exchanges.
        max_update: A bound on each entry of `m / (√v + ε)` from the first compressed step on. An
            exchange moves no entry by more than this times the sum of the rates that it covers.
            What it cuts off is lost to the momentum too, so it is looser than 1-bit Adam's.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax.numpy as jnp, optax, demo_optax as dx
        >>> params = jnp.array([1.0, -2.0])
        >>> tx = dx.zero_one_adam(0.5, var_freeze_step=100, local_step_scaler=200)
        >>> updates, state = tx.update(2 * params, tx.init(params), params)
        >>> [round(x, 3) for x in optax.apply_updates(params, updates).tolist()]
        [0.5, -1.5]

    References:
        Lu et al., Maximizing Communication Efficiency for Large-scale Training via 0/1 Adam,
        https://arxiv.org/abs/2202.06009
    """
    _checks.rate("learning_rate", learning_rate)
    _checks.rate("weight_decay", weight_decay)
    _adam.check_freeze_step("var_freeze_step", var_freeze_step)
    _checks.integer("local_step_scaler", local_step_scaler)
    _checks.integer("var_update_scaler", var_update_scaler)
    _checks.integer("local_step_clipper", local_step_clipper)
    rule = _adam.Rule(
        b1, b2, eps, bias_correction, max_update, clip_spikes, axis_name, warmup_dtype
    )

    def init(params: optax.Params) -> ZeroOneAdamState:
        return ZeroOneAdamState(
            **rule.init(params),
            offset=optax.tree.zeros_like(params, jnp.float32),
            mu_offset=optax.tree.zeros_like(params, jnp.float32),
            rate_sum=jnp.zeros((), jnp.float32),
            variance_interval=Interval(jnp.int32(1), jnp.int32(0)),
            exchange_interval=Interval(jnp.int32(1), jnp.int32(0)),
        )

    @branch("dense", PASSING)
    def refresh_variance(grads: Stacked, state: ZeroOneAdamState) -> ZeroOneAdamState:
        return rule.adam_step(rule.dense_mean(grads), state)._replace(
            variance_interval=state.variance_interval.use(var_update_scaler),
            errors=carry_over(state.errors, state.count),
        )

    @branch("onebit", PASSING)
    def exchange_grads(grads: Stacked, state: ZeroOneAdamState) -> ZeroOneAdamState:
        grads, errors = rule.onebit_mean(rule.without_spikes(grads, state.variance), state.errors)
        return state._replace(
            phase=jnp.int32(_adam.ONEBIT),
            mu=rule.momentum(state.mu, grads),
            errors=carry_over(errors, state.count),
        )

    def carry_over(errors: onebit.OneBitErrors, count: jax.Array) -> onebit.OneBitErrors:
        # Errors of gradients mean nothing to the second phase, which exchanges displacements.
        return onebit.forget(errors, count > var_freeze_step)

    def local_step(grads: Stacked, rate: jax.Array, state: ZeroOneAdamState) -> ZeroOneAdamState:
        grads = rule.without_spikes(grads, state.variance)
        own_mu = rule.momentum(optax.tree.add(state.mu, state.mu_offset), grads)
        mu_offset = fusion.unfused(optax.tree.sub(own_mu, state.mu))
        own_mu = optax.tree.add(state.mu, mu_offset)
        direction = rule.direction(own_mu, state.variance, state.count, True)
        return state._replace(
            offset=optax.tree.add_scale(state.offset, -rate, direction),
            mu_offset=mu_offset,
            rate_sum=state.rate_sum + rate,
            exchange_interval=state.exchange_interval.use(local_step_scaler, local_step_clipper),
        )

    @branch("local")
    def stay_local(state: ZeroOneAdamState) -> ZeroOneAdamState:
        # A constant would leave no operation to carry the branch's name.
        return state._replace(phase=jnp.maximum(state.phase, _adam.LOCAL))

    @branch("sync", local_step_clipper)
    def exchange_progress(state: ZeroOneAdamState) -> ZeroOneAdamState:
        # The paper's u: the sum of the local momenta, each times its rate, with the sign of a step.
        progress = optax.tree.mul(state.offset, rule.safe_root(state.variance))
        progress, errors = rule.onebit_mean(progress, state.errors)
        return state._replace(
            phase=jnp.int32(_adam.ONEBIT),
            # The momentum that makes the mean progress in one step, at the sum of the rates.
            mu=optax.tree.scale(-rule.correction(b1, state.count) / state.rate_sum, progress),
            rate_sum=jnp.zeros_like(state.rate_sum),
            errors=errors,
            offset=fusion.after(errors.worker, optax.tree.zeros_like(state.offset)),
            mu_offset=optax.tree.zeros_like(state.mu_offset),
        )

    def step(
        rate: jax.Array, grads: Stacked, state: ZeroOneAdamState
    ) -> tuple[Stacked, ZeroOneAdamState]:
        count = optax.safe_increment(state.count)
        rate_sum = state.rate_sum + rate
        first_phase = count - 1 <= var_freeze_step
        refresh_due = count % state.variance_interval.steps == 0
        # A window whose rates are all zero has no progress to share.
        exchange_due = (count % state.exchange_interval.steps == 0) & (rate_sum > 0)
        late = ~first_phase
        state = _branches.in_turn(
            state._replace(count=count),
            _branches.at_most_one(
                (first_phase & refresh_due, functools.partial(refresh_variance, grads)),
                (first_phase & ~refresh_due, functools.partial(exchange_grads, grads)),
            ),
            _branches.at_most_one((late, functools.partial(local_step, grads, rate))),
            _branches.at_most_one(
                (late & exchange_due, exchange_progress), (late & ~exchange_due, stay_local)
            ),
        )
        shared_rate = jnp.where(first_phase, rate, jnp.where(exchange_due, rate_sum, 0))
        direction = rule.direction(state.mu, state.variance, count, state.variance.count < count)
        return optax.tree.scale(-shared_rate, direction), state

    def update(
        updates: optax.Updates, state: ZeroOneAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, ZeroOneAdamState]:
        _checks.has_params("zero_one_adam", params)
        rate, strength = (_finish.current(x, state.count) for x in (learning_rate, weight_decay))
        updates, state = _adam.on_stacks(functools.partial(step, rate), axis_name, updates, state)
        updates = _finish.add_decay(updates, params, -rate * strength, weight_decay_mask)
        return _final.mark(_trees.as_updates(updates, params)), state

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
