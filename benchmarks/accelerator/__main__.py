"""Checks each optimizer on this machine's first device, and times it on OLMo-300M's shapes.

It also trains the largest Llama that the card holds on a site, beside AdamW. With torch,
it times `demo-optax train` beside transformers.
"""

import contextlib
import importlib.util
import io
import sys
import time
from typing import Any

import jax

from benchmarks import measure, shapes, updates
from benchmarks.accelerator import checks, llama
from benchmarks.trainer import speed

TIMED = {"optax.adamw": updates.STOCK["optax.adamw"]} | updates.DEMO | updates.MUON | updates.ONEBIT
# Each is meant to take at most so many times another's time on an H100.
TARGETS = {
    **dict.fromkeys(updates.DEMO, (2.0, "optax.adamw")),
    "local_demo": (1.0, "optax.contrib.muon"),
}


def timed(name: str, weights: list[Any], grads: Any, rounds: int) -> measure.Row:
    """One optimizer at a time is in memory."""
    update = updates.Update(TIMED[name], weights, grads)
    whole_round = {name: lambda: [update() for _ in range(updates.ROUND)][-1]}
    milliseconds = measure.interleaved(whole_round, rounds)[name] / updates.ROUND
    return {"update": name, "ms": milliseconds} | update.megabytes()


def verdicts(rows: list[measure.Row]) -> list[measure.Row]:
    times = {row["update"]: row["ms"] for row in rows}
    return [
        {"update": name, "against": other, "ratio": ratio, "target": most}
        | {"met": "yes" if ratio <= most else "no"}
        for name, (most, other) in TARGETS.items()
        if name in times and other in times
        for ratio in [times[name] / times[other]]
    ]


def main() -> None:
    parser = measure.parser(__doc__, "accelerator")
    parser.add_argument("--tiny", action="store_true", help="only shows that the command works")
    args = parser.parse_args()
    start = time.monotonic()
    # These have processes of their own, so they come before this one takes the card.
    trainer = []
    if importlib.util.find_spec("torch"):
        trainer = [speed.row(name) for name in (["tiny"] if args.tiny else ["6M", "135M"])]
    else:
        print("torch is not installed, so the trainer is not compared with transformers.")
    sites = llama.rows(args.tiny)
    if jax.default_backend() == "cpu":
        print("There is no accelerator here, so the CPU is compared with itself.")
    width = 64 if args.tiny else 1024
    tables: dict[str, list[measure.Row]] = {"Checks": [], "Update and apply": []}

    def add(table: str, row: measure.Row) -> None:
        print(row, flush=True)
        tables[table].append(row)
        with contextlib.redirect_stdout(io.StringIO()):
            save()

    def save() -> None:
        targets = {"Targets for an H100": verdicts(tables["Update and apply"])}
        targets |= {"A site": sites, "A site's targets for an H100": llama.verdicts(sites)}
        targets |= {"The trainer beside transformers": trainer}
        measure.record(args.out, tables | targets, seconds=time.monotonic() - start, tiny=args.tiny)

    for name in checks.OPTIMIZERS:
        add("Checks", checks.check(name, width))
    weights = shapes.layer(width)[:1] if args.tiny else shapes.olmo(width)
    grads = jax.device_put(updates.random_like(weights, 1))
    for name in TIMED:
        add("Update and apply", timed(name, weights, grads, 1 if args.tiny else 5))
    save()
    if any("NO" in row.values() for row in tables["Checks"]):
        sys.exit(f"error: a check failed. Please report {args.out}.")


if __name__ == "__main__":
    main()
