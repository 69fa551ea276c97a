"""Writes a small run in today's format: python -m tests.sites.keep_run tests/data/sites/formatN"""

import functools
import sys

import numpy as np

import demo_optax as dx
from tests.sites.helpers import local_demo, together, train


def run(worker):
    options = {"name": "ab"[worker], "quorum": 2, "keep_pace": False}
    with dx.sites.join(sys.argv[1], local_demo(delay=1), **options) as site:
        return site.shared_params(train(site, 78, worker)[1])


if __name__ == "__main__":
    weights, _ = together(*(functools.partial(run, worker) for worker in range(2)))
    np.savez(f"{sys.argv[1]}/weights.npz", **weights)
