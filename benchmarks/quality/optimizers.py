"""The optimizers under comparison. Each takes a schedule, then its own settings."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import demo_optax as dx
from benchmarks.quality import baselines

AXIS = "dp"
CLIP = optax.clip_by_global_norm(1.0)
WEIGHT_DECAY = 0.1
B2 = 0.95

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


def diloco(rate: Any, **settings: Any) -> Transformation:
    inner = optax.chain(CLIP, optax.adamw(rate, b2=B2, weight_decay=WEIGHT_DECAY))
    return baselines.diloco(inner, axis_name=AXIS, **settings)


def power_sgd(rate: Any, *, rank: int) -> Transformation:
    adam = optax.adamw(rate, b2=B2, weight_decay=WEIGHT_DECAY)
    return optax.chain(CLIP, baselines.power_sgd_mean(rank, AXIS), adam)


OPTIMIZERS: dict[str, Callable[..., Transformation]] = {
    "adamw": functools.partial(dense, optax.adamw, b2=B2),
    "lamb": functools.partial(dense, optax.lamb, b2=B2, eps=1e-8),
    "muon": functools.partial(dense, optax.contrib.muon, consistent_rms=0.2, adam_b2=B2),
    "demo": functools.partial(compressed, dx.demo),
    "local_muon_then_sign": local_muon_then_sign,
    "demo_then_adam": demo_then_adam,
    "demo_then_muon": demo_then_muon,
    "onebit_adam": functools.partial(compressed, dx.onebit_adam, b2=B2),
    "onebit_lamb": functools.partial(compressed, dx.onebit_lamb, b2=B2),
    "zero_one_adam": functools.partial(compressed, dx.zero_one_adam, b2=B2),
    "diloco": diloco,
    "power_sgd": power_sgd,
}
