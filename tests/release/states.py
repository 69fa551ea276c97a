"""Each optimizer's state and temporary memory, and the command that keeps them for a release.

With that release first on the path: python -m tests.release.states tests/data/releases/COMMIT
Run it on each JAX version, since temporary memory differs between them.
"""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from benchmarks import shapes, updates
from tests.contract.cases import CASES, GRADS, MIDDLE, PARAMS, WORKERS
from tests.helpers import Loop, at, make_mesh, save

JAX = ".".join(jax.__version__.split(".")[:2])
UPDATES = updates.DEMO | updates.RECIPE | updates.ONEBIT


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
    # The kept states were made when this was 0/1 Adam's default.
    tx = CASES[name](max_update=1.0) if name == "zero_one_adam" else CASES[name]()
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
    if (folder / "checkpoints").exists():
        return
    cases = [f"{name}-{kind}" for name in CASES for kind in ("plain", "wrapped")]
    tree = {}
    for case in [*cases, "demo-injected"]:
        before, after = gradients(case)
        params, state = loop(case).run(*loop(case).start(PARAMS), before)[-1]
        end, _ = loop(case).run(params, state, after)[-1]
        tree[case] = {"params": params, "state": state, "end": end}
    save(folder / "checkpoints", tree)
    # Orbax writes the absolute path here.
    (folder / "checkpoints" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(Path(sys.argv[1]).resolve())
