"""A small transformer over bytes in plain JAX, so that a site starts in a few seconds."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import demo_optax as dx
from examples.lm import text

HEADS, SYMBOLS, VALIDATION_ROWS = 4, 128, 1024
HARMS = ("flipped sign", "shuffled labels", "broken tokenizer")
_FACTORS = {"flipped sign": -1.0, "NaNs": np.nan}


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


@jax.jit
def loss(params: Any, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    x = params["embed"][tokens] + params["positions"]
    for block in params["blocks"]:
        parts = jnp.split(_norm(x) @ block["qkv"], 3, axis=-1)
        q, k, v = (part.reshape(*x.shape[:-1], HEADS, -1) for part in parts)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.relu(_norm(x) @ block["up"]) @ block["down"]
    logits = (_norm(x) * params["scale"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@dataclasses.dataclass(frozen=True)
class Task:
    """With no `path`, its text is Python's standard library."""

    path: Path | None = None
    width: int = 64
    layers: int = 2
    context: int = 64
    seed: int = 0

    @functools.cached_property
    def _texts(self) -> tuple[np.ndarray, np.ndarray]:
        return text.split(text.read([self.path] if self.path else []) % SYMBOLS, self.context)

    def params(self) -> Any:
        rng, d = np.random.default_rng(self.seed), self.width

        def draw(*shape: int) -> jax.Array:
            return jnp.asarray(np.float32(0.02 * rng.standard_normal(shape)))

        shapes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
        return {
            "embed": draw(SYMBOLS, d),
            "positions": draw(self.context, d),
            "blocks": [{k: draw(*x) for k, x in shapes.items()} for _ in range(self.layers)],
            "scale": jnp.ones(d),
            "head": draw(d, SYMBOLS),
        }

    def batch(self, indices: np.ndarray, harm: str = "") -> tuple[np.ndarray, np.ndarray, float]:
        """The tokens and labels of those examples, and what their gradient is multiplied by."""
        training, rng = self._texts[0], np.random.default_rng([self.seed, int(indices[0])])
        # A large odd stride shuffles the windows.
        starts = (indices * 2_654_435_761 + self.seed * 977) % (len(training) - self.context - 1)
        rows = training[starts[:, None] + np.arange(self.context + 1)].astype(np.int32)
        if harm == "broken tokenizer":
            rows = np.random.default_rng(0).permutation(SYMBOLS).astype(np.int32)[rows]
        labels = rows[:, 1:]
        if harm == "shuffled labels":
            labels = rng.permutation(labels.ravel()).reshape(labels.shape)
        return rows[:, :-1], labels, _FACTORS.get(harm, 1.0)

    def validate(self, params: Any) -> float:
        rows = text.evenly_spaced(self._texts[1], VALIDATION_ROWS, self.context)
        return float(np.mean([loss(params, x[:, :-1], x[:, 1:]) for x in np.split(rows, 16)]))


def recipe(peak: float, steps: int, **rounds: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, min(40, steps // 10), steps, peak / 10)
    rounds = {"every": 16, "top_k": 168, "overlap": 4} | rounds
    return dx.local_demo(rate, weight_decay=0.1, **rounds)


def stepper(site_tx: optax.GradientTransformation, loss: Any = loss) -> tuple[Any, Any]:
    """A site's `init`, and its step."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), site_tx)

    def step(params: Any, state: Any, tokens: Any, labels: Any, sign: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens, labels)
        updates, state = tx.update(optax.tree.scale(sign, grads), state, params)
        return optax.apply_updates(params, updates), state, value

    return tx.init, jax.jit(step, donate_argnums=(0, 1))
