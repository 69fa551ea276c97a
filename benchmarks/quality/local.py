"""Which runs make up the experiments on `local_demo`. Searches see seed 0 alone."""

import dataclasses
from typing import Any

import numpy as np

from benchmarks.quality import linen_models
from benchmarks.quality.experiments import (
    ADAMW,
    RECIPE_SETTINGS,
    SMALL_WORKLOAD,
    WORDS,
    Results,
    loss,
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


def on_seeds(run: Run, seeds: tuple[int, ...] = SEEDS) -> list[Run]:
    return [dataclasses.replace(run, seed=seed) for seed in seeds]


def losses(run: Run, results: Results, seeds: tuple[int, ...] = SEEDS) -> np.ndarray:
    return np.array([loss(one, results) for one in on_seeds(run, seeds)])


def with_workers(optimizer: str, rate: float, workers: int, **settings: Any) -> Run:
    return Run(optimizer, rate, settings, workers=workers, batch=8 * workers, steps=400, width=64)


LATE = RARE | {"delay": 1}
SITES = variant(0.008, **RARE, overlap=4, fast_muon=True)
HEADLINE = {
    **{name: SMALL_WORKLOAD[name] for name in ("AdamW", "Muon, dense")},
    "local_demo": DEFAULTS,
    "local_demo, as on sites": SITES,
}
SITES_SEARCH = [
    variant(**LATE),
    variant(0.008, **LATE, outer_momentum=0.0, outer_gain=0.6),
    *(variant(**LATE, lookahead=share) for share in (0.18, 0.5)),
    *(variant(**LATE, momentum=beta) for beta in (0.5, 0.82)),
    variant(**LATE, decay=0.975),
]
# Ours and AdamW, each as the first guess of a rate search.
WORKERS = {
    n: (with_workers("local_demo", 0.016, n), with_workers("adamw", 0.006, n, **ADAMW.settings))
    for n in (2, 8, 16)
}
# Each has the gain `1 − outer_momentum`, unless it names another. The last has the default.
OVERLAP_SEARCH = [
    variant(rate, **RARE, overlap=4, **({"outer_gain": 23 / 32, "fast_muon": True} | settings))
    for rate, settings in (
        (0.01, {}),
        (0.0075, {}),
        (0.01, {"decay": 0.975}),
        (0.008, {"decay": 0.995}),
        (0.01, {"lookahead": 0.2}),
        (0.008, {"lookahead": 0.38}),
        (0.01, {"outer_gain": 0.55}),
        (0.008, {"outer_gain": 0.6}),
        (0.008, {"outer_gain": 0.9}),
        (0.008, {"fast_muon": False}),
    )
] + [dataclasses.replace(SITES, rate=0.0062)]
TINY_BATCHES = [
    dataclasses.replace(mini("local_demo", rate, **settings), workers=16)
    for rate, settings in (
        (0.016, {}),
        (0.008, {}),
        (0.016, {"momentum": 0.9}),
        (0.016, {"lookahead": 0.1}),
        (0.016, {"top_k": 168}),
    )
]
# Neither had a search here. Each has half of its rate at half the width.
LARGER = tuple(
    dataclasses.replace(
        run, rate=run.rate / 2, width=256, layers=4, steps=1500, workers=2, batch=16
    )
    for run in (DEFAULTS, ADAMW)
)


def in_linen(model: str, optimizer: str, rate: float, **settings: Any) -> Run:
    return dataclasses.replace(mini(optimizer, rate, **settings), linen=model)


# Ours, and AdamW with both of its good momenta, each as the first guess of a rate search.
SCANNED = (
    [in_linen("scanned transformer", "local_demo", 0.016)],
    [in_linen("scanned transformer", "adamw", 0.006, b1=b1, b2=0.999) for b1 in (0.7, 0.9)],
)
BY_HAND = {
    model: (in_linen(model, "local_demo", 0.016), in_linen(model, "local_demo_by_hand", 0.016))
    for model in linen_models.MODELS
}


def claims(results: Results) -> dict[str, tuple[Run, Run]]:
    """Each is a run of ours, and the baseline that it is held against."""
    python = [dataclasses.replace(run, data="python") for run in (DEFAULTS, ADAMW)]
    return {
        "defaults": (DEFAULTS, ADAMW),
        "Python source": (python[0], python[1]),
        "4,096 words": (dataclasses.replace(DEFAULTS, data="words", steps=400), WORDS["AdamW"]),
        "delay=1": (variant(delay=1), ADAMW),
        "every=16, top_k=168": (variant(**RARE), ADAMW),
        "every=16, top_k=168, overlap=4": (variant(SITES.rate, **RARE, overlap=4), ADAMW),
        "as on sites: the same with fast_muon": (SITES, ADAMW),
        "delay=1, every=16, top_k=168": (variant(**LATE), ADAMW),
        "that with fast_muon": (variant(**LATE, fast_muon=True), variant(**LATE)),
        "that with a bfloat16 state": (variant(**LATE, state_dtype="bfloat16"), variant(**LATE)),
        "every=6": (variant(every=6), ADAMW),
        "a quarter of the payloads lost": (variant(lost=0.25), DEFAULTS),
        "every=2, top_k=72": (variant(every=2, top_k=72), SMALL_WORKLOAD["Muon, dense"]),
        **{
            f"mini, {n} workers": (tuned(ours, results), tuned(adamw, results))
            for n, (ours, adamw) in WORKERS.items()
        },
        "mini, scanned in Linen": (best(SCANNED[0], results), best(SCANNED[1], results)),
    }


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


def best(guesses: list[Run], results: Results) -> Run:
    return min((tuned(run, results) for run in guesses), key=lambda run: loss(run, results))


def all_runs(results: Results) -> list[Run]:
    """Every run that is known to be needed. Finishing them may show that more are."""
    points = [run for points in FRONTIER.values() for point in points for run in point]
    guesses = [*points, *ABLATIONS.values(), *(run for pair in WORKERS.values() for run in pair)]
    guesses += [*SCANNED[0], *SCANNED[1]]
    runs = [
        *SITES_SEARCH,
        *OVERLAP_SEARCH,
        *TINY_BATCHES,
        *(run for pair in BY_HAND.values() for run in pair),
    ]
    runs += [run for guess in guesses for run in rate_search(guess, results)]
    if any(run.key not in results for run in runs):
        return runs
    fresh = [r for pair in claims(results).values() for run in pair for r in on_seeds(run)]
    return [*runs, *fresh, *(r for run in LARGER for r in on_seeds(run, SEEDS[:1]))]
