"""What a release promises, and the command that records it.

With that release first on the path: python -m tests.release.pins tests/data/releases/COMMIT
Run it on each JAX version, since temporary memory differs between them. `programs` and `stores`
record the rest.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from lm import options

import demo_optax as dx
from benchmarks import shapes, updates
from tests.contract.cases import CASES, GRADS, MIDDLE, PARAMS, WORKERS, standard_run
from tests.helpers import Loop, at, make_mesh, save

MODULES = ("demo_optax", "demo_optax.domino", "demo_optax.nn", "demo_optax.exchange")
MODULES += ("demo_optax.hooks", "demo_optax.sites")
JAX = ".".join(jax.__version__.split(".")[:2])
UPDATES = updates.DEMO | updates.RECIPE | updates.ONEBIT


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    if callable(value):  # whose repr holds an address
        return getattr(value, "__qualname__", type(value).__name__)
    return repr(value)


def parameters(fn):
    """[name, kind, default] of each parameter."""
    found = inspect.signature(fn).parameters.values()
    return [[p.name, p.kind.name, _default(p.default)] for p in found]


def signatures():
    """The parameters of every public function, class and method. A property has none."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", ()):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(item):
                found[path] = [] if inspect.ismodule(item) else parameters(item)
                continue
            found[path] = parameters(item.__init__)
            for key, member in inspect.getmembers(item):
                own = getattr(getattr(member, "fget", member), "__module__", None) or ""
                if own.startswith("demo_optax") and (key == "__call__" or key[0] != "_"):
                    found[f"{path}.{key}"] = parameters(member) if callable(member) else []
    return found


def flags(optimizer):
    """An example's settings, as its defaults make them."""
    if optimizer == "sites":
        parsed = vars(options.parse_for_sites([]))
    else:
        parsed = vars(options.parse(["--optimizer", optimizer] if optimizer else []))
    return parsed | {"out": str(parsed["out"].relative_to(Path.cwd().resolve()))}


def state_classes(state):
    """The fields of this library's classes in a state, by the path that a pickle imports."""
    found = {}

    def note(node):
        if type(node).__module__.startswith("demo_optax"):
            fields = getattr(node, "_fields", None) or [f.name for f in dataclasses.fields(node)]
            found[f"{type(node).__module__}:{type(node).__name__}"] = list(fields)

    jax.tree.leaves(state, is_leaf=lambda node: bool(note(node)))
    return found


@functools.cache
def loop(case):
    """The loop of "optimizer-plain", or of "optimizer-wrapped" on sharded workers."""
    name, kind = case.split("-")
    if kind == "plain":
        return standard_run(name)[0]
    tx = CASES[name]()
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
    write("signatures", signatures())
    write("flags", {name: flags(name) for name in ("", "sites", *options.RATES)})
    classes = {}
    cases = [f"{name}-{kind}" for name in CASES for kind in ("plain", "wrapped")]
    tree = {}
    for case in [*cases, "demo-injected"]:
        before, after = gradients(case)
        params, state = loop(case).run(*loop(case).start(PARAMS), before)[-1]
        end, _ = loop(case).run(params, state, after)[-1]
        tree[case] = {"params": params, "state": state, "end": end}
        classes |= state_classes(state)
    with tempfile.TemporaryDirectory() as store:
        site = dx.sites.join(store, dx.local_demo(0.1), name="a")
        with site:
            classes |= state_classes(site.tx.init(PARAMS))
    write("state_classes", classes)
    save(folder / "checkpoints", tree)
    # Orbax writes the absolute path here.
    (folder / "checkpoints" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(Path(sys.argv[1]).resolve())
