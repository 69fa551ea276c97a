"""Timing, and recording what was measured."""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

Row = dict[str, Any]


def parser(description: str, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = Path("runs", f"{name}.json")
    parser.add_argument("--out", type=Path, default=default, help="the results (%(default)s)")
    return parser


def interleaved(steps: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each step's median milliseconds. Taking turns spreads the machine's moods over all."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step())
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def in_a_process(fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)` from a new process, which has the GPU and its peak memory to itself."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        return process.submit(fn, *args).result()


def table(rows: Iterable[Row]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{value:,}" if isinstance(value, int) else str(value or "")

    rows = list(rows)
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, ["---"] * len(header), *([cell(r.get(n)) for n in header] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def record(out: Path, tables: Mapping[str, list[Row]], **more: Any) -> None:
    """Prints the tables, and saves them with the machine that they are from."""
    for title, rows in tables.items():
        print(f"\n{title}\n\n{table(rows)}")
    save(out, tables, **more)


def saved_tables(path: Path) -> dict[str, list[Row]]:
    """Returns the tables that `save` wrote, if it has."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {title: rows for title, rows in saved.items() if isinstance(rows, list)}


def save(out: Path, tables: Mapping[str, list[Row]], **more: Any) -> None:
    machine = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "architecture": platform.machine(),
        "jax": jax.__version__,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({"machine": machine, **tables, **more}, indent=1) + "\n")
