"""Replays steps recorded from the original PyTorch optimizers."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import demo_optax as dx
from tests.helpers import assert_close, at, train

TRACES = Path(__file__).parent / "data" / "traces"


def cases(prefix, expected):
    names = sorted(path.stem for path in TRACES.glob(f"{prefix}_w*.json"))
    assert len(names) == expected
    return pytest.mark.parametrize("case", names)


class Trace:
    def __init__(self, case):
        self.info = json.loads((TRACES / f"{case}.json").read_text())
        self.settings = self.info["hyperparameters"]
        with np.load(TRACES / f"{case}.npz") as arrays:
            self.init, self.grads, self.params = (
                {name: arrays[f"{kind}/{name}"] for name in self.info["tensor_order"]}
                for kind in ("init", "grads", "params")
            )

    def rate(self, step):
        return jnp.array(self.info["lr"], jnp.float32)[step]

    def replay(self, optimizer):
        settings = dict(self.settings)
        b1, b2 = settings.pop("betas")
        original = {"bias_correction": False, "max_update": None, "clip_spikes": False}
        original["warmup_dtype"] = "float32"
        tx = optimizer(self.rate, axis_name="dp", b1=b1, b2=b2, **original, **settings)
        history = train(tx, self.init, self.grads)
        phases = [int(dx.metrics(state)["onebit/phase"]) for _, state in history]
        assert [("dense", "onebit", "none")[p] for p in phases] == self.info["communication"]
        return history

    def check(self, history):
        assert len(history) == self.info["steps"]
        for step, (params, _) in enumerate(history):
            assert_close(params, at(self.params, step))


@cases("demo", 6)
def test_demo(case):
    trace = Trace(case)
    chunk = trace.settings["compression_chunk"]

    def divisor_tile(shape):
        return [max(d for d in range(1, chunk + 1) if size % d == 0) for size in shape]

    tx = optax.chain(
        optax.scale_by_learning_rate(trace.rate, flip_sign=False),
        dx.scale_by_demo(
            axis_name="dp",
            decay=trace.settings["compression_decay"],
            top_k=trace.settings["compression_topk"],
            chunk_size=divisor_tile,
            value_bits=32,
        ),
        optax.scale_by_sign(),
        optax.add_decayed_weights(trace.settings["weight_decay"]),
        optax.scale_by_learning_rate(trace.rate),
    )
    trace.check(train(tx, trace.init, trace.grads))


@cases("onebit_adam", 3)
def test_onebit_adam(case):
    trace = Trace(case)
    trace.check(trace.replay(dx.onebit_adam))


@cases("onebit_lamb", 3)
def test_onebit_lamb(case):
    trace = Trace(case)
    history = trace.replay(dx.onebit_lamb)
    trace.check(history)
    for (_, state), expected in zip(history, trace.info["lamb_coeffs"], strict=True):
        logged = dx.metrics(state)
        assert_close([logged[f"lamb/coefficient/{name}"] for name in trace.init], expected)


@cases("zero_one_adam", 3)
def test_zero_one_adam(case):
    trace = Trace(case)
    own_weights = jax.vmap(
        lambda params, state, offset: dx.local_params(params, state._replace(offset=offset), "dp"),
        (None, None, 0),
        axis_name="dp",
    )
    history = trace.replay(dx.zero_one_adam)
    trace.check([(own_weights(params, state, state.offset), state) for params, state in history])
