"""Reads the programs that XLA compiles for GPUs: how well Domino hides its collectives."""

import dataclasses
import time

import jax

import demo_optax as dx
from benchmarks import measure
from benchmarks.domino_model import VARIANTS, Workload
from demo_optax import gpus

# 60% of the dense bfloat16 peak, and NVLink's bits a second each way, from NVIDIA's data sheets.
CARDS = {
    "h100": {"flops": 0.6 * 989e12, "bandwidth": 8 * 450e9, "latency": 10e-6},
    "a100": {"flops": 0.6 * 312e12, "bandwidth": 8 * 300e9, "latency": 10e-6},
}
# It is on by default for H100s.
A100_FLAGS = {"xla_gpu_enable_latency_hiding_scheduler": True}
KINDS = {"tensor": Workload(remat=True), "sequence": Workload(remat=True, sequence_parallel=True)}


def traffic(workload: Workload, tiles: int | None, card: str) -> dx.Traffic:
    step = workload.step(tiles, gpus.mesh(card, tp=8))
    return dx.traffic(gpus.compile(*step, flags=A100_FLAGS if card == "a100" else None))


def overlap(card: str, kind: str) -> list[measure.Row]:
    found = {name: traffic(KINDS[kind], tiles, card) for name, tiles in VARIANTS.items()}
    times = {name: one.estimate(**CARDS[card]) for name, one in found.items()}
    steps = {name: one.compute + one.exposed for name, one in times.items()}
    return [
        {
            "card": card.upper(),
            "parallelism": kind,
            "program": name,
            "GB received": one.received / 1e9,
            "% hidden": 100 * one.hidden_bytes / one.bytes,
            "matmuls, ms": 1000 * times[name].compute,
            "exposed, ms": 1000 * times[name].exposed,
            "× Megatron's speed": steps["Megatron"] / steps[name],
        }
        for name, one in found.items()
    ]


def compile_time(layers: int) -> measure.Row:
    jax.clear_caches()
    start = time.process_time()
    traffic(dataclasses.replace(KINDS["tensor"], layers=layers), 2, "h100")
    return {"layers": layers, "seconds": time.process_time() - start}


def main() -> None:
    parser = measure.parser(__doc__, "schedule")
    args = parser.parse_args()
    if missing := gpus.missing_packages():
        parser.error(f"the GPU compiler is absent: install {missing}, as docs/domino.md says")
    tables = {
        "Overlap": [row for card in CARDS for kind in KINDS for row in overlap(card, kind)],
        "Compiling": [compile_time(layers) for layers in (4, 32)],
    }
    measure.record(args.out, tables)


if __name__ == "__main__":
    main()
