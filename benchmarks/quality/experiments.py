"""Which runs make up each experiment. Their settings were tuned on seed 0."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks.quality.workload import Run

Results = Mapping[str, dict[str, Any]]

# 1-bit values with 17 coefficients a tile upload just over 250× less than bfloat16 gradients.
SPARSE = {"top_k": 17, "value_bits": 1, "average": "workers"}
RECIPE_SETTINGS = SPARSE | {"update_rule": "local_muon", "decay": 0.95, "muon_beta": 0.8}
SHARED_MUON = SPARSE | {"update_rule": "muon", "decay": 0.99}
BIG_TILES = {"chunk_size": 128, "top_k": 64}
ZERO_ONE = {
    "var_freeze_step": 120,
    "local_step_scaler": 200,
    "var_update_scaler": 16,
    "local_step_clipper": 4,
}

ADAMW = Run("adamw", 0.003, {"b1": 0.7, "b2": 0.999})
RECIPE = Run("demo", 0.008, RECIPE_SETTINGS)

CONFIRMATIONS: dict[str, dict[str, Any]] = {
    "seed 1": {"seed": 1},
    "seed 2": {"seed": 2},
    "seed 3": {"seed": 3},
    "8 workers, seed 1": {"seed": 1, "workers": 8},
    "Python source, seed 1": {"seed": 1, "data": "python"},
}

SMALL_WORKLOAD = {
    "AdamW": ADAMW,
    "Muon, dense": Run("muon", 0.005),
    "DeMo, recipe": RECIPE,
    "DeMo, recipe, k=3": dataclasses.replace(RECIPE, settings=RECIPE_SETTINGS | {"top_k": 3}),
    "DeMo, recipe, k=14 of 128×128": Run(
        "demo", 0.008, RECIPE_SETTINGS | {"chunk_size": 128, "top_k": 14}
    ),
    "DeMo, Muon rule": Run("demo", 0.008, SHARED_MUON | BIG_TILES),
    "DeMo, defaults": Run("demo", 0.006, {"top_k": 32}),
    "AdamW, b1=0.9": Run("adamw", 0.003),
    "1-bit Adam": Run("onebit_adam", 0.003, {"freeze_step": 120, "b1": 0.8}),
    "0/1 Adam": Run("zero_one_adam", 0.003, ZERO_ONE | {"b1": 0.8, "max_update": 4.0}),
    "LAMB": Run("lamb", 0.02),
    "1-bit LAMB": Run("onebit_lamb", 0.02, {"freeze_step": 120}),
}

WORDS = {
    "AdamW": Run("adamw", 0.003, {"b1": 0.8}, steps=400, data="words"),
    "1-bit Adam": Run(
        "onebit_adam", 0.003, {"freeze_step": 60, "b1": 0.8}, steps=400, data="words"
    ),
}


SEEDS = (1, 2, 3)
_RARE = {"every": 16, "top_k": 168}
_LEAN = {"fast_muon": True, "state_dtype": "bfloat16"}
LOCAL_DEMO = {
    "AdamW": ADAMW,
    "defaults": Run("local_demo", 0.01),
    "delay=1": Run("local_demo", 0.01, {"delay": 1}),
    "every=16, top_k=168": Run("local_demo", 0.01, _RARE),
    "those, overlap=4": Run("local_demo", 0.01, _RARE | {"overlap": 4}),
    "those, overlap=4, lean": Run("local_demo", 0.01, _RARE | {"overlap": 4} | _LEAN),
}


def on_seeds(run: Run) -> list[Run]:
    return [dataclasses.replace(run, seed=seed) for seed in SEEDS]


def mini(optimizer: str, rate: float, batch: int = 32, **settings: Any) -> Run:
    """Half the width and half the tokens, so that every point could have its rate tuned."""
    return Run(optimizer, rate, settings, batch=batch, steps=400 * 32 // batch, width=64)


def paper_demo(rate: float = 0.003, **settings: Any) -> Run:
    return mini("demo", rate, **{"top_k": 8} | settings)


def zero_one(rate: float, refresh: int, local: int) -> Run:
    intervals = {"var_update_scaler": refresh, "local_step_clipper": local, "max_update": 4.0}
    return mini("zero_one_adam", rate, var_freeze_step=60, local_step_scaler=40, **intervals)


# Each run's rate is better than half of it and than twice it.
PAPERS: dict[str, dict[str, Run]] = {
    "top_k": {
        str(k): paper_demo(rate, top_k=k)
        for k, rate in {2: 0.024, 8: 0.003, 32: 0.006, 128: 0.012}.items()
    },
    "alpha": {
        "0.2": paper_demo(0.0015, alpha=0.2),
        "0.5": paper_demo(alpha=0.5),
        "1": paper_demo(),
    },
    "decay": {
        "0.9": paper_demo(decay=0.9),
        "0.99": paper_demo(0.006, decay=0.99),
        "0.999": paper_demo(),
    },
    "tile side, at an equal share kept": {
        "32": paper_demo(chunk_size=32, top_k=2),
        "64": paper_demo(),
        "128": paper_demo(0.006, chunk_size=128, top_k=32),
    },
    "basis": {
        "identity": paper_demo(0.048, basis="identity"),
        "dct": paper_demo(),
        "random": paper_demo(basis="random"),
    },
    "equal bytes": {
        "DiLoCo": mini("diloco", 0.003, every=40, outer_rate=0.7, outer_momentum=0.9),
        "DiLoCo, μ=0.5": mini("diloco", 0.003, every=40, outer_rate=1.0, outer_momentum=0.5),
        "PowerSGD": mini("power_sgd", 0.0015, rank=1),
        "DeMo": paper_demo(0.006, top_k=50),
        "DeMo, recipe": mini("demo", 0.024, **RECIPE_SETTINGS | {"top_k": 50, "value_bits": 16}),
    },
    "1-bit Adam's freeze step": {
        **{
            str(step): mini("onebit_adam", rate, freeze_step=step)
            for step, rate in {5: 0.006, 20: 0.006, 60: 0.012, 200: 0.012}.items()
        },
        "AdamW": mini("adamw", 0.012),
    },
    "batch size, at equal tokens": {
        f"{name} {batch}": run
        for batch, onebit_rate in {32: 0.04, 64: 0.04, 128: 0.08}.items()
        for name, run in {
            "LAMB": mini("lamb", 0.04, batch),
            "1-bit": mini("onebit_lamb", onebit_rate, batch, freeze_step=60 * 32 // batch),
        }.items()
    },
    "0/1 Adam's refresh scaler / most local steps": {
        f"{refresh} / {local}": zero_one(rate, refresh, local)
        for refresh, local, rate in ((16, 1, 0.006), (16, 4, 0.006), (16, 16, 0.003), (2, 4, 0.006))
    },
}


def loss(run: Run, results: Results) -> float:
    """The validation loss."""
    return results[run.key]["validation_loss"]


def all_runs() -> list[Run]:
    confirmations = [
        dataclasses.replace(run, **change)
        for change in CONFIRMATIONS.values()
        for run in (ADAMW, RECIPE)
    ]
    return [
        *SMALL_WORKLOAD.values(),
        *WORDS.values(),
        *confirmations,
        *(seeded for run in LOCAL_DEMO.values() for seeded in on_seeds(run)),
        *(run for experiment in PAPERS.values() for run in experiment.values()),
    ]
