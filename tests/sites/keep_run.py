"""Writes a small run in today's format: python -m tests.sites.keep_run tests/data/sites/formatN"""

import functools
import sys

import numpy as np

import demo_optax as dx
from tests.sites.helpers import local_demo, together
from tests.sites.test_steering import Trainer


def run(worker):
    options = {"name": "ab"[worker], "quorum": 2, "keep_pace": False, "steps": 100}
    options |= {"keep_every": 40, "files": {"config.json": b"{}"}}
    with dx.sites.join(sys.argv[1], local_demo(delay=1), **options) as site:
        trainer = Trainer(site, worker)
        for step in range(78):
            if (step, worker) == (20, 0):
                dx.sites.amend(sys.argv[1], rate={30: 0.02, 100: 0.01})
            site.take(2)
            shared = trainer.until(
                step + 1, tokens=64 * (1 + worker), metrics={"loss": 1 / (1 + step)}
            )
        return shared


if __name__ == "__main__":
    weights, _ = together(*(functools.partial(run, worker) for worker in range(2)))
    np.savez(f"{sys.argv[1]}/weights.npz", **weights)
