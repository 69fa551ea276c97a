"""Times Llama's `value_and_grad` on all devices: tiled, untiled and as XLA splits it."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from benchmarks import measure, profile
from benchmarks.domino_model import VARIANTS, Workload

CPU_DEVICES = 2
CPU_WORKLOAD = Workload(width=256, hidden=512, heads=4, layers=2, tokens=64, dtype="float32")


def filled(abstract: Any) -> jax.Array:
    values = np.random.default_rng(0).normal(0, 0.02, abstract.shape).astype(abstract.dtype)
    return jax.make_array_from_callback(abstract.shape, abstract.sharding, values.__getitem__)


def main() -> None:
    parser = measure.parser(__doc__, "domino_speed")
    parser.add_argument("--rounds", type=int, default=10)
    for field in dataclasses.fields(Workload):
        kind = {"action": "store_true"} if field.type is bool else {"type": field.type}
        parser.add_argument(f"--{field.name.replace('_', '-')}", **kind, help=f"({field.default})")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    workload = CPU_WORKLOAD if jax.default_backend() == "cpu" else Workload(layers=4)
    given = {name: value for name in vars(workload) if (value := getattr(args, name))}
    workload = dataclasses.replace(workload, **given)
    mesh = jax.sharding.Mesh(jax.devices(), ("tp",))

    steps = {}
    for name, tiles in VARIANTS.items():
        fn, *inputs = workload.step(tiles, mesh)
        compiled = jax.jit(fn).lower(*inputs).compile()
        steps[name] = functools.partial(compiled, *jax.tree.map(filled, inputs))
    rows = []
    for name, time in measure.interleaved(steps, args.rounds).items():
        exposed = profile.exposed(profile.events(steps[name].func, steps[name], args.rounds))
        rows.append({"program": name, "ms": time, "exposed collectives, ms": exposed / args.rounds})
    measure.record(args.out, {f"{mesh.size} devices": rows}, workload=vars(workload))


if __name__ == "__main__":
    main()
