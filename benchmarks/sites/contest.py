"""The race's model and optimizers, and the steps that each needs, found in one process."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import demo_optax as dx
from benchmarks.slow_link.optimizers import ADAM, CLIP, bfloat16_mean, rate
from examples.lm import text
from examples.lm.model import LanguageModel

CONTEXT, SITES, ROWS, VALIDATION_ROWS, VALIDATE_EVERY = 64, 2, 4, 64, 16

Settings = dict[str, Any]


def adamw(peak: float, axis_name: str) -> optax.GradientTransformation:
    # XLA:CPU would pay the round trip for each leaf.
    one_all_reduce = optax.flatten(optax.stateless(bfloat16_mean))
    return optax.chain(one_all_reduce, CLIP, optax.adamw(rate(peak), **ADAM))


def local_demo(peak: float, axis_name: str | None, **rounds: Any) -> optax.GradientTransformation:
    settings = {"top_k": 168, "fast_muon": True, "weight_decay": 0.1}
    return dx.local_demo(rate(peak), axis_name=axis_name, **settings, **rounds)


def diloco(
    peak: float, axis_name: str | None, momentum: float, **rounds: Any
) -> optax.GradientTransformation:
    inner, outer = optax.adamw(rate(peak), **ADAM), optax.sgd(1.0, momentum, nesterov=True)
    exchange = dx.exchange.Dense("bfloat16")
    return dx.local_steps(inner, outer, exchange=exchange, axis_name=axis_name, **rounds)


DENSE, OURS, PEER = "AdamW, bfloat16", "local_demo", "DiLoCo"
ENTRANTS: dict[str, Callable[..., Any]] = {DENSE: adamw, OURS: local_demo, PEER: diloco}
_OURS = {"peak": 0.002, "every": 16, "overlap": 4}
# For each link's Mbit/s. DiLoCo's hide the link at 60 ms a step, and suit no other speed as well.
SETTINGS: dict[str, dict[int, Settings]] = {
    DENSE: {20: {"peak": 0.001}, 100: {"peak": 0.001}},
    OURS: {20: _OURS, 100: _OURS},
    PEER: {
        20: {"peak": 0.0005, "every": 128, "overlap": 128, "momentum": 0.0},
        100: {"peak": 0.0005, "every": 48, "overlap": 48, "momentum": 0.0},
    },
}


class Task:
    """The slow-link benchmark's model and batches."""

    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        self.seed, (self.training, validation) = seed, text.split(text.read(args.text), CONTEXT)
        self.held_out = text.evenly_spaced(validation, VALIDATION_ROWS, CONTEXT)
        model = LanguageModel(width=args.width, layers=args.layers, rngs=nnx.Rngs(seed))
        graph, self.params = nnx.split(model)
        self.loss = jax.jit(lambda params, batch: nnx.merge(graph, params).loss(batch))

    def batches(self, step: int) -> np.ndarray:
        rows = text.batch(self.training, SITES * ROWS, CONTEXT, self.seed, step)
        return rows.reshape(SITES, ROWS, -1)


def steps_to_target(name: str, settings: Settings, seed: int, most: int, args: Any) -> int | None:
    """The steps until the validation loss is the target's, or None if `most` are too few."""
    task, tx = Task(args, seed), ENTRANTS[name](axis_name="dp", **settings)
    every, overlap = settings.get("every", VALIDATE_EVERY), settings.get("overlap", 0)
    tx = tx if name.startswith("AdamW") else optax.chain(CLIP, tx)
    grad = jax.custom_batching.sequential_vmap(jax.grad(task.loss))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @functools.partial(jax.vmap, in_axes=(None, 0, 0), out_axes=(None, 0), axis_name="dp")
    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        updates, state = tx.update(grad(dx.local_params(params, state, "dp"), batch), state, params)
        return jax.lax.pmean(optax.apply_updates(params, updates), "dp"), state

    params = task.params
    state = jax.jit(jax.vmap(tx.init, None, axis_size=SITES, axis_name="dp"))(params)
    for count in range(1, most + 1):
        params, state = step(params, state, task.batches(count - 1))
        if (count - overlap) % every == 0 and task.loss(params, task.held_out) <= args.target:
            return count
    return None


def in_words(settings: Settings) -> str:
    return ", ".join(f"{'rate' if name == 'peak' else name} {x}" for name, x in settings.items())


def finalists(name: str, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each link, an entrant's settings and the steps that it needs with them on seed 1."""
    found: dict[str, dict[str, Any]] = {}
    for megabits in args.megabits:
        settings = SETTINGS[name][megabits]
        known = [x["steps"] for x in found.values() if x["settings"] == settings]
        steps = known[0] if known else steps_to_target(name, settings, 1, args.most_steps, args)
        found[f"{megabits} Mbit/s"] = {"settings": settings, "steps": steps}
    return found
