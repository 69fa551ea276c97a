"""Each optimizer's state and temporary memory, and the command that keeps them for a release.

With that release first on the path: python -m tests.release.states tests/data/releases/COMMIT
Run it with XLA_FLAGS="" on each JAX version, since temporary memory differs between them.
`states.zip` holds a checkpoint for each of `RUNS`. The first two releases kept `loop`'s cases.
"""

import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from benchmarks import shapes, updates
from tests.contract.cases import CASES, GRADS, MIDDLE, WORKERS
from tests.helpers import Loop, at, make_mesh, random_tree, save

JAX = ".".join(jax.__version__.split(".")[:2])
UPDATES = updates.DEMO | updates.RECIPE | updates.ONEBIT
FLOAT32_WARMUP = {"warmup_dtype": "float32"}
# The first two releases' states were made when these were the defaults.
FORMER_DEFAULTS = {
    "onebit_adam": FLOAT32_WARMUP,
    "onebit_lamb": FLOAT32_WARMUP,
    "zero_one_adam": FLOAT32_WARMUP | {"max_update": 1.0},
}


def as_in_0_2(every, overlap, outer_momentum=None):
    """The numbers that the changelog gives `local_demo` on a mesh, for an overlap of up to 4."""
    late = overlap / every
    if outer_momentum is None:
        outer_momentum = 0.5 * (1 - late) ** 2
    return {
        "momentum": 0.7,
        "lookahead": 0.3,
        "decay": 1 - 0.05 / every**0.5,
        "outer_momentum": outer_momentum,
        "outer_gain": (1 - outer_momentum) * (1 - late * (1 - late)),
        "weight_decay_mask": True,
    }


@functools.cache
def loop(case):
    """The loop of "optimizer-plain", or of "optimizer-wrapped" on sharded workers."""
    name, kind = case.split("-")
    tx = CASES[name](**FORMER_DEFAULTS.get(name, {}))
    if name.startswith("local_demo"):
        tx = CASES[name](**as_in_0_2(every=2, overlap=2 * name.endswith("late")))
    if kind == "plain":
        return Loop(tx, make_mesh(dp=WORKERS))
    if kind == "injected":
        static = ("top_k", "chunk_size", "value_bits")
        settings = CASES[name].settings | {"basis": "random", "update_rule": "muon"}
        tx = optax.inject_hyperparams(dx.demo, static)(0.02, axis_name="dp", **settings)
        dense = optax.chain(dx.dense_mean("dp"), optax.adam(0.01))
        tx = optax.partition({"ours": tx, "dense": dense}, {"w": "ours", "b": "dense"})
    tx = dx.accumulate(optax.chain(optax.clip_by_global_norm(20.0), tx), 2)
    specs = {"b": P(), "w": P("fsdp")}
    return Loop(dx.apply_if_all_finite(tx, "dp"), make_mesh(dp=WORKERS, fsdp=2), specs)


def gradients(case):
    """Those before the checkpoint, which is in mid-accumulation, and those after it."""
    calls = 1 if case.endswith("plain") else 2
    grads = jax.tree.map(lambda leaf: np.repeat(leaf, calls, axis=0), GRADS)
    cut = calls * (MIDDLE + 1) - 1
    return at(grads, np.s_[:cut]), at(grads, np.s_[cut:])


class Model(NamedTuple):
    """The parameters' shapes, the specs of those that a sharded worker splits, and the workers."""

    shapes: dict
    specs: dict
    workers: int


# The kernel takes two tiles of 64×64, and the second is padded.
TILED = Model(
    {"bias": (70,), "kernel": (121, 64), "layers": (2, 32, 16)},
    {"layers": P(None, "fsdp")},
    workers=2,
)
# Leaves of one shape share a stack, and four workers divide none of the sizes.
SMALL_LEAVES = Model(
    {"b0": (7,), "b1": (7,), "b2": (7,), "gain": (), "w0": (10, 7), "w1": (10, 7), "w2": (3, 5, 6)},
    {"w0": P("fsdp"), "w1": P("fsdp"), "w2": P(None, None, "fsdp")},
    workers=4,
)
EMBEDDED = Model(
    {"bias": (10,), "embedding": (68, 4), "kernel": (18, 12), "layers": (2, 8, 12)},
    {"embedding": P("fsdp"), "kernel": P("fsdp"), "layers": P(None, None, "fsdp")},
    workers=2,
)


class Run(NamedTuple):
    """An optimizer on a model. `stops` gives the step after which each phase's state is kept."""

    make: Callable
    model: Model
    stops: dict
    steps: int
    is_sharded: bool = False

    def start(self):
        """The loop, the first parameters and a fresh state."""
        # Under a schedule, a count that is lost changes the weights.
        tx = self.make(optax.linear_schedule(0.03, 0.01, self.steps), axis_name="dp")
        if self.is_sharded:
            specs = dict.fromkeys(self.model.shapes, P()) | self.model.specs
            loop = Loop(tx, make_mesh(dp=self.model.workers, fsdp=2), specs)
        else:
            loop = Loop(tx, make_mesh(dp=self.model.workers))
        return loop, *loop.start(random_tree(self.model.shapes))

    def gradients(self, after=0):
        grads = random_tree(self.model.shapes, self.steps, self.model.workers, seed=1)
        if "embedding" in grads:
            # A batch lacks most tokens, and some tokens never occur.
            rows = grads["embedding"]
            rows *= np.random.default_rng(2).random((*rows.shape[:-1], 1)) < 0.4
            rows[:, :, ::9] = 0
        return at(grads, np.s_[after:])


