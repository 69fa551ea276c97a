"""Local steps between exchanges, with each worker's unsent progress carried along."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from demo_optax import _axis, _branches, _checks, _notes, _offsets, _record, _shards, _trees, hooks
from demo_optax._branches import branch
from demo_optax.exchange import Dense, Exchange, _costs, _relayout
from demo_optax.exchange._rounds import Flight, Rounds


class LocalStepsState(NamedTuple):
    """State of `local_steps`, and so of `local_demo`.

    Attributes:
        count: The number of updates so far.
        rounds: The number of rounds that have changed the shared weights.
        contributors: How many workers had a weight above 0 in the last round.
        lookahead: The share of `progress` that a worker adds before it differentiates.
        progress: What this worker has done that is not in the shared weights, sent or not.
        position: This worker's index.
        inner: The state of this worker's own optimizer.
        outer: The state of the shared optimizer.
        flight: With a delay, the payload that is on its way. Otherwise None.
        layout: The parameters' shapes and, with a delay, what the payload's bytes mean.
    """

    count: jax.Array  # type: ignore[assignment]
    rounds: jax.Array
    contributors: jax.Array
    lookahead: jax.Array
    progress: optax.Updates
    position: jax.Array
    inner: optax.OptState
    outer: optax.OptState
    flight: Flight | None
    layout: _record.Record


@hooks.offset.register(LocalStepsState)
def _offset(state: LocalStepsState) -> optax.Updates:
    return optax.tree.scale(state.lookahead, state.progress)


@hooks.metrics.register(LocalStepsState)
def _metrics(state: LocalStepsState) -> dict[str, jax.Array]:
    return {
        "local/progress_norm": jnp.sqrt(_trees.squared_norm(state.progress) / state.position.size),
        "local/rounds": state.rounds,
        "local/contributors": state.contributors,
    }


@hooks.resize.register(LocalStepsState)
def _resize(fresh: LocalStepsState, old: LocalStepsState) -> LocalStepsState:
    before, after = _record.read(old.layout), _record.read(fresh.layout)
    _relayout.check_shapes("progress", fresh.progress, before["shapes"], after["shapes"])
    # A payload leaves `progress` only when it is applied, so dropping one loses nothing.
    return old if before == after else old._replace(flight=fresh.flight, layout=fresh.layout)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `local_steps`, and its equations. `settings` may name what made them."""

    inner: optax.GradientTransformationExtraArgs
    outer: optax.GradientTransformationExtraArgs
    exchange: Exchange
    every: int
    delay: int
    lookahead: Any
    decay: Any
    axis_name: _axis.AxisName
    settings: dict[str, Any] | None = None

    def _rounds(self, tree: Any) -> Rounds:
        layout = _shards.layout(tree, self.axis_name)
        return Rounds(self.exchange, layout, self.axis_name, self.every)

    def _describe(self, rounds: Rounds) -> _record.Record:
        shapes = {"shapes": [split.shape for split in rounds.layout.splits]}
        return _record.make(shapes | (rounds.describe() if self.delay else {}))

    def init(self, params: optax.Params) -> LocalStepsState:
        _checks.floating(params)
        rounds, weights = self._rounds(params), _trees.float32(params)
        _costs.note(self.exchange, params, rounds.layout)
        _notes.add(params, lambda: itertools.repeat({"every": self.every, "delay": self.delay}))
        return LocalStepsState(
            count=jnp.zeros((), jnp.int32),
            rounds=jnp.zeros((), jnp.int32),
            contributors=jnp.zeros((), jnp.int32),
            lookahead=jnp.array(self.lookahead, jnp.float32),
            progress=optax.tree.zeros_like(weights),
            position=jnp.zeros((), jnp.int32),
            inner=self.inner.init(weights),
            outer=self.outer.init(weights),
            flight=rounds.no_flight() if self.delay else None,
            layout=self._describe(rounds),
        )

    def local_step(self, grads: Any, state: LocalStepsState, x: Any, extra: Any) -> LocalStepsState:
        """p ← decay·p + inner's update."""
        own_weights = optax.tree.add(x, _offset(state))
        step, inner = self.inner.update(grads, state.inner, own_weights, **extra)
        progress = optax.tree.add_scale(step, self.decay, state.progress)
        return state._replace(progress=_trees.float32(progress), inner=inner)

    def apply(
        self, mean: Any, weights: jax.Array, state: LocalStepsState, x: Any, extra: Any
    ) -> Any:
        """Outer's update for the gradient −mean(q), unless no one took part."""
        grads = optax.tree.scale(-1.0, _trees.refill(x, mean))
        step, outer = self.outer.update(grads, state.outer, x, **extra)
        contributors = jnp.sum(weights > 0, dtype=jnp.int32)
        step, outer, rounds = jax.tree.map(
            lambda new, old: jnp.where(contributors > 0, new, old),
            (_trees.float32(step), outer, optax.safe_increment(state.rounds)),
            (optax.tree.zeros_like(x), state.outer, state.rounds),
        )
        return step, state._replace(outer=outer, rounds=rounds, contributors=contributors)

    def update(
        self, grads: Any, state: LocalStepsState, params: Any, worker_weights: Any, extra: Any
    ) -> tuple[optax.Updates, LocalStepsState]:
        _axis.require_local(grads, self.axis_name)
        rounds, x = self._rounds(grads), _trees.float32(params)
        if self._describe(rounds).keys() != state.layout.keys():
            raise ValueError(
                "The optimizer state was made for other parameter shapes or, with a delay, for "
                "another worker count, sharding, every or exchange. For the same model, convert it "
                "with demo_optax.resize_workers(state, tx.init(params))."
            )
        weights = _weights(worker_weights, rounds.layout.workers)
        number, phase = state.count // self.every, state.count % self.every
        extra = {"run_step": state.count} | extra
        if state.flight is not None:
            # Outside any branch, and independent of the gradients, so that it can overlap.
            state = state._replace(flight=rounds.fly(state.flight, phase))
        state = self.local_step(_trees.float32(grads), state, x, extra)

        @branch("local")
        def stay_local(state: LocalStepsState) -> Any:
            return optax.tree.zeros_like(x), state._replace(count=optax.safe_increment(state.count))

        @branch("sync", self.every)
        def exchange(state: LocalStepsState) -> Any:
            progress, flight = jax.tree.leaves(state.progress), state.flight
            if flight is None:
                mean, progress = rounds.at_once(progress, weights, number)
                step, state = self.apply(mean, weights, state, x, extra)
            else:
                # The payload has stayed in the progress, and decayed with it.
                mean, progress = rounds.land(flight, progress, self.decay**self.every, number - 1)
                step, state = self.apply(mean, flight.weights, state, x, extra)
                flight = rounds.launch(flight, progress, weights, number)
            progress, count = (
                _trees.refill(state.progress, progress),
                optax.safe_increment(state.count),
            )
            return step, state._replace(progress=progress, flight=flight, count=count)

        step, state = _branches.cond(phase == self.every - 1, exchange, stay_local, state)
        lookahead, position = jnp.array(self.lookahead, jnp.float32), _axis.index(self.axis_name)
        state = state._replace(lookahead=lookahead, position=position)
        return _offsets.final(_trees.as_updates(step, params)), state


