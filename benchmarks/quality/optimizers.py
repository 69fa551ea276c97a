"""The optimizers under comparison. Each takes a schedule, then its own settings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import demo_optax as dx
from benchmarks.quality import baselines, linen_models
from demo_optax.optimizers.local_steps import LocalSteps

AXIS = "dp"
CLIP = optax.clip_by_global_norm(1.0)
WEIGHT_DECAY = 0.1
B2 = 0.95
MUON = functools.partial(optax.contrib.muon, consistent_rms=0.2, adam_b2=B2)
# A low momentum suits AdamW on these workloads.
INNER_ADAMW = functools.partial(optax.adamw, b1=0.7, b2=B2)

Transformation = optax.GradientTransformation


def dense(stock: Callable[..., Transformation], rate: Any, **settings: Any) -> Transformation:
    settings = {"weight_decay": WEIGHT_DECAY} | settings
    return optax.chain(dx.dense_mean(AXIS), CLIP, stock(rate, **settings))


def compressed(ours: Callable[..., Transformation], rate: Any, **settings: Any) -> Transformation:
    settings = {"weight_decay": WEIGHT_DECAY} | settings
    return optax.chain(CLIP, ours(rate, axis_name=AXIS, **settings))


def demo_then_adam(rate: Any, *, b1: float, b2: float = B2, **settings: Any) -> Transformation:
    adam = optax.adamw(rate, b1=b1, b2=b2, weight_decay=WEIGHT_DECAY)
    return optax.chain(CLIP, dx.scale_by_demo(axis_name=AXIS, **settings), adam)


def demo_then_muon(
    rate: Any, *, beta: float, weight_decay: float = WEIGHT_DECAY, **settings: Any
) -> Transformation:
    muon = optax.contrib.muon(rate, beta=beta, weight_decay=weight_decay, consistent_rms=0.2)
    return optax.chain(CLIP, dx.scale_by_demo(axis_name=AXIS, **settings), muon)


def local_muon_then_sign(
    rate: Any, *, weight_decay: float = WEIGHT_DECAY, **settings: Any
) -> Transformation:
    direction = dx.demo(1.0, axis_name=AXIS, **settings)
    rest = (optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(rate))
    return optax.chain(CLIP, direction, optax.scale(-1.0), optax.scale_by_sign(), *rest)


def local_demo(rate: Any, *, lost: float = 0.0, **settings: Any) -> Transformation:
    """`lost` is the share of the payloads that are left out, at random."""
    tx = compressed(dx.local_demo, rate, **settings)

    def update(grads: optax.Updates, state: Any, params: optax.Params) -> Any:
        key = jax.random.fold_in(jax.random.key(0), state[-1].count)
        arrive = jax.random.bernoulli(key, 1 - lost, (jax.lax.axis_size(AXIS),))
        return tx.update(grads, state, params, worker_weights=arrive)

    return Transformation(tx.init, update) if lost else tx


def local_demo_largest(rate: Any, *, top_k: int) -> Transformation:
    """`local_demo` with DeMo's own selection, which has a scale for each tile."""
    ours = dx.local_demo(rate, axis_name=AXIS, weight_decay=WEIGHT_DECAY)
    exchange = dx.exchange.Sparse(top_k=top_k, value_bits=1, average="workers")
    tx = LocalSteps.of(lambda *model: dataclasses.replace(ours.recipe(*model), exchange=exchange))
    return optax.chain(CLIP, tx)


def local(
    stock: Callable[..., Transformation], rate: Any, *, every: int, **outer: float
) -> Transformation:
    """DiLoCo or MuLoCo. A CPU would widen bfloat16, so their 16 bits are float16."""
    inner = optax.chain(CLIP, stock(rate, weight_decay=WEIGHT_DECAY))
    nesterov = optax.sgd(outer["outer_rate"], outer["outer_momentum"], nesterov=True)
    exchange = dx.exchange.Dense("float16")
    return dx.local_steps(inner, nesterov, every=every, axis_name=AXIS, exchange=exchange)


def sparse_loco(rate: Any, *, every: int, top_k: int, outer_rate: float) -> Transformation:
    inner = optax.chain(CLIP, INNER_ADAMW(rate, weight_decay=WEIGHT_DECAY))
    mean = dx.compressed_mean(baselines.SparseLoCo(top_k), AXIS)
    return dx.local_steps(inner, optax.chain(mean, optax.sgd(outer_rate)), every=every)


def power_sgd(rate: Any, *, rank: int) -> Transformation:
    adam = optax.adamw(rate, b2=B2, weight_decay=WEIGHT_DECAY)
    return optax.chain(CLIP, dx.compressed_mean(dx.exchange.LowRank(rank, "float16"), AXIS), adam)


OPTIMIZERS: dict[str, Callable[..., Transformation]] = {
    "adamw": functools.partial(dense, optax.adamw, b2=B2),
    "lamb": functools.partial(dense, optax.lamb, b2=B2, eps=1e-8),
    "muon": functools.partial(dense, MUON),
    "demo": functools.partial(compressed, dx.demo),
    "local_muon_then_sign": local_muon_then_sign,
    "demo_then_adam": demo_then_adam,
    "demo_then_muon": demo_then_muon,
    "onebit_adam": functools.partial(compressed, dx.onebit_adam, b2=B2),
    "onebit_lamb": functools.partial(compressed, dx.onebit_lamb, b2=B2),
    "zero_one_adam": functools.partial(compressed, dx.zero_one_adam, b2=B2),
    "local_demo": local_demo,
    "local_demo_by_hand": functools.partial(
        local_demo, muon_weight_dimension_numbers=linen_models.by_hand
    ),
    "local_demo_largest": local_demo_largest,
    "diloco": functools.partial(local, INNER_ADAMW),
    "muloco": functools.partial(local, functools.partial(MUON, beta=0.8)),
    "sparse_loco": sparse_loco,
    "power_sgd": power_sgd,
}
