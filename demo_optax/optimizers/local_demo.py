"""DeMo on local steps: Muon inside, signs of DCT coefficients between, and momentum outside."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from demo_optax._base import _checks, _notes, _trees
from demo_optax._base._types import PyTree, Scalar, TreeOption
from demo_optax._layout import _labels
from demo_optax._layout._labels import Labels
from demo_optax.compression import matrices
from demo_optax.compression.matrices import View
from demo_optax.exchange._signs import MatrixSigns
from demo_optax.optimizers import _architecture, _finish, _muon, local_steps
from demo_optax.optimizers._architecture import Part
from demo_optax.rounds.equations import Recipe
from demo_optax.rounds.timing import Timing

# Norms and biases take smaller steps than matrices, inside and outside.
_VECTOR_RATE, _VECTOR_GAIN = 0.3, 0.5
# What is far smaller than usual is not scaled up, so that an unused matrix comes to rest.
_LARGEST_BOOST = 1e3
_ROW_DECAY, _TINY = 0.99, 1e-16


def _nesterov(decay: Scalar) -> optax.GradientTransformation:
    unused = isinstance(decay, int | float) and decay == 0
    return optax.identity() if unused else optax.trace(decay, nesterov=True)


def _rescaled(x: jax.Array, view: View, rms: Scalar, floor: Scalar) -> jax.Array:
    size = jnp.maximum(view.rms(x), floor)
    return x * (rms / jnp.where(size > 0, size, 1))


class _Moments(NamedTuple):
    """A worker's momentum, and each row's mean square gradient for the embeddings, by position."""

    momentum: optax.OptState
    row_squares: dict[str, jax.Array]


def _inner(
    rate: optax.ScalarOrSchedule, beta: Scalar, parts: Sequence[Part], labels: Labels
) -> optax.GradientTransformationExtraArgs:
    """Steps with an RMS of the rate, along the Nesterov momentum, as each leaf's rule shapes it."""
    momentum = _nesterov(beta)

    def row_squares(tree: PyTree) -> dict[str, jax.Array]:
        return {
            str(i): jnp.mean(x**2, part.view.columns, keepdims=True)
            for i, (x, part) in enumerate(zip(jax.tree.leaves(tree), parts, strict=True))
            if part.rule == "rows"
        }

    def init(params: optax.Params) -> _Moments:
        moments = _Moments(momentum.init(params), optax.tree.zeros_like(row_squares(params)))
        return _labels.attach(moments, labels)

    def update(
        grads: optax.Updates,
        state: _Moments,
        params: optax.Params,
        *,
        run_step: jax.Array,
        **_: object,
    ) -> tuple[optax.Updates, _Moments]:
        ahead, trace = momentum.update(grads, state.momentum)
        squares = optax.tree.update_moment(row_squares(grads), state.row_squares, _ROW_DECAY, 1)
        leaves = jax.tree.leaves(ahead)
        for i, square in squares.items():
            leaves[int(i)] *= lax.rsqrt(square + _TINY**2)
        ahead = _trees.refill(ahead, leaves)
        size = _finish.current(rate, run_step)

        def step(x: jax.Array, view: View, rule: str) -> jax.Array:
            if rule != "muon":
                return _rescaled(x, view, -size * (1 if view.rows else _VECTOR_RATE), _TINY)
            usual = 1 / math.sqrt(max(view.shape(x.shape)[1:]))
            return _rescaled(matrices.orthogonalize(x, view), view, -size, usual / _LARGEST_BOOST)

        views, rules = [part.view for part in parts], [part.rule for part in parts]
        state = state._replace(momentum=trace, row_squares=squares)
        return _muon.map_matrices(step, ahead, views, rules), state

    return optax.GradientTransformationExtraArgs(init, update)


