"""Which runs make up the experiments on `local_demo`. Searches see seed 0 alone."""

import dataclasses
from typing import Any

from benchmarks.quality.experiments import (
    ADAMW,
    RECIPE_SETTINGS,
    WORDS,
    Results,
    mini,
    rate_search,
    tuned,
)
from benchmarks.quality.workload import Run

SEEDS = (1, 2, 3)
RATE = 0.01
DEFAULTS = Run("local_demo", RATE)
RARE = {"every": 16, "top_k": 168}


def variant(rate: float = RATE, **settings: Any) -> Run:
    return Run("local_demo", rate, settings)


def on_seeds(run: Run) -> list[Run]:
    return [dataclasses.replace(run, seed=seed) for seed in SEEDS]


# Each is a run of ours, and the baseline that it is held against.
CLAIMS: dict[str, tuple[Run, Run]] = {
    "defaults": (DEFAULTS, ADAMW),
    "Python source": tuple(dataclasses.replace(r, data="python") for r in (DEFAULTS, ADAMW)),
    "words": (dataclasses.replace(DEFAULTS, data="words", steps=400), WORDS["AdamW"]),
    "delay=1": (variant(delay=1), ADAMW),
    "every=16, top_k=168": (variant(**RARE), ADAMW),
    "a quarter of the payloads lost": (variant(lost=0.25), DEFAULTS),
}


def with_workers(optimizer: str, rate: float, workers: int, **settings: Any) -> Run:
    return Run(optimizer, rate, settings, workers=workers, batch=8 * workers, steps=400, width=64)


def peer(optimizer: str, rate: float, every: int) -> list[Run]:
    """DiLoCo's own outer optimizer, and one that suits so few rounds."""
    outers = [(0.7, 0.9), (1.0, 0.5)]
    return [mini(optimizer, rate, every=every, outer_rate=a, outer_momentum=b) for a, b in outers]


# Each point of a method is the best of its runs, and each run is the first guess of a rate search.
FRONTIER: dict[str, list[list[Run]]] = {
    "local_demo": [
        [mini("local_demo", 0.016, top_k=168)],
        [mini("local_demo", 0.016)],
        [mini("local_demo", 0.016, every=8, top_k=16)],
    ],
    "demo": [
        [mini("demo", 0.012, **RECIPE_SETTINGS | {"top_k": 50, "value_bits": 16})],
        [mini("demo", 0.012, **RECIPE_SETTINGS)],
        [mini("demo", 0.012, **RECIPE_SETTINGS | {"top_k": 3})],
    ],
    "DiLoCo": [peer("diloco", 0.006, 10), peer("diloco", 0.006, 40)],
    "MuLoCo": [peer("muloco", 0.012, 10), peer("muloco", 0.012, 40)],
    "SparseLoCo": [
        [mini("sparse_loco", 0.006, every=every, top_k=128, outer_rate=a) for a in (1.0, 2.0)]
        for every in (4, 15)
    ],
}

ABLATIONS = {
    "defaults": mini("local_demo", 0.016),
    "lookahead=0": mini("local_demo", 0.008, lookahead=0.0),
    "each tile's 18 largest": mini("local_demo_largest", 0.016, top_k=18),
}
