"""What a run sends. Dense baselines are charged for bfloat16 gradients."""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

import demo_optax as dx
from benchmarks import shapes
from benchmarks.quality.experiments import Results
from benchmarks.quality.optimizers import AXIS
from benchmarks.quality.workload import Run

DENSE = ("adamw", "lamb", "muon")


class Cost(NamedTuple):
    """One worker's bytes in a mean step, and those of a bfloat16 gradient."""

    upload: float
    download: float
    dense: int


def _key(run: Run) -> str:
    return dataclasses.replace(run, rate=0.0, seed=0).key


@functools.cache
def _plan(key: str) -> tuple[Any, Any, dx.Plan]:
    run = Run(**json.loads(key))
    params, tx = nnx.state(nnx.eval_shape(run.model)), run.transformation(0.01)
    return tx, params, dx.plan(tx, params, AXIS, run.workers)


def cost(run: Run) -> Cost:
    *_, plan = _plan(_key(run))
    if run.optimizer in DENSE:
        return Cost(plan.dense_upload, plan.dense_download, plan.dense_upload)
    return Cost(plan.upload_per_step, plan.download_per_step, plan.dense_upload)


@functools.cache
def _compiled(key: str) -> dx.Traffic:
    tx, params, _ = _plan(key)
    mesh = jax.make_mesh((2,), (AXIS,))
    tx = dx.distribute(tx, mesh, AXIS)
    return dx.traffic(
        jax.jit(tx.update).lower(*shapes.update_arguments(tx, params, mesh)).compile()
    )


def compiled_saving(run: Run) -> float:
    """For `local_demo`, from the collectives of its compiled update, over a round."""
    found, every = (
        _compiled(_key(dataclasses.replace(run, workers=4))),
        run.settings.get("every", 4),
    )
    sent = (every - 1) * found.select(branch="local").bytes + found.select(branch="sync").bytes
    return every * cost(run).dense / sent


def uploads(run: Run, results: Results) -> np.ndarray:
    """A worker's upload in each step."""
    phases = results[run.key]["curves"].get("onebit/phase")
    if phases is None:
        return np.full(run.steps, cost(run).upload)
    *_, plan = _plan(_key(run))
    return np.take([plan.traffic.select(branch="dense").bytes, plan.upload, 0], np.int64(phases))


def saving(run: Run, results: Results) -> float:
    return cost(run).dense / uploads(run, results).mean()
