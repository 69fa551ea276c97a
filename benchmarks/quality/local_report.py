"""Tables of the experiments on `local_demo`."""

from benchmarks.measure import Row
from benchmarks.quality import local, report, traffic
from benchmarks.quality.experiments import Results, loss, rate_search, tuned
from benchmarks.quality.workload import Run


def claim(name: str, ours: Run, baseline: Run, seeds: tuple[int, ...], results: Results) -> Row:
    own, other = (local.losses(side, results, seeds) for side in (ours, baseline))
    cost, itself = traffic.cost(ours), "without" if baseline.settings else "defaults"
    return {
        "run": name,
        "parameters": cost.dense // 2,
        "× less than bfloat16": traffic.compiled_saving(ours),
        "× less download": cost.dense_download / cost.download,
        "loss": f"{own.mean():.3f}",
        "against": {"adamw": "AdamW", "muon": "Muon", "local_demo": itself}[baseline.optimizer],
        "its loss": f"{other.mean():.3f}",
        "gap": f"{own.mean() - other.mean():+.3f}",
        "by seed": ", ".join(f"{gap:+.3f}" for gap in own - other),
    }


def headline(name: str, run: Run, results: Results) -> Row:
    cost = traffic.cost(run)
    saving = 1 if run.optimizer in traffic.DENSE else traffic.compiled_saving(run)
    return {
        "optimizer": name,
        "parameters": cost.dense // 2,
        "validation loss": f"{local.losses(run, results).mean():.3f}",
        "upload, kB a step": cost.dense / saving / 1e3,
        "download, kB a step": cost.download / 1e3,
        "× less upload": saving,
    }


def point(name: str, guesses: list[Run], results: Results) -> Row:
    run = local.best(guesses, results)
    cost = traffic.cost(run)
    return {
        "method": name,
        "settings": report.settings(run),
        "rate": run.rate,
        "runs tried": sum(len(rate_search(guess, results)) for guess in guesses),
        "upload": cost.upload,
        "download": cost.download,
        "loss": f"{loss(run, results):.3f}",
    }


def tables(results: Results) -> dict[str, list[Row]]:
    claims = [
        claim(name, *pair, local.SEEDS, results) for name, pair in local.claims(results).items()
    ]
    return {
        "Headline": [headline(name, run, results) for name, run in local.HEADLINE.items()],
        "`local_demo` on seeds that no search saw": [
            *claims,
            claim("3.2M parameters, 1,500 steps", *local.LARGER, local.SEEDS[:1], results),
        ],
        "Mini workload: loss against bytes a step": [
            point(name, guesses, results)
            for name, points in local.FRONTIER.items()
            for guesses in points
        ],
        "Mini workload: `local_demo` without each of its parts": [
            report.row(name, tuned(run, results), results) for name, run in local.ABLATIONS.items()
        ],
        "Mini workload: dimensions that are read from Linen models, and written by hand": [
            {"model": name}
            | {
                side: f"{loss(run, results):.3f}"
                for side, run in zip(("read", "by hand"), pair, strict=True)
            }
            for name, pair in local.BY_HAND.items()
        ],
        "Mini workload: 16 workers of 2 sequences": report.search(local.TINY_BATCHES, results),
        "The search for rare and late exchanges": report.search(local.SITES_SEARCH, results),
        "The search for an overlap of 4": report.search(local.OVERLAP_SEARCH, results),
    }