def _weights(given: Any, workers: int) -> jax.Array:
    """Scaled to a largest weight of 1. A traced weight that is not above 0 counts as 0."""
    if given is None:
        return jnp.ones(workers, jnp.float32)
    weights = jnp.asarray(given, jnp.float32)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    if weights.shape != (workers,) or not (
        traced or all(0 <= w < math.inf for w in np.asarray(given))
    ):
        raise ValueError(
            f"worker_weights must be {workers} finite numbers of at least 0, one for each worker "
            f"and the same on all of them, got {given!r}."
        )
    weights = lax.select(jnp.isfinite(weights) & (weights > 0), weights, jnp.zeros_like(weights))
    return weights / jnp.where(weights.max() > 0, weights.max(), 1)


def check(every: Any, delay: Any, lookahead: Any, decay: Any) -> None:
    _checks.size("every", every)
    _checks.choice("delay", delay, (0, 1))
    _checks.number("lookahead", lookahead, 0, 1, "[]")
    _checks.number("decay", decay, 0, 1, "[]")


class LocalSteps(optax.GradientTransformationExtraArgs):
    """A transformation that follows a recipe, which may depend on the parameters."""

    recipe: Callable[[optax.Params], Recipe]

    @classmethod
    def of(cls, recipe: Callable[[optax.Params], Recipe]) -> "LocalSteps":
        def update(
            updates: optax.Updates,
            state: LocalStepsState,
            params: optax.Params | None = None,
            *,
            worker_weights: Any = None,
            **extra: Any,
        ) -> tuple[optax.Updates, LocalStepsState]:
            _checks.has_params("An optimizer with local steps", params)
            return recipe(params).update(updates, state, params, worker_weights, extra)

        tx = cls(lambda params: recipe(params).init(params), update)
        tx.recipe = recipe
        return tx


