"""Times a distributed optimizer's `init`, and compiling its update, as the leaves grow."""

import time

import jax
import jax.numpy as jnp
import optax

import demo_optax as dx
from benchmarks import measure, shapes

OPTIMIZERS = {
    "adamw": lambda: optax.chain(dx.dense_mean("dp"), optax.adamw(1e-3)),
    "demo": lambda: dx.demo(1e-3, axis_name="dp"),
    "onebit_adam": lambda: dx.onebit_adam(1e-3, freeze_step=10, axis_name="dp"),
}
BLOCK = [(256, 768), (256, 256), (256, 1024), (1024, 256), (256,), (256,)]


def seconds(name: str, leaves: int) -> measure.Row:
    jax.clear_caches()
    mesh = jax.make_mesh((jax.device_count(),), ("dp",))
    params = [jnp.zeros(BLOCK[i % len(BLOCK)]) for i in range(leaves)]
    start = time.perf_counter()
    tx = dx.distribute(OPTIMIZERS[name](), mesh, "dp")
    jax.block_until_ready(tx.init(params))
    ready = time.perf_counter()
    jax.jit(tx.update).lower(*shapes.update_arguments(tx, params, mesh)).compile()
    return {f"init, {leaves}": ready - start, f"compile, {leaves}": time.perf_counter() - ready}


def main() -> None:
    parser = measure.parser(__doc__, "compile_time")
    parser.add_argument("--leaves", type=int, nargs=2, default=[30, 300])
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    few, many = args.leaves
    rows = [{"optimizer": name} | seconds(name, few) | seconds(name, many) for name in OPTIMIZERS]
    measure.record(args.out, {"Seconds, by the number of leaves": rows})


if __name__ == "__main__":
    main()
