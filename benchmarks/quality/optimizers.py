"""The optimizers under comparison. Each takes a schedule, then its own settings."""

import functools
from collections.abc import Callable
from typing import Any

import optax

import demo_optax as dx

AXIS = "dp"
CLIP = optax.clip_by_global_norm(1.0)
WEIGHT_DECAY = 0.1
B2 = 0.95
# The recorded runs of the 1-bit optimizers had dense steps in float32.
ONEBIT = {"b2": B2, "warmup_dtype": "float32"}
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


def diloco(rate: Any, *, every: int, **outer: float) -> Transformation:
    """A CPU would widen bfloat16, so its 16 bits are float16."""
    inner = optax.chain(CLIP, INNER_ADAMW(rate, weight_decay=WEIGHT_DECAY))
    nesterov = optax.sgd(outer["outer_rate"], outer["outer_momentum"], nesterov=True)
    exchange = dx.exchange.Dense("float16")
    return dx.local_steps(inner, nesterov, every=every, axis_name=AXIS, exchange=exchange)


def power_sgd(rate: Any, *, rank: int) -> Transformation:
    adam = optax.adamw(rate, b2=B2, weight_decay=WEIGHT_DECAY)
    return optax.chain(CLIP, dx.compressed_mean(dx.exchange.LowRank(rank, "float16"), AXIS), adam)


OPTIMIZERS: dict[str, Callable[..., Transformation]] = {
    "adamw": functools.partial(dense, optax.adamw, b2=B2),
    "lamb": functools.partial(dense, optax.lamb, b2=B2, eps=1e-8),
    "muon": functools.partial(dense, MUON),
    "demo": functools.partial(compressed, dx.demo),
    "onebit_adam": functools.partial(compressed, dx.onebit_adam, **ONEBIT),
    "onebit_lamb": functools.partial(compressed, dx.onebit_lamb, **ONEBIT),
    "zero_one_adam": functools.partial(compressed, dx.zero_one_adam, **ONEBIT),
    "local_demo": functools.partial(compressed, dx.local_demo),
    "diloco": diloco,
    "power_sgd": power_sgd,
}
