"""What joining, watching and loading cost in an old run, on a store that takes 100 ms a request.

The run is a real one of one site, whose manifests are copied and numbered to make it older.
"""

import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import demo_optax as dx
from benchmarks import measure
from benchmarks.sites import mock_s3, stores
from demo_optax.sites import _records, _report

ROUNDS = 40
TX, PARAMS = dx.local_demo(0.01, every=1, top_k=2048), {"w": jnp.ones((16, 16))}


def young_run(store: Any) -> None:
    with dx.sites.join(store, TX, name="founder") as site:
        params, state = site.sync(PARAMS, site.tx.init(PARAMS))
        while site.step < ROUNDS:
            updates, state = site.tx.update(params, state, params)
            params, state = site.sync({"w": params["w"] + updates["w"]}, state, tokens=1)


def aged(objects: dict[str, bytes], rounds: int) -> dict[str, bytes]:
    """The same keys and bytes, as if that many rounds and then a snapshot had been written."""
    newest = max(int(key[2:]) for key in objects if key.startswith("s/"))
    last = _records.read(_records.Manifest, objects[f"c/{newest - 1}"], "")
    found = {key: data for key, data in objects.items() if key[0] in "rnm"}
    for key, data in objects.items():
        if key.split("/")[:2] in (["s", str(newest)], ["w", str(newest)]):
            found[key.replace(str(newest), str(rounds), 1)] = data
    for number in range(rounds):
        seen = dict.fromkeys(last.last_seen, number)
        found[f"c/{number}"] = _records.write(_records.replace(last, round=number, last_seen=seen))
    return found


def join(store: Any) -> None:
    with dx.sites.join(store, TX, name="newcomer") as site:
        site.sync(PARAMS, site.tx.init(PARAMS))


CALLS: dict[str, Callable[[Any], Any]] = {
    "join": join,
    "status": dx.sites.status,
    "load": dx.sites.load,
    "report": _report.report,
}


def costs(ages: list[int], latency: float) -> list[measure.Row]:
    rows = []
    with mock_s3.serving() as server:
        store = stores.Bucket(server, "run").store()
        young_run(store)
        young = {key.removeprefix("run/"): data for key, (data, _) in server.objects.items()}
        for rounds in ages:
            server.objects = {f"run/{key}": (x, 1.0) for key, x in aged(young, rounds).items()}
            server.latency = latency
            for name, call in CALLS.items():
                start, before = time.monotonic(), server.requests.total()
                call(store)
                seconds, requests = time.monotonic() - start, server.requests.total() - before
                rows.append(
                    {"call": name, "rounds": rounds, "requests": requests, "seconds": seconds}
                )
    return sorted(rows, key=lambda row: list(CALLS).index(row["call"]))


if __name__ == "__main__":
    args = measure.parser(__doc__, "site_age").parse_args()
    measure.record(args.out, {"Young and old": costs([100, 100_000], 0.1)})
