"""Searches a method's numbers at one size, or trains with the numbers that a search found.

Many of these commands may run at once. They compile side by side, and take turns on the device.
"""

import argparse
import time
import zlib
from pathlib import Path

import filelock
import jax
import numpy as np

from benchmarks.scaling import corpus, records, search, workload
from benchmarks.scaling.methods import METHODS, Numbers
from benchmarks.scaling.workload import SIZES, Trial


def found_numbers(args: argparse.Namespace) -> Numbers:
    if not (
        results := records.searched(
            records.load(args.out), args.numbers_of or args.method, args.carry
        )
    ):
        raise SystemExit(f"error: {args.out} has no search at {args.carry}. Run that first.")
    return search.carried(search.centre(results), SIZES[args.carry], SIZES[args.size])


def run(args: argparse.Namespace) -> None:
    method, size = METHODS[args.method], SIZES[args.size]
    text = np.fromfile(args.text, np.uint8) if args.text else corpus.installed_source()
    origin = jax.devices()[0].device_kind, f"{len(text)} bytes, CRC {zlib.crc32(text):08x}"
    train = workload.trainer(method, size, text, len(args.seeds) if args.seeds else search.DRAWS)

    def record(stage: str, trials: list[Trial]) -> None:
        with filelock.FileLock(args.out.with_suffix(".lock"), poll_interval=0.01):
            start, losses = time.monotonic(), train(trials).astype(float).round(4)
            own = (
                records.Record(args.method, args.size, stage, x.seed, x.numbers, loss, *origin)
                for x, loss in zip(trials, losses, strict=True)
            )
            records.append(args.out, own)
            took = f"{time.monotonic() - start:.0f} s"
        print(f"{args.method} at {args.size}: best loss {np.nanmin(losses)}, in {took}", flush=True)

    start = found_numbers(args) if args.carry else method.guess
    if args.seeds:
        return record(args.carry, [Trial(start, seed) for seed in args.seeds])
    while (
        len(done := records.searched(records.load(args.out), args.method, args.size))
        < args.generations * search.DRAWS
    ):
        record(records.SEARCH, [Trial(numbers, 0) for numbers in search.generation(start, done)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("method", choices=METHODS)
    add("size", choices=SIZES)
    add("--generations", type=int, default=0, help="search until there are this many")
    add("--seeds", type=int, nargs="+", help="train on these, with the numbers of --carry")
    add("--carry", choices=SIZES, help="start from the result of the search at this size")
    add("--numbers-of", choices=METHODS, help="take that search from another method")
    add("--text", type=Path, help="a file of bytes (the installed Python source)")
    add("--out", type=Path, default=Path("runs/scaling.jsonl"), help="(%(default)s)")
    args = parser.parse_args(argv)
    if bool(args.generations) == bool(args.seeds) or (args.seeds and not args.carry):
        parser.error("give either --generations, or --seeds and --carry")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    run(args)


if __name__ == "__main__":
    main()
