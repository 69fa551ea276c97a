"""Runs the programs that were written against a release, and records what they return.

With that release first on the path: python -m tests.release.programs tests/data/releases/COMMIT
"""

import functools
import runpy
import sys
from pathlib import Path

import jax
import numpy as np


@functools.cache
def of(release):
    programs = runpy.run_path(str(release / "programs.py"))["PROGRAMS"]
    return {program.__name__: program for program in programs}


def run(release, name):
    leaves = jax.tree.leaves_with_path(of(release)[name]())
    return {f"{name}:{jax.tree_util.keystr(path)}": np.asarray(leaf) for path, leaf in leaves}


def recorded(release, name):
    with np.load(release / "programs.npz") as results:
        return {key: results[key] for key in results if key.startswith(f"{name}:")}


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    folder = Path(sys.argv[1])
    results = {key: value for name in of(folder) for key, value in run(folder, name).items()}
    np.savez_compressed(folder / "programs.npz", **results)
