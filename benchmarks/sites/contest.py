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


def adamw(peak: float, axis_name: str) -> optax.GradientTransformation:
    # XLA:CPU would pay the round trip for each leaf.
    one_all_reduce = optax.flatten(optax.stateless(bfloat16_mean))
    return optax.chain(one_all_reduce, CLIP, optax.adamw(rate(peak), **ADAM))


def local_demo(peak: float, axis_name: str | None) -> optax.GradientTransformation:
    rounds = {"every": 16, "top_k": 168, "delay": 1}
    return dx.local_demo(rate(peak), weight_decay=0.1, axis_name=axis_name, **rounds)


def diloco(peak: float, axis_name: str | None) -> optax.GradientTransformation:
    inner, outer = optax.adamw(rate(peak), **ADAM), optax.sgd(1.0, momentum=0.5, nesterov=True)
    exchange = dx.exchange.Dense("float16")
    return dx.local_steps(inner, outer, every=48, exchange=exchange, axis_name=axis_name)


# Each optimizer, and the rates of its search.
ENTRANTS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "AdamW, bfloat16": (adamw, (0.001, 0.0005, 0.002)),
    "local_demo": (local_demo, (0.003, 0.0015, 0.006)),
    "DiLoCo": (diloco, (0.001, 0.0005, 0.002)),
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


def steps_to_target(name: str, peak: float, seed: int, most: int, args: argparse.Namespace) -> Any:
    """The steps until the validation loss is the target's, or None if `most` are too few."""
    task, tx = Task(args, seed), ENTRANTS[name][0](peak, "dp")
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
        if count % VALIDATE_EVERY == 0 and task.loss(params, task.held_out) <= args.target:
            return count
    return None


def search(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Picks a rate on seed 0, where a run stops once it has lost. Then it counts on seed 1."""
    tried: dict[float, int | None] = {}
    for peak in ENTRANTS[name][1]:
        most = min(filter(None, tried.values()), default=args.most_steps)
        tried[peak] = steps_to_target(name, peak, 0, most, args)
    best = min(tried, key=lambda peak: tried[peak] or np.inf)
    steps = steps_to_target(name, best, 1, args.most_steps, args)
    return {"rate": best, "steps": steps, "steps on seed 0, by rate": tried}
