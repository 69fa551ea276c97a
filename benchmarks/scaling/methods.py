"""The methods under comparison: what is fixed, and first guesses of what is searched."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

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
_DILOCO = {"rate": 0.0031, "weight_decay": 0.11, "b1": 0.84}
_DILOCO |= {"outer_rate": 0.83, "outer_momentum": 0.68}
_SPARSE_LOCO = {"rate": 0.0046, "weight_decay": 0.059, "b1": 0.8, "outer_rate": 1.27, "decay": 0.84}
# The gain is not searched, since the rate and the look-ahead together can stand in for it.
_DEFAULTS = {"rate": 0.007, "weight_decay": 0.05, "momentum": 0.7, "outer_momentum": 0.35}
_DEFAULTS |= {"lookahead": 0.35, "decay": 0.9875}
_LONG_RUN = {"rate": 0.011, "weight_decay": 0.02, "momentum": 0.85, "outer_momentum": 0.05}
_LONG_RUN |= {"lookahead": 0.2, "decay": 0.992}
_FEW_BYTES = _LONG_RUN | {"rate": 0.0095, "outer_momentum": 0.02}
_FEW_BYTES |= {"lookahead": 0.25, "decay": 0.9967}
_MANY = _LONG_RUN | {"rate": 0.012, "outer_momentum": 0.08, "lookahead": 0.18, "decay": 0.989}


def _ours(every: int, top_k: int, guess: Numbers, workers: int = 4, overlap: int = 4) -> Method:
    fixed = {"every": every, "top_k": top_k, "overlap": overlap, "fast_muon": True}
    return Method(functools.partial(compressed, dx.local_demo), guess, fixed, workers)


METHODS = {
    "AdamW": Method(functools.partial(dense, optax.adamw), _ADAMW, workers=1),
    "Muon": Method(functools.partial(dense, MUON), _MUON, workers=1),
    "DiLoCo": Method(_diloco, _DILOCO, {"every": 32}),
    "SparseLoCo": Method(_sparse_loco, _SPARSE_LOCO, {"every": 16, "top_k": 72}),
    "local_demo 16/168": _ours(16, 168, _LONG_RUN),
    "local_demo 16/168, near its defaults": _ours(16, 168, _DEFAULTS),
    "local_demo 16/168, 16 workers": _ours(16, 168, _LONG_RUN, workers=16),
    "local_demo 4/256, 16 workers": _ours(4, 256, _MANY, workers=16, overlap=1),
    "local_demo 44/32": _ours(44, 32, _FEW_BYTES),
}
