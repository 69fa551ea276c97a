"""Checks each optimizer on this machine's first device, and times it on OLMo-300M's shapes.

It also trains the largest Llama that the card holds on a site, beside AdamW. With torch,
it times `demo-optax train` beside transformers.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks import measure, shapes, updates
from benchmarks.accelerator import checks, llama
from benchmarks.trainer import speed

PARTS = ("trainer", "site", "checks", "updates")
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


def measurements(args: argparse.Namespace) -> Iterator[tuple[str, measure.Row]]:
    """Each row with its table. The first parts have processes of their own, which need the card."""
    if "trainer" in args.parts and importlib.util.find_spec("torch"):
        for name in ["tiny"] if args.tiny else ["6M", "135M"]:
            yield "The trainer beside transformers", speed.row(name)
    elif "trainer" in args.parts:
        print("torch is not installed, so the trainer is not compared with transformers.")
    if "site" in args.parts:
        for row in llama.rows(["tiny"] if args.tiny else args.llamas or llama.sizes_for_the_card()):
            yield "A site", row
    if jax.default_backend() == "cpu":
        print("There is no accelerator here, so the CPU is compared with itself.")
    width = 64 if args.tiny else 1024
    if "checks" in args.parts:
        for name in checks.OPTIMIZERS:
            yield "Checks", checks.check(name, width)
    if "updates" in args.parts:
        weights = shapes.layer(width)[:1] if args.tiny else shapes.olmo(width)
        grads = jax.device_put(updates.random_like(weights, 1))
        for name in TIMED:
            yield "Update and apply", timed(name, weights, grads, 1 if args.tiny else 5)


def main() -> None:
    parser = measure.parser(__doc__, "accelerator")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="by default all")
    parser.add_argument("--llamas", nargs="+", choices=shapes.LLAMAS, help="the site's models")
    parser.add_argument("--tiny", action="store_true", help="only shows that the command works")
    args = parser.parse_args()
    start = time.monotonic()
    tables: dict[str, list[measure.Row]] = {}
    try:
        for table, row in measurements(args):
            print(row, flush=True)
            tables.setdefault(table, []).append(row)
    finally:
        tables["Targets for an H100"] = verdicts(tables.get("Update and apply", []))
        tables["A site's targets for an H100"] = llama.verdicts(tables.get("A site", []))
        tables = {title: rows for title, rows in tables.items() if rows}
        measure.record(args.out, tables, seconds=time.monotonic() - start, tiny=args.tiny)
    if any("NO" in row.values() for row in tables.get("Checks", [])):
        sys.exit(f"error: a check failed. Please report {args.out}.")


if __name__ == "__main__":
    main()