def local_steps(
    inner: optax.GradientTransformation,
    outer: optax.GradientTransformation,
    *,
    every: int,
    axis_name: str | None = None,
    exchange: Exchange = Dense(),  # noqa: B008
    delay: int = 0,
    lookahead: jax.typing.ArrayLike = 1.0,
    decay: jax.typing.ArrayLike = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Each worker steps alone, and every so often their progress moves the shared weights.

    The parameters x stay the same on all workers. Each has its own progress p, and its own state
    of `inner`. In each call:

    1. The gradient is taken at `x + lookahead·p`. `worker_grads` and `local_params` see to that.
    2. `p ← decay·p + inner's update`.
    3. In every `every`-th call, `q = compress(p)` and `p ← p − q`, and x takes the update of
       `outer` for the gradient `−mean(q)`. The other calls return zeros.

    With the defaults and Nesterov SGD outside, that is DiLoCo. With Muon inside it is MuLoCo. It
    must be the last link of its chain. Schedules count calls in `inner`, and rounds in `outer`.
    Both are also given the number of earlier calls, as the extra argument `run_step`.

    `update` takes `worker_weights=`, a number for each worker and the same on all of them. Those of
    a round's last call weigh its mean. A worker at 0 keeps its progress and its payload is never
    read, and a round with no one changes nothing.

    Args:
        inner: Each worker's own optimizer, with its learning rate.
        outer: The shared optimizer.
        every: The number of calls in a round.
        axis_name: The axis of the workers, or None for one worker.
        exchange: One with a single gather or sum, such as `Dense` or `Sparse`. What it does not
            send stays in p. So each round gets a fresh state, whose `count`, if it has one, is the
            round's number.
        delay: With 1, a round's mean is applied a round later, and a part of the payload travels
            in each call between. Until then q stays in p, and decays with it.
        lookahead: The share of its progress that a worker differentiates at, in [0, 1].
        decay: What the progress is multiplied by in each call, in [0, 1].

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import optax, demo_optax as dx
        >>> outer = optax.sgd(0.7, momentum=0.9, nesterov=True)
        >>> diloco = dx.local_steps(optax.adamw(1e-3), outer, every=100, axis_name="dp")

    References:
        Douillard et al., DiLoCo, https://arxiv.org/abs/2311.08105
    """
    check(every, delay, lookahead, decay)
    Rounds.check(exchange)
    inner, outer = map(optax.with_extra_args_support, (inner, outer))
    recipe = Recipe(inner, outer, exchange, every, delay, lookahead, decay, axis_name)
    return LocalSteps.of(lambda _: recipe)
