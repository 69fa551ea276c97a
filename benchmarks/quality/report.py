"""Tables of the quality experiments."""

import dataclasses

import numpy as np

from benchmarks.measure import Row
from benchmarks.quality import experiments
from benchmarks.quality.experiments import Results, loss
from benchmarks.quality.traffic import saving, uploads
from benchmarks.quality.workload import Run

HEADING = """# Quality results

Written by `python -m benchmarks.quality`. [The method](../../docs/methods.md#quality).
"""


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


def settings(run: Run) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(run.settings.items()))


def search(runs: list[Run], results: Results) -> list[Row]:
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
