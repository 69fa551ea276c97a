"""Tables of the quality experiments."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np
from flax import nnx

import demo_optax as dx
from benchmarks.measure import Row
from benchmarks.quality import baselines, experiments
from benchmarks.quality.experiments import Results, loss
from benchmarks.quality.optimizers import AXIS
from benchmarks.quality.workload import Run

HEADING = """# Quality results

Written by `python -m benchmarks.quality`. [The method](../../docs/benchmarks.md#quality).
"""


@functools.cache
def _weights(width: int, data: str) -> tuple[Any, int]:
    """A model's shapes, and its bytes in bfloat16."""
    params = nnx.state(nnx.eval_shape(Run("adamw", 0.0, width=width, data=data).model))
    return params, dx.plan(dx.dense_mean(AXIS), params, AXIS, workers=2).dense_upload


@functools.cache
def _uploads(key: str) -> tuple[int, list[float]]:
    """The bytes of a bfloat16 gradient, and those of each phase of a run."""
    run = Run(**json.loads(key))
    params, dense = _weights(run.width, run.data)
    if run.optimizer in ("adamw", "lamb", "muon"):
        return dense, [dense]
    if run.optimizer == "diloco":
        return dense, [dense / run.settings["every"]]
    if run.optimizer == "power_sgd":
        return dense, [baselines.power_sgd_bytes(params, run.settings["rank"])]
    plan = dx.plan(run.transformation(run.rate), params, AXIS, run.workers)
    if not plan.traffic.branches:
        return dense, [plan.upload]
    return dense, [plan.traffic.select(branch="dense").bytes, plan.upload, 0]


def uploads(run: Run, results: Results) -> np.ndarray:
    """A worker's upload in each step. Dense baselines are charged for bfloat16 gradients."""
    phases = results[run.key]["curves"].get("onebit/phase", [0] * run.steps)
    return np.take(_uploads(run.key)[1], np.int64(phases))


def saving(run: Run, results: Results) -> float:
    return _uploads(run.key)[0] / uploads(run, results).mean()


def rise(run: Run, results: Results) -> float:
    """How far the training loss climbs after the freeze, in means of ten steps."""
    freeze = run.settings.get("freeze_step") or run.settings["var_freeze_step"] + 1
    losses = np.array(results[run.key]["curves"]["loss"])
    after = np.convolve(losses[freeze : freeze + 60], np.ones(10) / 10, "valid")
    return after.max() - losses[max(0, freeze - 10) : freeze].mean()


def row(name: str, run: Run, results: Results) -> Row:
    result: Row = {"run": name, "rate": run.rate, "loss": f"{loss(run, results):.3f}"}
    result |= {
        "MB uploaded": uploads(run, results).sum() / 1e6,
        "× less than bfloat16": saving(run, results),
    }
    curves = results[run.key]["curves"]
    if "onebit/phase" in curves:
        result["rise after the freeze"] = f"{rise(run, results):+.3f}"
    if drift := curves.get("zero_one/local_drift"):
        result["largest drift"] = float(max(drift))
    return result


def confirmations(results: Results) -> list[Row]:
    rows = []
    for name, change in experiments.CONFIRMATIONS.items():
        adamw, demo = (
            loss(dataclasses.replace(run, **change), results)
            for run in (experiments.ADAMW, experiments.RECIPE)
        )
        losses = {"AdamW": f"{adamw:.3f}", "recipe": f"{demo:.3f}", "gap": f"{demo - adamw:+.3f}"}
        rows.append({"run": name} | losses)
    return rows


def search(runs: list[Run], results: Results) -> list[Row]:
    def settings(run: Run) -> str:
        return ", ".join(f"{name}={value}" for name, value in sorted(run.settings.items()))

    return [
        {
            "run": r.optimizer,
            "rate": r.rate,
            "settings": settings(r),
            "loss": f"{loss(r, results):.3f}",
        }
        for r in sorted(runs, key=lambda run: loss(run, results))
    ]


def tables(results: Results) -> dict[str, list[Row]]:
    def rows(runs: dict[str, Run]) -> list[Row]:
        return [row(name, run, results) for name, run in runs.items()]

    papers = {
        f"Mini workload: {title}": rows({n: experiments.tuned(r, results) for n, r in runs.items()})
        for title, runs in experiments.PAPERS.items()
    }
    return {
        "Small workload": rows(experiments.SMALL_WORKLOAD),
        "The recipe on runs that the search did not see": confirmations(results),
        "Word-level vocabulary": rows(experiments.WORDS),
        **papers,
        "The search for DeMo's recipe": search(experiments.DEMO_SEARCH, results),
        "The search for AdamW's settings": search(experiments.ADAMW_SEARCH, results),
        "The search for 0/1 Adam's settings": search(experiments.ZERO_ONE_SEARCH, results),
        "The search for the others' settings": search(experiments.OTHER_SEARCH, results),
    }
