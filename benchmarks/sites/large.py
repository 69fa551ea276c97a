"""A site of Llama's shapes on this machine's CPU, with made-up gradients. It needs Linux.

Each phase has a process of its own, whose resident memory is read from /proc.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import demo_optax as dx
from benchmarks import measure, shapes

LEAN = {"state_dtype": "bfloat16", "fast_muon": True}
# With the outer momentum of the settings for sites, but rounds of one step that land at once.
TX = dx.local_demo(1e-3, every=1, top_k=168, outer_momentum=0.0, weight_decay=0.1, **LEAN)


def resident(field: str) -> float:
    return (
        1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e9
    )


@contextlib.contextmanager
def phase(name: str, rows: list[measure.Row]) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, before = time.monotonic(), resident("VmRSS")
    yield
    sizes = {"GB before": before, "peak GB": resident("VmHWM")}
    rows.append({"phase": name, **sizes, "seconds": time.monotonic() - start})
    print(rows[-1], flush=True)


@functools.partial(jax.jit, static_argnums=0)
def made_up(size: str, seed: float) -> Any:
    def noise(like: jax.ShapeDtypeStruct) -> jax.Array:
        places = (jax.lax.broadcasted_iota("float32", like.shape, i) for i in range(like.ndim))
        return 0.02 * jnp.sin(
            functools.reduce(lambda a, b: (a + seed) * (b + 1) % 97, places, seed)
        )

    return jax.tree.map(noise, shapes.llama(size))


def fingerprint(weights: Any) -> list[float]:
    return [float(jnp.vdot(leaf, leaf)) for leaf in jax.tree.leaves(weights)]


def found_and_train(size: str, store: str) -> tuple[list[measure.Row], list[float]]:
    rows: list[measure.Row] = []
    with dx.sites.join(store, TX, name="founder", donate=True) as site:

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = site.tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = made_up(size, 1.0)
        carry = jax.block_until_ready((params, site.tx.init(params)))
        with phase("founding, with a snapshot", rows):
            carry = site.sync(*carry)
        for number in (1, 2):
            with phase(f"step {number}", rows):
                carry = jax.block_until_ready(step(*carry, made_up(size, 1.0 + number)))
            with phase(f"round {number}", rows):
                carry = site.sync(*carry)
        return rows, fingerprint(carry[1].shared)


def join(size: str, store: str) -> tuple[list[measure.Row], list[float]]:
    rows: list[measure.Row] = []
    with dx.sites.join(store, TX, name="newcomer", donate=True) as site:
        params = made_up(size, 9.0)
        carry = jax.block_until_ready((params, site.tx.init(params)))
        with phase("joining, from other weights", rows):
            carry = site.sync(*carry)
        return rows, fingerprint(carry[1].shared)


def load(size: str, store: str) -> tuple[list[measure.Row], list[float]]:
    rows: list[measure.Row] = []
    with phase("load, from shapes", rows):
        weights = jax.block_until_ready(dx.sites.load(store, TX, shapes.llama(size)))
    return rows, fingerprint(weights)


def main() -> None:
    parser = measure.parser(__doc__, "site_large")
    parser.add_argument("--size", choices=shapes.LLAMAS, default="1.1B", help="(%(default)s)")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    processes = concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as store, processes:
        results = [
            processes.submit(fn, args.size, store).result() for fn in (found_and_train, join, load)
        ]
    if any(ending != results[0][1] for _, ending in results):
        raise SystemExit("error: the founder, the newcomer and load have different weights.")
    weights = dx.plan(TX, shapes.llama(args.size)).parameters * 4 / 1e9
    rows = [row for found, _ in results for row in found]
    measure.record(args.out, {"Resident memory": rows}, size=args.size, weights_gb=weights)


if __name__ == "__main__":
    main()
