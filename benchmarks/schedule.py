"""Reads the programs that XLA compiles for H100s: Domino's overlap, and DeMo's sorts and memory."""

import re

import demo_optax as dx
from benchmarks import h100, measure, shapes
from benchmarks.domino_model import VARIANTS, Workload


def overlap(name: str, tiles: int | None, axis: str, **sizes: int) -> measure.Row:
    step = h100.compile_step(*Workload().step(tiles, h100.mesh(**sizes)))
    traffic = dx.traffic(step).select(axis=axis)
    return {
        "program": name,
        "mesh": ", ".join(f"{axis}={size}" for axis, size in sizes.items()),
        "axis": axis,
        "collectives": len(traffic.collectives),
        "MB": traffic.bytes / 1e6,
        "% hidden": 100 * traffic.hidden_bytes / traffic.bytes,
    }


def selection(top_k: int) -> measure.Row:
    mesh = h100.mesh(dp=8)
    tx = dx.distribute(dx.demo(1e-3, top_k=top_k, axis_name="dp"), mesh, "dp")
    arguments = shapes.update_arguments(tx, shapes.olmo(1024), mesh)
    step = h100.compile_step(tx.update, *arguments, donate_argnums=1)
    text = step.as_text()
    sorted_shapes = re.findall(r"= \(?\w+\[([\d,]+)\].* sort\(", text)
    return {
        "k": top_k,
        "lengths sorted": str(sorted({int(shape.split(",")[-1]) for shape in sorted_shapes})),
        "library calls": ", ".join(sorted(set(re.findall(r'custom_call_target="(.*?)"', text)))),
        "temporary MB": step.memory_analysis().temp_size_in_bytes / 1e6,
    }


def main() -> None:
    parser = measure.parser(__doc__, "schedule")
    args = parser.parse_args()
    if missing := h100.missing_packages():
        parser.error(f"the GPU compiler is absent: install {missing}, as docs/domino.md says")
    domino = [overlap(name, tiles, "tp", tp=4) for name, tiles in VARIANTS.items()]
    domino.append(overlap("Domino, 2 tiles", 2, "dp", dp=2, tp=4))
    demo = [selection(top_k) for top_k in (8, 32)]
    measure.record(args.out, {"Overlap": domino, "DeMo on OLMo-300M, 8 workers": demo})


if __name__ == "__main__":
    main()
