"""A model that 092c424 misread, and the command that keeps what that release stored of it.

With that release first on the path: python -m tests.release.misread tests/data/releases/092c424
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import demo_optax as dx
from tests.helpers import Loop, make_mesh, random_tree, save

SHAPES = {"shared.weight": (96, 16), "conv.weight": (16, 8, 3), "conv.bias": (16,), "A_log": (8, 4)}
SHAPES |= {"embed.patches.weight": (48, 2, 2, 2), "embed.patches.bias": (48,)}
PARAMS, GRADS = random_tree(SHAPES), random_tree(SHAPES, 12, 2, seed=1)
STOP, END = 7, 12
ON_A_MESH = {
    "local_demo": lambda: dx.local_demo(0.1, every=2, delay=1, top_k=256, axis_name="dp"),
    "demo": lambda: dx.demo(
        0.1, update_rule="local_muon", muon_weight_dimension_numbers="auto", axis_name="dp"
    ),
}


def recipe():
    return dx.local_demo(0.1, every=2, delay=1, top_k=256)


def run_site(folder, steps):
    with dx.sites.join(folder / "store", recipe(), name="a") as site:
        params = jax.device_put(PARAMS)
        state, update = site.tx.init(params), jax.jit(site.tx.update)
        if (saved := folder / "site").exists():
            state = dx.restore(saved, state)
        params, state = site.sync(params, state)
        while site.step < steps:
            grads = {name: x[site.step, 0] for name, x in GRADS.items()}
            updates, state = update(grads, state, params)
            params, state = site.sync(optax.apply_updates(params, updates), state)
    return state


def keep(folder, scratch):
    states = {"site": run_site(folder, STOP)}
    for name, make in ON_A_MESH.items():
        loop = Loop(make(), make_mesh(dp=2))
        grads = {name: x[:STOP] for name, x in GRADS.items()}
        states[name] = loop.run(*loop.start(PARAMS), grads)[-1][1]
    for name, state in states.items():
        save(folder / name, state)
        (folder / name / "commit_success.txt").write_text("")  # Orbax writes the path here.
    np.savez(folder / "loaded.npz", **dx.sites.load(folder / "store", recipe(), PARAMS))
    np.savez(folder / "end.npz", **run_site(shutil.copytree(folder, scratch), END).shared)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        keep(kept := Path(temporary, "kept"), Path(temporary, "continued"))
        shutil.make_archive(Path(sys.argv[1]).resolve() / "misread", "zip", kept)
