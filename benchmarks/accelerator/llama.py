"""A site that trains a Llama on random tokens on the first device, beside AdamW."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import demo_optax as dx
from benchmarks import measure, shapes
from demo_optax import nn

EVERY, HEAD_SIZE = 16, 64
TARGET_SIZE = "1.1B"
# Micro-batches, their rows, and a row's tokens: 128k tokens a step.
BATCH, TINY_BATCH = (16, 4, 2048), (2, 2, 16)
# Beside `plan`'s peak, accumulating takes a second gradient and the weights in bfloat16.
_TRAINERS_BYTES, _ACTIVATIONS = 6, 6e9


def recipe() -> optax.GradientTransformation:
    rounds = {"every": EVERY, "top_k": 168, "delay": 1}
    return dx.local_demo(1e-4, **rounds, state_dtype="bfloat16", fast_muon=True)


def largest_that_fits(memory: float) -> str:
    def fits(size: str) -> bool:
        plan = dx.plan(recipe(), shapes.llama(size), memory=memory, donate=True)
        return plan.room.left > _TRAINERS_BYTES * plan.parameters + _ACTIVATIONS

    return next(filter(fits, reversed(shapes.LLAMAS)), "tiny")


def card_memory() -> float:
    """0 on a CPU."""
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def model(size: str) -> tuple[Callable[[Any, jax.Array], jax.Array], Any]:
    layers, width, hidden, keys, vocabulary = shapes.LLAMAS[size]
    options = {"num_kv_heads": keys // HEAD_SIZE, "tiles": 1, "remat": True, "dtype": jnp.bfloat16}
    heads, rngs = width // HEAD_SIZE, nnx.Rngs(0)
    graph, blocks = nnx.split(
        nn.Llama(width, hidden, heads, layers, axis_name="tp", rngs=rngs, **options)
    )

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        x = nnx.merge(graph, params["blocks"])(params["embed"][tokens])
        logits = jax.nn.standardize(x) @ params["head"].astype(x.dtype)
        labels = jnp.roll(tokens, -1, axis=1)
        return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), labels).mean()

    embed, head = (0.02 * rngs.normal(x) for x in ((vocabulary, width), (width, vocabulary)))
    return loss, {"blocks": nnx.as_pure(blocks), "embed": embed, "head": head}


def train(size: str, on_a_site: bool) -> measure.Row:
    """A site takes three rounds, and its last is timed. AdamW takes as many steps as one."""
    shape = TINY_BATCH if size == "tiny" else BATCH
    tokens = np.random.default_rng(0).integers(shapes.LLAMAS[size][-1], size=shape, dtype=np.int32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("tp",))))
        (loss, params), tx, sync = model(size), optax.adamw(1e-4), lambda *both: both
        if on_a_site:
            store = stack.enter_context(tempfile.TemporaryDirectory())
            site = stack.enter_context(dx.sites.join(store, recipe(), name="a", donate=True))
            tx, sync = site.tx, site.sync

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, state: Any, tokens: jax.Array) -> Any:
            def add(total: Any, rows: jax.Array) -> Any:
                return optax.tree.add_scale(
                    total, 1 / len(tokens), jax.grad(loss)(params, rows)
                ), None

            grads, _ = jax.lax.scan(add, optax.tree.zeros_like(params), tokens)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        carry, steps, syncs = sync(params, tx.init(params)), [], []
        for _ in range(3 * EVERY if on_a_site else EVERY):
            start = time.perf_counter()
            carry = jax.block_until_ready(step(*carry, tokens))
            steps.append(time.perf_counter() - start)
            carry = sync(*carry)
            syncs.append(time.perf_counter() - start - steps[-1])
    seconds = statistics.median(steps[-EVERY:])
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return {
        "model": size,
        "optimizer": "site" if on_a_site else "AdamW",
        "step, s": seconds,
        "a round's sync, s": syncs[-1] if on_a_site else None,
        "tokens a second": tokens.size / (seconds + statistics.mean(syncs[-EVERY:])),
        "peak GB": peak and peak / 1e9,
    }


def _alone(fn: Callable[..., Any], *args: Any) -> Any:
    """In a process of its own, which has the card and its peak to itself."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(fn, *args).result()


def rows(tiny: bool) -> list[measure.Row]:
    """Call it before this process uses the card."""
    sizes, names = ["tiny" if tiny else largest_that_fits(_alone(card_memory))], list(shapes.LLAMAS)
    if names.index(sizes[0]) > names.index(TARGET_SIZE):
        sizes.append(TARGET_SIZE)
    return [_alone(train, size, on_a_site) for size in sizes for on_a_site in (False, True)]


def verdicts(rows: list[measure.Row]) -> list[measure.Row]:
    found = {row["optimizer"]: row for row in rows if row["model"] == TARGET_SIZE}
    if not found:
        return []
    site, adamw = found["site"], found["AdamW"]
    figures = {
        "a site's step over AdamW's": (site["step, s"] / adamw["step, s"], 1.05),
        "a round's sync, s": (site["a round's sync, s"], 1.0),
    }
    return [
        {
            "at 1.1B": name,
            "measured": value,
            "target": most,
            "met": "yes" if value <= most else "no",
        }
        for name, (value, most) in figures.items()
    ]
