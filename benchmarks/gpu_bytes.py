"""Counts the bytes that each update moves through an H100's memory, and models its time.

The programs are compiled for H100s, and none is run. Each includes applying the update.
"""

import argparse
import collections
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

import demo_optax as dx
from benchmarks import h100, launches, measure, shapes
from benchmarks.launches import Launch

RATE = 1e-3
ON_DP = {"learning_rate": RATE, "axis_name": "dp"}
# The name tells `local_demo` which matrix is the embedding.
_EMBEDDING, *_LAYERS = shapes.olmo(1024)
MODELS = {
    "transformer": {"embedding": _EMBEDDING, "layers": _LAYERS},
    "layer": shapes.layer(),
    "ResNet-50": shapes.resnet50(),
    "odd shapes": shapes.odd_shapes(),
}
MESHES = {
    "1": {"dp": 1},
    "8": {"dp": 8},
    "64": {"dp": 64},
    "2×4": {"dp": 2, "fsdp": 4},
}


class Update(NamedTuple):
    """An optimizer, and the share of its steps that takes each of its named branches."""

    tx: optax.GradientTransformation
    shares: Mapping[str, float] = {"": 1}


def _dense(tx: optax.GradientTransformation) -> Update:
    return Update(optax.chain(dx.dense_mean("dp"), tx))


_ZERO_ONE = dx.zero_one_adam(var_freeze_step=100, local_step_scaler=100, **ON_DP)
_ROUND = {"local": 3 / 4, "sync": 1 / 4}
UPDATES = {
    "AdamW": _dense(optax.adamw(RATE)),
    "LAMB": _dense(optax.lamb(RATE)),
    "Muon": _dense(optax.contrib.muon(RATE)),
    "DeMo, kernels": Update(dx.demo(implementation="mosaic", **ON_DP)),
    "DeMo, XLA": Update(dx.demo(implementation="xla", **ON_DP)),
    "1-bit Adam": Update(dx.onebit_adam(freeze_step=100, **ON_DP), {"onebit": 1}),
    "1-bit LAMB": Update(dx.onebit_lamb(freeze_step=100, **ON_DP), {"onebit": 1}),
    "0/1 Adam, local step": Update(_ZERO_ONE, {"local": 1}),
    "0/1 Adam, exchange": Update(_ZERO_ONE, {"sync": 1}),
    "local_demo": Update(dx.local_demo(**ON_DP), _ROUND),
    "local_demo, kernels": Update(dx.local_demo(implementation="mosaic", **ON_DP), _ROUND),
}


def _fsdp_spec(leaf: jax.ShapeDtypeStruct, shards: int) -> jax.P:
    """Shards a matrix along its longest axis that divides evenly."""
    even = [axis for axis, size in enumerate(leaf.shape) if size % shards == 0]
    if shards == 1 or leaf.ndim < 2 or not even:
        return jax.P()
    return jax.P(*[None] * max(even, key=leaf.shape.__getitem__), "fsdp")


@functools.lru_cache(1)
def compiled(tx: optax.GradientTransformation, model: str, workers: str) -> launches.Program:
    """Compiles the update under `distribute`, and applying it, with donation."""
    mesh = h100.mesh(**MESHES[workers])
    shards = mesh.shape.get("fsdp", 1)
    specs = jax.tree.map(lambda leaf: _fsdp_spec(leaf, shards), MODELS[model])
    tx = dx.distribute(tx, mesh, "dp", param_specs=specs)

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    grads, state, params = shapes.update_arguments(tx, MODELS[model], mesh, specs)
    placed = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    program = h100.compile_step(
        step, params, state, grads, donate_argnums=(0, 1), out_shardings=placed
    )
    return launches.Program(program.as_text())


def mean_step(name: str, model: str, workers: str) -> list[tuple[float, Launch]]:
    """Returns each launch of an update, with the share of the steps that run it."""
    tx, shares = UPDATES[name]
    program = compiled(tx, model, workers)
    return [(share, x) for branch, share in shares.items() for x in program.launches([branch])]


def figures(step: list[tuple[float, Launch]], model: str, workers: str) -> measure.Row:
    """Returns the bytes for each parameter that one GPU updates, and that GPU's modelled time."""
    parameters = sum(math.prod(x.shape) for x in jax.tree.leaves(MODELS[model]))
    on_a_gpu = parameters / MESHES[workers].get("fsdp", 1)
    return {
        "bytes a parameter": sum(share * x.count * x.bytes for share, x in step) / on_a_gpu,
        "launches": round(sum(share * x.count for share, x in step)),
        "modelled ms": 1000 * sum(share * x.seconds for share, x in step),
    }


def explain(step: list[tuple[float, Launch]], model: str, workers: str) -> str:
    """Returns a table of where an update's bytes go, by each kernel's kind and source."""
    groups = collections.defaultdict(list)
    for share, launch in step:
        source = launch.instruction.attribute(r'op_name="(.*?)"') or ""
        groups[launch.kind, source[-70:]].append((share, launch))
    rows = [
        {"kind": kind, "source": source} | figures(own, model, workers)
        for (kind, source), own in groups.items()
    ]
    rows.sort(key=lambda row: -row["bytes a parameter"])
    return measure.table(row for row in rows if row["bytes a parameter"] >= 0.05)


def parse() -> argparse.Namespace:
    parser = measure.parser(__doc__, "gpu_bytes")
    parser.add_argument("--updates", nargs="+", choices=UPDATES, default=UPDATES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--workers", nargs="+", choices=MESHES, default=MESHES)
    parser.add_argument("--explain", action="store_true", help="prints where the bytes go")
    return parser.parse_args()


def main() -> None:
    args = parse()
    rows = []
    for model in args.models:
        for workers in args.workers:
            for name in args.updates:
                step = mean_step(name, model, workers)
                rows.append({"model": model, "workers": workers, "update": name})
                rows[-1] |= figures(step, model, workers)
                print(rows[-1], flush=True)
                if args.explain:
                    print(explain(step, model, workers))
    measure.record(args.out, {"Updates": rows})


if __name__ == "__main__":
    main()
