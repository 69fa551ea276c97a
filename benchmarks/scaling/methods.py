"""The methods under comparison: what is fixed, and first guesses of what is searched."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import demo_optax as dx
from benchmarks.quality.optimizers import AXIS, CLIP, MUON, compressed, dense
from benchmarks.scaling.sparse_loco import SparseLoCo

Numbers = dict[str, Any]
Transformation = optax.GradientTransformation


@dataclasses.dataclass(frozen=True)
class Method:
    """A dense method is the same on any number of workers, so it has one."""

    make: Callable[..., Transformation]
    guess: Numbers
    fixed: Numbers = dataclasses.field(default_factory=dict)
    workers: int = 4

    def transformation(self, numbers: Numbers) -> Transformation:
        return self.make(**self.fixed, **numbers)

    def whole_rounds(self, steps: int) -> int:
        """The most steps that end with a round landing."""
        every, overlap = self.fixed.get("every", 1), self.fixed.get("overlap", 0)
        return (steps - overlap) // every * every + overlap


def _inner(rate: Any, **numbers: Any) -> Transformation:
    return optax.chain(CLIP, optax.adamw(rate, b2=0.99, **numbers))


def _diloco(*, every: int, outer_rate: Any, outer_momentum: Any, **inner: Any) -> Transformation:
    outer = optax.sgd(outer_rate, outer_momentum, nesterov=True)
    exchange = dx.exchange.Dense("float16")
    return dx.local_steps(_inner(**inner), outer, every=every, axis_name=AXIS, exchange=exchange)


def _sparse_loco(
    *, every: int, top_k: int, outer_rate: Any, decay: Any, **inner: Any
) -> Transformation:
    mean = dx.compressed_mean(SparseLoCo(top_k, decay), AXIS)
    return dx.local_steps(_inner(**inner), optax.chain(mean, optax.sgd(outer_rate)), every=every)


_ADAMW = {"rate": 0.0032, "weight_decay": 0.07, "b1": 0.77, "b2": 0.992}
_MUON = {"rate": 0.011, "weight_decay": 0.077, "beta": 0.91}
_DENSE_KL_SHAMPOO = {"rate": 0.003, "weight_decay": 0.1, "momentum": 0.85}
_DILOCO = {"rate": 0.0031, "weight_decay": 0.11, "b1": 0.84}
_DILOCO |= {"outer_rate": 0.83, "outer_momentum": 0.68}
_SPARSE_LOCO = {"rate": 0.0046, "weight_decay": 0.059, "b1": 0.8, "outer_rate": 1.27, "decay": 0.84}
# Ours keep their defaults for all other numbers.
_WITH_MUON = {"rate": 0.011, "weight_decay": 0.023}
_WITH_KL_SHAMPOO = {"rate": 0.008, "weight_decay": 0.032}
_RARE = {"every": 16, "top_k": 168, "overlap": 4}
_KL_SHAMPOO = _RARE | {"inner": "kl_shampoo"}


def _ours(fixed: Numbers, guess: Numbers, workers: int = 4) -> Method:
    make = functools.partial(compressed, dx.local_demo)
    return Method(make, guess, fixed | {"fast_muon": True}, workers)


def _dense_kl_shampoo(rate: Any, *, weight_decay: Any, momentum: Any) -> Transformation:
    """`local_demo`'s inner rule as a whole optimizer, with no rounds and no compression."""
    ours = dx.local_demo(1.0, momentum=momentum, inner="kl_shampoo")

    def update(grads: Any, state: Any, params: Any) -> Any:
        steps, state = ours.recipe(params).inner.update(grads, state, params, run_step=0)
        return optax.tree.scale(-1, steps), state

    return optax.chain(
        Transformation(lambda params: ours.recipe(params).inner.init(params), update),
        optax.add_decayed_weights(weight_decay, lambda x: jax.tree.map(lambda y: y.ndim > 1, x)),
        optax.scale_by_learning_rate(rate),
    )


# These take the numbers that were found for a `top_k` of 168.
LADDER = {
    f"local_demo 16/{top_k}": _ours(_RARE | {"top_k": top_k}, _WITH_MUON)
    for top_k in (32, 512, 1024, 2048, 4096)
}
METHODS = {
    "AdamW": Method(functools.partial(dense, optax.adamw), _ADAMW, workers=1),
    "Muon": Method(functools.partial(dense, MUON), _MUON, workers=1),
    "DiLoCo": Method(_diloco, _DILOCO, {"every": 32}),
    "SparseLoCo": Method(_sparse_loco, _SPARSE_LOCO, {"every": 16, "top_k": 72}),
    "KL-Shampoo": Method(functools.partial(dense, _dense_kl_shampoo), _DENSE_KL_SHAMPOO, workers=1),
    "local_demo 4/32": _ours({"every": 4, "top_k": 32}, _WITH_MUON),
    "local_demo 16/168": _ours(_RARE, _WITH_MUON),
    "local_demo 16/168, KL-Shampoo": _ours(_KL_SHAMPOO, _WITH_KL_SHAMPOO),
    "local_demo 16/168, 16 workers": _ours(_RARE, _WITH_MUON, workers=16),
    "local_demo 16/168, KL-Shampoo, 16 workers": _ours(_KL_SHAMPOO, _WITH_KL_SHAMPOO, workers=16),
    **LADDER,
}
