"""Optimizer states for `pickle`, which names their classes' modules.

With a release's code on the path, this writes its file: python tests/release/pickles.py FILE
"""

import pickle
import sys
import zlib
from pathlib import Path

import jax
import numpy as np
from flax import linen

import demo_optax as dx

OPTIMIZERS = {
    "demo": lambda: dx.apply_if_all_finite(dx.accumulate(dx.demo(0.1, axis_name="dp"), 2), "dp"),
    "local_muon": lambda: dx.demo(0.1, update_rule="local_muon", axis_name="dp"),
    "onebit_adam": lambda: dx.onebit_adam(0.1, freeze_step=1, axis_name="dp"),
    "onebit_lamb": lambda: dx.onebit_lamb(0.1, freeze_step=1, axis_name="dp"),
    "zero_one_adam": lambda: dx.zero_one_adam(
        0.1, var_freeze_step=1, local_step_scaler=1, axis_name="dp"
    ),
    "local_demo": lambda: dx.local_demo(0.1, delay=1, axis_name="dp"),
    "kl_shampoo": lambda: dx.local_demo(0.1, inner="kl_shampoo", axis_name="dp"),
}


def start(name):
    """Returns a distributed optimizer, Linen's boxed parameters, and the workers' gradients."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("dp", "fsdp"))
    tx = dx.distribute(OPTIMIZERS[name](), mesh, "dp", param_specs=jax.P("fsdp"))
    params = {"w": linen.Partitioned(np.ones((8, 8), np.float32), ("fsdp", None))}
    grads = {"w": params["w"].replace(value=np.arange(128, dtype=np.float32).reshape(2, 8, 8))}
    return tx, params, grads


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    states = {}
    for name in OPTIMIZERS:
        tx, params, grads = start(name)
        state = jax.device_get(tx.update(grads, tx.init(params), params)[1])
        states[name] = (pickle.dumps(state), jax.tree.leaves(state))
    Path(sys.argv[1]).write_bytes(zlib.compress(pickle.dumps(states)))
