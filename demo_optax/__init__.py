"""Optimizers and matmuls for JAX, for training when the network is the bottleneck."""

from demo_optax.optimizers.demo import demo, scale_by_demo
from demo_optax.optimizers.means import dense_mean, onebit_mean
from demo_optax.optimizers.onebit_adam import onebit_adam, scale_by_onebit_adam
from demo_optax.optimizers.onebit_lamb import onebit_lamb
from demo_optax.optimizers.zero_one_adam import zero_one_adam
from demo_optax.workers.distribute import distribute, state_specs
from demo_optax.workers.grads import local_params, worker_grads
from demo_optax.workers.wrappers import accumulate, apply_if_all_finite
from demo_optax.analysis.metrics import metrics
