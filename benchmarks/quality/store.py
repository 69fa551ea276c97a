"""Results on disk: one JSON line for each finished run, so that a sweep can be resumed."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality.workload import Run

METRIC_STRIDE = 20


def load(path: Path) -> dict[str, dict[str, Any]]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {Run(**result["run"]).key: result for result in map(json.loads, lines)}


def append(path: Path, run: Run, loss: float, history: dict[str, np.ndarray]) -> None:
    every_step = ("loss", "onebit/phase")
    curves = {
        name: [float(f"{x:.4g}") for x in values[:: 1 if name in every_step else METRIC_STRIDE]]
        for name, values in history.items()
    }
    result = {"run": dataclasses.asdict(run), "validation_loss": round(loss, 4), "curves": curves}
    with path.open("a") as file:
        file.write(json.dumps(result, separators=(",", ":")) + "\n")
