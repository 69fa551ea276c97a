"""Which runs make up each experiment."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks.quality.workload import Run

Results = Mapping[str, dict[str, Any]]

# 1-bit values with 17 coefficients a tile upload just over 250× less than bfloat16 gradients.
SPARSE = {"top_k": 17, "value_bits": 1, "average": "workers"}
LOCAL_MUON = SPARSE | {"update_rule": "local_muon", "decay": 0.95, "muon_beta": 0.7}
RECIPE_SETTINGS = LOCAL_MUON | {"muon_beta": 0.8}
SHARED_MUON = SPARSE | {"update_rule": "muon", "decay": 0.99}
BIG_TILES = {"chunk_size": 128, "top_k": 64}
ZERO_ONE = {
    "var_freeze_step": 120,
    "local_step_scaler": 200,
    "var_update_scaler": 16,
    "local_step_clipper": 4,
}
# About as many dense steps, all at the start: the first phase then compresses no gradient.
DENSE_START = {"var_freeze_step": 52, "var_update_scaler": 53}


def grid(optimizer: str, base: dict[str, Any], *points: tuple[float, dict[str, Any]]) -> list[Run]:
    return [Run(optimizer, rate, base | settings) for rate, settings in points]


# The search sees seed 0 alone. AdamW gets twelve more runs, as prototypes of the rule had.
ADAMW_SEARCH = grid(
    "adamw",
    {},
    *((rate, {}) for rate in (0.002, 0.003, 0.005, 0.008)),
    *((rate, {"b1": 0.8}) for rate in (0.002, 0.003, 0.004, 0.006)),
    *((rate, {"b1": 0.7}) for rate in (0.003, 0.005)),
    *((rate, {"b1": 0.8, "b2": 0.99}) for rate in (0.003, 0.004)),
    (0.003, {"b2": 0.99}),
    (0.003, {"weight_decay": 0.3}),
    (0.004, {"b1": 0.7, "b2": 0.99}),
    (0.004, {"b1": 0.8, "b2": 0.9}),
    (0.004, {"b1": 0.8, "weight_decay": 0.3}),
    (0.004, {"b1": 0.8, "weight_decay": 0.03}),
    (0.004, {"b1": 0.85}),
    *((rate, {"b1": 0.6}) for rate in (0.002, 0.003, 0.004)),
    *((rate, {"b1": 0.7}) for rate in (0.002, 0.0025, 0.004)),
    *((0.003, {"b1": 0.7, "b2": b2}) for b2 in (0.9, 0.98, 0.99, 0.999)),
    *((0.003, {"b1": 0.7, "weight_decay": decay}) for decay in (0.0, 0.03, 0.2)),
    *((0.003, {"b1": b1}) for b1 in (0.5, 0.75)),
    *((rate, {"b1": 0.7, "b2": 0.999}) for rate in (0.002, 0.004)),
    *((0.003, {"b1": b1, "b2": 0.999}) for b1 in (0.6, 0.8)),
    (0.003, {"b1": 0.7, "b2": 0.999, "weight_decay": 0.0}),
)
DEMO_SEARCH = [
    *grid(
        "demo",
        SHARED_MUON,
        (0.005, {}),
        (0.008, {}),
        (0.008, {"basis": "random"}),
        (0.008, {"basis": "identity"}),
        (0.008, {"decay": 0.96}),
        (0.008, {"decay": 0.96, "alpha": 0.5}),
        (0.008, {"weight_decay": 0.3}),
        (0.008, {"weight_decay": 0.03}),
        (0.014, {"weight_decay": 0.03}),
        (0.008, BIG_TILES),
        (0.008, BIG_TILES | {"average": "senders"}),
    ),
    Run("demo_then_muon", 0.02, SPARSE | {"decay": 0.99, "beta": 0.8}),
    Run("demo_then_muon", 0.04, SPARSE | {"decay": 0.99, "beta": 0.0, "weight_decay": 0.02}),
    Run("demo_then_adam", 0.002, SPARSE | {"decay": 0.99, "b1": 0.0}),
    *grid(
        "local_muon_then_sign",
        LOCAL_MUON,
        *((rate, {}) for rate in (0.009, 0.013)),
        *((0.009, {"muon_beta": beta}) for beta in (0.8, 0.9)),
        *((0.009, {"muon_beta": 0.8, "decay": decay}) for decay in (0.9, 0.98)),
        (0.009, {"muon_beta": 0.8, "weight_decay": 0.03}),
        (0.009, {"muon_beta": 0.8} | BIG_TILES),
        *((0.006, {"muon_beta": beta}) for beta in (0.0, 0.85)),
    ),
    *grid(
        "demo",
        RECIPE_SETTINGS,
        *((rate, {}) for rate in (0.005, 0.008, 0.012)),
    ),
]
ZERO_ONE_SEARCH = grid(
    "zero_one_adam",
    ZERO_ONE | {"max_update": 1.0},
    *((rate, {}) for rate in (0.003, 0.005)),
    (0.003, {"b1": 0.8}),
    (0.003, {"b1": 0.8, "eps": 1e-4}),
    (0.003, {"b1": 0.8, "max_update": 4.0}),
    (0.005, {"b1": 0.8, "max_update": 0.4}),
    (0.003, {"b1": 0.7, "var_update_scaler": 24}),
    (0.003, {"b1": 0.7, "local_step_scaler": 340, "local_step_clipper": 2}),
    (0.003, {"b1": 0.8} | DENSE_START),
)
OTHER_SEARCH = [
    *grid("muon", {}, *((rate, {}) for rate in (0.0025, 0.005, 0.01, 0.02))),
    *grid("lamb", {}, *((rate, {}) for rate in (0.01, 0.02, 0.04))),
    *grid("onebit_adam", {"freeze_step": 120}, (0.005, {}), (0.003, {"b1": 0.8})),
    *grid(
        "demo",
        {"top_k": 32},
        *((rate, {}) for rate in (0.002, 0.003, 0.004, 0.006)),
        (0.003, {"average": "workers", "decay": 0.99}),
        (0.003, {"value_bits": 1}),
        (0.008, RECIPE_SETTINGS | {"top_k": 32}),
    ),
    *grid(
        "demo",
        RECIPE_SETTINGS | {"top_k": 3},
        *((rate, {}) for rate in (0.005, 0.008)),
        (0.008, {"decay": 0.99}),
        (0.008, {"chunk_size": 128, "top_k": 14}),
    ),
]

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


def mini(optimizer: str, rate: float, batch: int = 32, **settings: Any) -> Run:
    """Half the width and half the tokens, so that every point can have its rate tuned."""
    return Run(optimizer, rate, settings, batch=batch, steps=400 * 32 // batch, width=64)


def paper_demo(rate: float = 0.006, **settings: Any) -> Run:
    return mini("demo", rate, **{"top_k": 8} | settings)


def zero_one(refresh: int, local: int) -> Run:
    intervals = {"var_update_scaler": refresh, "local_step_clipper": local}
    intervals["max_update"] = 4.0
    return mini("zero_one_adam", 0.006, var_freeze_step=60, local_step_scaler=40, **intervals)


# Each run here is the first guess of a search for its rate.
PAPERS: dict[str, dict[str, Run]] = {
    "top_k": {str(k): paper_demo(top_k=k) for k in (2, 8, 32, 128)},
    "alpha": {"0.2": paper_demo(0.003, alpha=0.2), "0.5": paper_demo(alpha=0.5), "1": paper_demo()},
    "decay": {"0.9": paper_demo(decay=0.9), "0.99": paper_demo(decay=0.99), "0.999": paper_demo()},
    "tile side, at an equal share kept": {
        "32": paper_demo(chunk_size=32, top_k=2),
        "64": paper_demo(),
        "128": paper_demo(chunk_size=128, top_k=32),
    },
    "basis": {
        "identity": paper_demo(basis="identity"),
        "dct": paper_demo(),
        "random": paper_demo(basis="random"),
    },
    "equal bytes": {
        "DiLoCo": mini("diloco", 0.006, every=40, outer_rate=0.7, outer_momentum=0.9),
        "DiLoCo, μ=0.5": mini("diloco", 0.006, every=40, outer_rate=1.0, outer_momentum=0.5),
        "PowerSGD": mini("power_sgd", 0.006, rank=1),
        "DeMo": paper_demo(top_k=50),
        "DeMo, recipe": mini("demo", 0.012, **RECIPE_SETTINGS | {"top_k": 50, "value_bits": 16}),
    },
    "1-bit Adam's freeze step": {
        **{str(step): mini("onebit_adam", 0.006, freeze_step=step) for step in (5, 20, 60, 200)},
        "AdamW": mini("adamw", 0.006),
    },
    "batch size, at equal tokens": {
        f"{name} {batch}": run
        for batch in (32, 64, 128)
        for name, run in {
            "LAMB": mini("lamb", 0.04, batch),
            "1-bit": mini("onebit_lamb", 0.04, batch, freeze_step=60 * 32 // batch),
        }.items()
    },
    "0/1 Adam's refresh scaler / most local steps": {
        f"{refresh} / {local}": zero_one(refresh, local)
        for refresh, local in ((16, 1), (16, 4), (16, 16), (2, 4))
    },
}


def loss(run: Run, results: Results) -> float:
    """The validation loss. A run that diverged is worse than any other."""
    value = results[run.key]["validation_loss"]
    return value if value == value else float("inf")


def rate_search(guess: Run, results: Results) -> list[Run]:
    """Rates a factor of two apart, extended until the best one has a worse one on each side."""

    def scaled(run: Run, factor: float) -> Run:
        return dataclasses.replace(run, rate=run.rate * factor)

    runs = [scaled(guess, 0.5), guess, scaled(guess, 2)]
    while all(run.key in results for run in runs):
        best = min(runs, key=lambda run: loss(run, results))
        if best == runs[0]:
            runs.insert(0, scaled(best, 0.5))
        elif best == runs[-1]:
            runs.append(scaled(best, 2))
        else:
            break
    return runs


def tuned(guess: Run, results: Results) -> Run:
    return min(rate_search(guess, results), key=lambda run: loss(run, results))


def all_runs(results: Results) -> list[Run]:
    """Every run that is known to be needed. Finishing them may show that more are."""
    guesses = [run for experiment in PAPERS.values() for run in experiment.values()]
    return [
        *DEMO_SEARCH,
        *ADAMW_SEARCH,
        *ZERO_ONE_SEARCH,
        *OTHER_SEARCH,
        *SMALL_WORKLOAD.values(),
        *WORDS.values(),
        *(
            dataclasses.replace(run, **change)
            for change in CONFIRMATIONS.values()
            for run in (ADAMW, RECIPE)
        ),
        *(run for guess in guesses for run in rate_search(guess, results)),
    ]
