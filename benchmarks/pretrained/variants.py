"""AdamW, `local_demo`, and `local_demo` without the parts that could harm trained weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import optax

import demo_optax as dx
from benchmarks.quality.optimizers import AXIS, CLIP
from demo_optax.optimizers.local_steps import LocalSteps

Transformation = optax.GradientTransformation


def adamw(rate: Any, b1: Any = 0.9) -> Transformation:
    return optax.chain(dx.dense_mean(AXIS), CLIP, optax.adamw(rate, b1, 0.99, weight_decay=0.0))


def local_demo(
    rate: Any, *, muon: bool = True, rescaled: bool = True, **settings: Any
) -> Transformation:
    """Without Muon, Adam is inside. Without the rescaling, the mean itself is the shared step."""
    ours, changes = dx.local_demo(rate, axis_name=AXIS, fast_muon=True, **settings), {}
    if not muon:
        # Adam's steps have about a third of the size of its rate.
        changes["inner"] = optax.adam(lambda step: 3 * rate(step), 0.7, 0.99)
    if not rescaled:
        changes["outer"] = optax.sgd(1.0, 0.3, nesterov=True)
    tx = LocalSteps.of(lambda *model: dataclasses.replace(ours.recipe(*model), **changes))
    return optax.chain(CLIP, tx)


_on_sites = functools.partial(local_demo, every=8, overlap=2, top_k=168)
VARIANTS: dict[str, Callable[..., Transformation]] = {
    "AdamW": adamw,
    "local_demo": _on_sites,
    "Adam inside": functools.partial(_on_sites, muon=False),
    "no rescaling": functools.partial(_on_sites, rescaled=False),
    "Adam inside, no rescaling": functools.partial(_on_sites, muon=False, rescaled=False),
}
