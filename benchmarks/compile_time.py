"""Times the way from a distributed optimizer's `init` to its compiled update."""

import time

import jax
import jax.numpy as jnp
import optax

import demo_optax as dx
from benchmarks import measure, shapes

ON_DP = {"learning_rate": 1e-3, "axis_name": "dp"}
OPTIMIZERS = {
    "adamw": optax.chain(dx.dense_mean("dp"), optax.adamw(1e-3)),
    "local_demo": dx.local_demo(**ON_DP),
    "local_demo, delay=1": dx.local_demo(delay=1, **ON_DP),
    "demo": dx.demo(**ON_DP),
    "demo, local_muon": dx.demo(update_rule="local_muon", **ON_DP),
    "onebit_adam": dx.onebit_adam(freeze_step=10, **ON_DP),
    "onebit_lamb": dx.onebit_lamb(freeze_step=10, **ON_DP),
    "zero_one_adam": dx.zero_one_adam(var_freeze_step=10, local_step_scaler=10, **ON_DP),
}
BLOCK = [(256, 768), (256, 256), (256, 1024), (1024, 256), (256,), (256,)]


def seconds(name: str, leaves: int) -> measure.Row:
    jax.clear_caches()
    mesh = jax.make_mesh((jax.device_count(),), ("dp",))
    params = [jnp.zeros(BLOCK[i % len(BLOCK)]) for i in range(leaves)]
    start = time.perf_counter()
    tx = dx.distribute(OPTIMIZERS[name], mesh, "dp")
    jax.block_until_ready(tx.init(params))
    ready = time.perf_counter()
    jax.jit(tx.update).lower(*shapes.update_arguments(tx, params, mesh)).compile()
    end = time.perf_counter()
    return {"optimizer": name, "init": ready - start, "compile": end - ready, "both": end - start}


def main() -> None:
    parser = measure.parser(__doc__, "compile_time")
    parser.add_argument("--leaves", type=int, nargs="+", default=[150])
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    seconds("adamw", 1)  # starts the compiler
    tables = {}
    for leaves in args.leaves:
        rows = [seconds(name, leaves) for name in OPTIMIZERS]
        rows = [row | {"× AdamW": row["both"] / rows[0]["both"]} for row in rows]
        tables[f"Seconds for {leaves} leaves"] = rows
    measure.record(args.out, tables)


if __name__ == "__main__":
    main()