def as_in_534fd55(overlap, **settings):
    """`local_demo` with that release's defaults, which a state on a mesh does not record."""
    late = overlap / 4
    outer_momentum = 0.05 * (1 - late**2)
    defaults = {"every": 4, "top_k": 32, "momentum": 0.85, "lookahead": 0.25, "decay": 0.9875}
    defaults |= {"outer_momentum": outer_momentum, "state_dtype": "float32", "inner": "muon"}
    defaults |= {"outer_gain": (1 - outer_momentum) * (1 - late / 4), "fast_muon": False}
    return decayed(dx.local_demo, overlap=overlap, **defaults | settings)


def decayed(factory, **settings):
    return functools.partial(factory, weight_decay=0.1, **settings)


def _runs():
    def both(name, run, **if_sharded):
        return {name: run, f"{name}_sharded": run._replace(is_sharded=True, **if_sharded)}

    sign = decayed(dx.demo, update_rule="sign", value_bits=16)
    recipe = {"update_rule": "local_muon", "top_k": 17, "value_bits": 1, "average": "workers"}
    recipe = decayed(dx.demo, decay=0.95, **recipe)
    groups = decayed(dx.demo, selection="groups", top_k=4, chunk_size=8)
    adam = decayed(dx.onebit_adam, freeze_step=4, **FLOAT32_WARMUP)
    lamb = decayed(dx.onebit_lamb, freeze_step=4, **FLOAT32_WARMUP)
    zero_one = {"var_freeze_step": 5, "var_update_scaler": 2, "local_step_scaler": 2}
    zero_one = decayed(dx.zero_one_adam, local_step_clipper=4, **zero_one, **FLOAT32_WARMUP)
    kl_shampoo = as_in_534fd55(2, inner="kl_shampoo")

    middle = {"middle": 4}
    freezing = {"warm_up": 2, "freeze": 4, "compressed": 7}
    local = {"dense": 4, "onebit_gradients": 5, "after_an_exchange": 12, "between_exchanges": 14}
    # With an overlap of 2, the round that is sent in step 8 lands in step 10.
    in_flight = {"in_flight": 9}
    landed = {"mid_round": 11}
    return {
        **both("demo_sign", Run(sign, TILED, middle, 8), model=EMBEDDED),
        "demo_recipe": Run(recipe, EMBEDDED, middle, 8),
        "demo_recipe_sharded": Run(recipe, TILED, middle, 8, is_sharded=True),
        **both("demo_groups", Run(groups, EMBEDDED, middle, 8)),
        **both("onebit_adam", Run(adam, SMALL_LEAVES, freezing, 10)),
        **both("onebit_lamb", Run(lamb, SMALL_LEAVES, freezing, 10)),
        **both("zero_one_adam", Run(zero_one, SMALL_LEAVES, local, 20)),
        **both("onebit_mean", Run(CASES["onebit_mean"].factory, SMALL_LEAVES, middle, 8)),
        "local_demo": Run(as_in_534fd55(0), EMBEDDED, landed, 20),
        "local_demo_sharded": Run(as_in_534fd55(2), EMBEDDED, in_flight | landed, 20, True),
        **both("local_demo_kl_shampoo", Run(kl_shampoo, EMBEDDED, in_flight, 20)),
    }


RUNS = _runs()


def keep_states(folder, scratch):
    for name, run in RUNS.items():
        loop, params, state = run.start()
        history = loop.run(params, state, run.gradients())
        stops = {phase: history[step - 1] for phase, step in run.stops.items()}
        tree = {phase: {"params": x, "state": state} for phase, (x, state) in stops.items()}
        save(folder / name, tree | {"end": history[-1][0]})


def archive(path, keep):
    """Zips what `keep(folder, scratch)` writes to its folder, unless the release has it already."""
    if path.with_suffix(".zip").exists():
        return
    with tempfile.TemporaryDirectory() as temporary:
        kept = Path(temporary, "kept")
        kept.mkdir()
        keep(kept, Path(temporary, "scratch"))
        for marker in kept.rglob("commit_success.txt"):
            marker.write_text("")  # Orbax writes the absolute path here.
        shutil.make_archive(path, "zip", kept)


def temporary_bytes():
    """Of one worker's update and applying it, on an OLMo-300M layer, with donation."""

    def measure(tx):
        def step(params, state, grads):
            changes, state = tx.update(grads, state, params)
            return optax.apply_updates(params, changes), state

        params = shapes.layer()
        state = jax.eval_shape(tx.init, params)
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    return {name: measure(tx) for name, tx in UPDATES.items()}


def record(folder):
    def write(name, value):
        lines = (f" {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    folder.mkdir(parents=True, exist_ok=True)
    write(f"temporary_bytes_jax_{JAX}", temporary_bytes())
    archive(folder / "states", keep_states)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(Path(sys.argv[1]).resolve())