def _outer(
    rate: optax.ScalarOrSchedule,
    every: int,
    gain: Scalar,
    beta: Scalar,
    weight_decay: optax.ScalarOrSchedule,
    mask: TreeOption,
    views: Sequence[View],
) -> optax.GradientTransformationExtraArgs:
    """Each matrix's mean at an RMS of gain·√every times the rate, with momentum and decay."""
    momentum = _nesterov(beta)

    def update(
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        *,
        run_step: jax.Array,
        **_: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        size, strength = (_finish.current(x, run_step) for x in (rate, weight_decay))
        target = gain * math.sqrt(every) * size

        def rescale(x: jax.Array, view: View) -> jax.Array:
            rms = target * (1 if view.rows else _VECTOR_GAIN)
            return _rescaled(x, view, -rms, target / _LARGEST_BOOST)

        step, state = momentum.update(_muon.map_matrices(rescale, grads, views), state)
        # The decay of `every` steps at once, which cannot overshoot however long a round is.
        shrink = jnp.expm1(-every * size * strength)
        return _finish.add_decay(step, params, shrink, mask), state

    return optax.GradientTransformationExtraArgs(momentum.init, update)


def local_demo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis_name: str | None = None,
    every: int = 4,
    top_k: int = 32,
    delay: int = 0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: TreeOption = None,
    muon_weight_dimension_numbers: TreeOption = None,
    momentum: jax.typing.ArrayLike = 0.7,
    outer_momentum: jax.typing.ArrayLike | None = None,
    outer_gain: jax.typing.ArrayLike | None = None,
    lookahead: jax.typing.ArrayLike = 0.3,
    decay: jax.typing.ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """DeMo with local steps. Its defaults upload 1,000× less than bfloat16 gradients.

    It is `local_steps` with these parts, and so takes `worker_weights` and must come last:

    - Inside, each matrix steps along its orthogonalised Nesterov momentum, as in Muon, with an RMS
      of the rate. An embedding with over twice as many rows as columns is not orthogonalised. As in
      Adam, each of its rows is divided by the usual size of its gradient.
    - An exchange takes the DCT of each 64×64 tile of the progress, and sends the place and the sign
      of the largest coefficient in each of `top_k` groups. Each matrix has one scale.
    - Outside, each matrix's mean is scaled to an RMS of `outer_gain·√every` times the rate, and
      goes through a Nesterov momentum.

    Vectors are neither orthogonalised nor transformed, send 8 times the share of their entries, and
    take smaller steps.

    Args:
        learning_rate: The rate, or a schedule for it over the calls. Start at three times AdamW's.
        axis_name: The axis of the workers. With None there is one worker, which still compresses.
        every: The number of steps between exchanges.
        top_k: How many of a tile's 4,096 coefficients are sent. Each takes
            `1 + ⌈log₂(4096/top_k)⌉` bits.
        delay: With 1, a round's mean is applied a round later, and travels during that round.
        weight_decay: The decoupled weight decay of a step, or a schedule for it. It is applied to
            the shared weights once a round.
        weight_decay_mask: A tree of booleans, or a function from the parameters to one, that
            says which leaves decay.
        muon_weight_dimension_numbers: A tree of `optax.contrib.MuonDimensionNumbers`, or a function
            that returns one. By default they are read from the leaves' paths, shapes and Flax
            metadata. A leaf with None takes the embeddings' rule, or the vectors' if it is one.
        momentum: The decay of each worker's momentum, in [0, 1).
        outer_momentum: The decay of the shared momentum, in [0, 1). By default 0.5, or 0 with a
            delay, which lags as a momentum does. With 0 none is stored, which leaves two float32
            copies of the weights in place of three.
        outer_gain: The size of the shared step. By default `1 − outer_momentum`. A late step
            overshoots sooner, so with a delay that is multiplied by `min(1, 2/√every)`.
        lookahead: The share of its progress that a worker differentiates at, in [0, 1].
        decay: What the progress is multiplied by in each step, in [0, 1]. By default
            `1 − 0.05/√every`.

    Returns:
        An `optax.GradientTransformationExtraArgs`.

    Examples:
        >>> import jax, demo_optax as dx
        >>> params = {"w": jax.ShapeDtypeStruct((1024, 4096), "float32")}
        >>> plan = dx.plan(dx.local_demo(1e-2, axis_name="dp"), params, "dp", 8)
        >>> round(plan.dense_upload / plan.upload_per_step)
        1024

    References:
        Peng et al., DeMo, https://arxiv.org/abs/2411.19870. Psyche's DisTrO also looks ahead, and
        SparseLoCo (Sarfi et al., https://arxiv.org/abs/2508.15706) also compresses local progress.
    """
    _checks.rate("learning_rate", learning_rate)
    _checks.rate("weight_decay", weight_decay)
    _checks.size("every", every)
    _checks.size("top_k", top_k)
    _checks.number("momentum", momentum, 0, 1)
    _checks.choice("delay", delay, (0, 1))
    outer_momentum = (0.0 if delay else 0.5) if outer_momentum is None else outer_momentum
    _checks.number("outer_momentum", outer_momentum, 0, 1)
    if outer_gain is None:
        outer_gain = (1 - outer_momentum) * min(1, 2 / math.sqrt(every) if delay else 1)
    _checks.number("outer_gain", outer_gain, 0)
    decay = 1 - 0.05 / math.sqrt(every) if decay is None else decay
    local_steps.check(every, delay, lookahead, decay)
    _architecture.is_auto(muon_weight_dimension_numbers)

    def recipe(params: optax.Params, labels: Labels = ()) -> Recipe:
        labels = _architecture.labels_of(params, labels)
        parts = _architecture.read(params, muon_weight_dimension_numbers, labels)
        _notes.add(params, lambda: ({"rule": part.rule} for part in parts))
        inner, views = _inner(learning_rate, momentum, parts, labels), [part.view for part in parts]
        outer = _outer(
            learning_rate, every, outer_gain, outer_momentum, weight_decay, weight_decay_mask, views
        )
        exchange = MatrixSigns(top_k, tuple(views))
        decaying = _finish.decaying(params, weight_decay_mask)
        # A store holds these under these names. Leave a new one out while it has its default.
        settings = {
            "top_k": top_k,
            "momentum": momentum,
            "outer_momentum": outer_momentum,
            "outer_gain": outer_gain,
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
            "weight_decay_mask": "".join("1" if decays else "0" for decays in decaying),
            "muon_weight_dimension_numbers": " ".join(f"{v.rows}{v.columns}" for v in views),
        }
        timing = Timing(every, delay * every)
        return Recipe(inner, outer, exchange, timing, lookahead, decay, axis_name, settings)

    return local_steps.LocalSteps.of(recipe)
