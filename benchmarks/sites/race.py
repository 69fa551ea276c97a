"""Races sites against an all-reduce, over a long round trip. Run it as root on Linux."""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import measure
from benchmarks.sites import contest, network, stores

DENSE, OURS = "AdamW, bfloat16", "local_demo"
# The steps that compile or fill the link, and the timed ones after them, in whole rounds.
STEPS = {DENSE: (3, 5), OURS: (48, 64), "DiLoCo": (48, 48)}


def run_both(
    hosts: list[list[str]], variables: dict[str, str], settings: list[Any]
) -> dict[str, Any]:
    """The slower host's result."""
    environment = stores.without_proxies() | variables | {"JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, own in enumerate(settings):
            given = json.dumps(own | {"rank": rank}, default=str)
            command = [*hosts[rank], sys.executable, "-m", "benchmarks.sites.runner", given]
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        if any(process.wait() for process in processes):
            sys.exit("error: a host failed. Its message is above.")
        results = [json.loads(process.stdout.readlines()[-1]) for process in processes]
        return max(results, key=lambda result: result["seconds"])


def step_times(found: dict[str, Any], args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """For each entrant and link. Ours goes all the way to the target on the slowest."""
    times: dict[str, dict[str, Any]] = {name: {} for name in found}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        link = stack.enter_context(network.far_apart(args.round_trip / 1000))
        server = stack.enter_context(stores.seaweed(folder, network.ADDRESSES[2], link.hosts[2]))
        ready = stores.Bucket(server, "ready")
        wait = [sys.executable, "-m", "benchmarks.sites.stores", ready.url]
        subprocess.run(
            [*link.hosts[2], *wait], env=stores.without_proxies() | ready.variables, check=True
        )

        def settings(name: str, store: str | None, quorum: int = 2, **more: Any) -> dict[str, Any]:
            own = {"name": name, "rate": found[name]["rate"], "store": store, "quorum": quorum}
            return vars(args) | own | {"untimed": STEPS[name][0], "steps": sum(STEPS[name])} | more

        whole_run = {"steps": max(sum(STEPS[OURS]), found[OURS]["steps"] or 0)}
        for i, (name, megabits) in enumerate(itertools.product(found, args.megabits)):
            link.megabits, bucket = megabits, stores.Bucket(server, str(i))
            own = settings(name, None if name == DENSE else bucket.url, port=7000 + i)
            if (name, megabits) == (OURS, min(args.megabits)):
                # Two at once, so that the machine is as busy as in the race.
                alone = [settings(OURS, str(folder / f"alone {i}"), 1, **whole_run) for i in (0, 1)]
                times[OURS]["alone"], own = run_both(link.hosts, {}, alone), own | whole_run
            times[name][f"{megabits} Mbit/s"] = run_both(link.hosts, bucket.variables, [own] * 2)
            print(name, times[name], flush=True)
    return times


def tables(
    found: dict[str, Any], times: dict[str, Any], target: float
) -> dict[str, list[measure.Row]]:
    races = []
    for name, result in found.items():
        row = {"optimizer": name, "rate": result["rate"], "steps": result["steps"]}
        for link, dense in (
            times[DENSE].items() if result["steps"] and found[DENSE]["steps"] else ()
        ):
            row[link] = result["steps"] * times[name][link]["seconds"]
            row[f"× sooner at {link}"] = found[DENSE]["steps"] * dense["seconds"] / row[link]
        races.append(row)
    return {
        "Milliseconds a step": [
            {"optimizer": name} | {link: 1000 * run["seconds"] for link, run in by_link.items()}
            for name, by_link in times.items()
        ],
        f"Seconds to a validation loss of {target}": races,
    }


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = measure.parser(__doc__, "site_race")
    add = parser.add_argument
    add("--text", type=Path, nargs="+", default=[], help="UTF-8 files (Python's own library)")
    add("--megabits", type=int, nargs="+", default=[20, 100])
    add("--round-trip", type=float, default=100, help="in milliseconds")
    add("--target", type=float, default=2.2, help="the validation loss")
    add("--most-steps", type=int, default=1200)
    add("--width", type=int, default=256)
    add("--layers", type=int, default=4)
    add("--search", type=Path, help="an earlier record, whose rates and steps are used again")
    return parser.parse_args(argv)


def main() -> None:
    args = parse()
    if args.search:
        found = json.loads(args.search.read_text())["search"]
    else:
        found = {name: contest.search(name, args) for name in contest.ENTRANTS}
    times = step_times(found, args)
    measure.record(args.out, tables(found, times, args.target), search=found, runs=times)


if __name__ == "__main__":
    main()
