"""What a run sends. Dense baselines are charged for bfloat16 gradients."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import demo_optax as dx
from benchmarks import shapes
from benchmarks.quality.experiments import Results
from benchmarks.quality.optimizers import AXIS
from benchmarks.quality.workload import Run

DENSE = ("adamw", "lamb", "muon")


# Tracing and compiling every configuration takes minutes, so the command keeps these in a file.
KNOWN: dict[str, Any] = {}


class Cost(NamedTuple):
    """One worker's bytes in a mean step, a bfloat16 all-reduce's, and two kinds of step's."""

    upload: float
    download: float
    dense: int
    dense_download: int
    warm_up: int
    exchange: int


def fingerprint(run: Run) -> str:
    """The same for runs that differ only in what changes no bytes."""
    return hashlib.sha256(dataclasses.replace(run, rate=0.0, seed=0).key.encode()).hexdigest()[:12]


def _kept(fn: Callable[[Run], Any]) -> Callable[[Run], Any]:
    @functools.wraps(fn)
    def look_up(run: Run) -> Any:
        key = f"{fn.__name__} {fingerprint(run)}"
        if key not in KNOWN:
            KNOWN[key] = fn(run)
        return KNOWN[key]

    return look_up


def _abstract(run: Run) -> tuple[Any, Any]:
    return run.transformation(0.01), jax.eval_shape(lambda: run.model()[1])


@_kept
def _planned(run: Run) -> list[float]:
    plan = dx.plan(*_abstract(run), AXIS, run.workers)
    dense = [plan.dense_upload, plan.dense_download]
    own = dense if run.optimizer in DENSE else [plan.upload_per_step, plan.download_per_step]
    warms_up = any(path.endswith("dense") for path in plan.traffic.branches)
    return [*own, *dense, warms_up and plan.traffic.select(branch="dense").bytes, plan.upload]


def cost(run: Run) -> Cost:
    return Cost(*_planned(run))


@_kept
def compiled_saving(run: Run) -> float:
    """For `local_demo`, from the collectives of its compiled update, over a round."""
    (tx, params), mesh = _abstract(run), jax.make_mesh((2,), (AXIS,))
    tx, every = dx.distribute(tx, mesh, AXIS), run.settings.get("every", 4)
    step = jax.jit(tx.update).lower(*shapes.update_arguments(tx, params, mesh)).compile()
    found = dx.traffic(step)
    branches = {"local": every - 1, "send": 1, "sync": 1}
    sent = sum(n * found.select(branch=x).bytes for x, n in branches.items() if x in found.branches)
    return every * cost(run).dense / sent


def uploads(run: Run, results: Results) -> np.ndarray:
    """A worker's upload in each step."""
    phases = results[run.key]["curves"].get("onebit/phase")
    if phases is None:
        return np.full(run.steps, cost(run).upload)
    return np.take([cost(run).warm_up, cost(run).exchange, 0], np.int64(phases))


def saving(run: Run, results: Results) -> float:
    return cost(run).dense / uploads(run, results).mean()
