"""0/1 Adam: ever rarer variance refreshes, then local steps between 1-bit exchanges."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax import _axis, _checks, _trees
from demo_optax.exchange import onebit
from demo_optax.optimizers import _adam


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
    weight_decay_mask: Any = None,
    bias_correction: bool = True,
    max_update: jax.typing.ArrayLike | None = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """The 0/1 Adam optimizer.

    Up to step `var_freeze_step + 1`, dense steps refresh the variance at growing intervals, and
    the steps between them average the gradient at one bit an entry. After that each worker takes
    local steps, and the workers average their progress, at one bit, at growing intervals.

    The parameters stay the same on all workers. A worker's own progress is an offset in its state,
    which `worker_grads` and `local_params` add. So this must come last in its chain: a later
    transformation would not see the offset.

    The arguments not listed here are those of `onebit_adam`.

    Args:
        var_freeze_step: Local steps begin, and the variance is final, at this step plus two.
        local_step_scaler: The interval between exchanges doubles after this many steps.
        var_update_scaler: The interval between refreshes doubles after this many refreshes.
        local_step_clipper: The longest interval between exchanges.
        max_update: A bound on each entry of `m / (√v + ε)` from the first compressed step on. An
            exchange moves no entry by more than this times the sum of the rates that it covers.
            What it cuts off is lost to the momentum too, and 4 trained better than 1.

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
    rule = _adam.Rule(b1, b2, eps, bias_correction, max_update)

    def init(params: optax.Params) -> ZeroOneAdamState:
        return ZeroOneAdamState(
            count=jnp.zeros((), jnp.int32),
            phase=jnp.int32(_adam.DENSE),
            variance=_adam.init_variance(params),
            mu=_trees.float32_zeros(params),
            offset=_trees.float32_zeros(params),
            mu_offset=_trees.float32_zeros(params),
            rate_sum=jnp.zeros((), jnp.float32),
            variance_interval=Interval(jnp.int32(1), jnp.int32(0)),
            exchange_interval=Interval(jnp.int32(1), jnp.int32(0)),
            errors=onebit.init(params, axis_name),
        )

    @_axis.branch("dense")
    def refresh_variance(grads: optax.Updates, state: ZeroOneAdamState, rate: jax.Array) -> Any:
        grads = _axis.mean(grads, axis_name)
        return rate, state._replace(
            phase=jnp.int32(_adam.DENSE),
            mu=rule.momentum(state.mu, grads),
            variance=rule.refresh(state.variance, grads),
            variance_interval=state.variance_interval.use(var_update_scaler),
            errors=carry_over(state.errors, state.count),
        )

    @_axis.branch("onebit")
    def exchange_grads(grads: optax.Updates, state: ZeroOneAdamState, rate: jax.Array) -> Any:
        grads, errors = onebit.mean(grads, state.errors, axis_name)
        return rate, state._replace(
            phase=jnp.int32(_adam.ONEBIT),
            mu=rule.momentum(state.mu, grads),
            errors=carry_over(errors, state.count),
        )

    def carry_over(errors: onebit.OneBitErrors, count: jax.Array) -> onebit.OneBitErrors:
        # Errors of gradients mean nothing to the second phase, which exchanges displacements.
        return onebit.forget(errors, count > var_freeze_step)

    def move(grads: optax.Updates, state: ZeroOneAdamState, rate: jax.Array, due: Any) -> Any:
        """The offsets after a local step. If an exchange is due, in the units that it averages."""
        own_mu = rule.momentum(optax.tree.add(state.mu, state.mu_offset), grads)
        mu_offset = _trees.unfused(optax.tree.sub(own_mu, state.mu))
        # Rebuilt from the new offset, so that the old one can be overwritten without a copy.
        own_mu = optax.tree.add(state.mu, mu_offset)
        direction = rule.direction(own_mu, state.variance, state.count, True)
        offset = optax.tree.add_scale(state.offset, -rate, direction)
        units = jax.tree.map(lambda root: jnp.where(due, root, 1), rule.safe_root(state.variance))
        return optax.tree.mul(offset, units), mu_offset

    def advance(state: ZeroOneAdamState, rate: jax.Array) -> ZeroOneAdamState:
        interval = state.exchange_interval.use(local_step_scaler, local_step_clipper)
        return state._replace(rate_sum=state.rate_sum + rate, exchange_interval=interval)

    @_axis.branch("local")
    def stay_local(grads: optax.Updates, state: ZeroOneAdamState, rate: jax.Array) -> Any:
        return jnp.zeros_like(rate), advance(state, rate)._replace(phase=jnp.int32(_adam.LOCAL))

    @_axis.branch("sync")
    def exchange_progress(grads: optax.Updates, state: ZeroOneAdamState, rate: jax.Array) -> Any:
        state = advance(state, rate)
        progress, errors = onebit.mean(state.offset, state.errors, axis_name)
        # The momentum that makes the mean progress in one step, at the sum of the rates.
        mu = optax.tree.scale(-rule.correction(b1, state.count) / state.rate_sum, progress)
        return state.rate_sum, state._replace(
            phase=jnp.int32(_adam.ONEBIT),
            mu=mu,
            rate_sum=jnp.zeros_like(state.rate_sum),
            errors=errors,
            # Zeros that wait for the offset's last reader can take its place without a copy.
            offset=optax.tree.scale(0.0, errors.worker),
            mu_offset=optax.tree.zeros_like(state.mu_offset),
        )

    def update(
        updates: optax.Updates, state: ZeroOneAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, ZeroOneAdamState]:
        _checks.has_params("zero_one_adam", params)
        _axis.require_local(updates, axis_name)
        rate, strength = (_adam.current(x, state.count) for x in (learning_rate, weight_decay))
        count = optax.safe_increment(state.count)
        state = state._replace(
            count=count,
            offset=_axis.vary(state.offset, axis_name),
            mu_offset=_axis.vary(state.mu_offset, axis_name),
            errors=onebit.localize(state.errors, axis_name),
        )
        refresh_due = count % state.variance_interval.steps == 0
        # A window whose rates are all zero has no progress to share.
        exchange_due = (count % state.exchange_interval.steps == 0) & (state.rate_sum + rate > 0)
        first_phase, grads = count - 1 <= var_freeze_step, _trees.float32(updates)
        # Apart from the switch, since XLA:CPU copies what one branch both reads and returns.
        offset, mu_offset = lax.cond(
            first_phase,
            lambda: (state.offset, state.mu_offset),
            lambda: move(grads, state, rate, exchange_due),
        )
        # Each branch returns the rate at which the shared weights follow the shared momentum.
        shared_rate, state = lax.switch(
            jnp.where(first_phase, jnp.where(refresh_due, 0, 1), jnp.where(exchange_due, 3, 2)),
            (refresh_variance, exchange_grads, stay_local, exchange_progress),
            grads,
            state._replace(offset=offset, mu_offset=mu_offset),
            rate,
        )
        any_compressed = state.variance.count < count
        direction = rule.direction(state.mu, state.variance, count, any_compressed)
        step = optax.tree.scale(-shared_rate, direction)
        step = _adam.add_decay(step, params, -rate * strength, weight_decay_mask)
        return _trees.cast_like(step, params), state

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))
