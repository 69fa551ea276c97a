"""Optimizers and matmuls for JAX, for training when the network is the bottleneck."""

from demo_optax import domino
from demo_optax.analysis.drift import replica_drift
from demo_optax.analysis.metrics import metrics
from demo_optax.analysis.plan import Plan, plan
from demo_optax.analysis.report import Collective, Traffic
from demo_optax.analysis.traffic import traffic
from demo_optax.optimizers.demo import demo, scale_by_demo
from demo_optax.optimizers.means import dense_mean, onebit_mean
from demo_optax.optimizers.onebit_adam import onebit_adam, scale_by_onebit_adam
from demo_optax.optimizers.onebit_lamb import onebit_lamb
from demo_optax.optimizers.zero_one_adam import zero_one_adam
from demo_optax.workers.distribute import distribute, state_specs
from demo_optax.workers.grads import local_params, worker_grads
from demo_optax.workers.resize import resize_workers
from demo_optax.workers.wrappers import accumulate, apply_if_all_finite

__all__ = [
    "demo",
    "scale_by_demo",
    "onebit_adam",
    "scale_by_onebit_adam",
    "onebit_lamb",
    "zero_one_adam",
    "onebit_mean",
    "dense_mean",
    "distribute",
    "worker_grads",
    "local_params",
    "state_specs",
    "accumulate",
    "apply_if_all_finite",
    "resize_workers",
    "traffic",
    "Traffic",
    "Collective",
    "plan",
    "Plan",
    "metrics",
    "replica_drift",
    "domino",
]
