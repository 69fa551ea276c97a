"""The optimizers that race over the link, at constant rates that were tuned on seed 0."""

import jax
import jax.numpy as jnp
import optax
from jax import lax

import demo_optax as dx

WARM_UP, FREEZE_STEP = 20, 30
SCALE = 1024
CLIP = optax.clip_by_global_norm(1.0)
ADAM = {"b1": 0.8, "b2": 0.95, "weight_decay": 0.1}
# The recorded race had dense steps in float32.
ONEBIT = ADAM | {"axis_name": "dp", "warmup_dtype": "float32"}


def bfloat16_mean(grads: optax.Updates, _: object) -> optax.Updates:
    """XLA:CPU would send bfloat16 as float32, so the rounded values travel scaled, in float16."""

    def mean(grad: jax.Array) -> jax.Array:
        carried = (SCALE * grad.astype(jnp.bfloat16)).astype(jnp.float16)
        return lax.pmean(carried, "dp").astype(grad.dtype) / SCALE

    return jax.tree.map(mean, grads)


def rate(peak: float) -> optax.Schedule:
    return optax.warmup_constant_schedule(0.0, peak, WARM_UP)


def adamw(mean: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(mean, CLIP, optax.adamw(rate(0.0005), **ADAM))


SPARSE = {"value_bits": 1, "average": "workers", "decay": 0.95, "weight_decay": 0.1}
LOCAL = {"var_update_scaler": FREEZE_STEP + 1, "local_step_scaler": 50, "local_step_clipper": 4}
COMPRESSED = {
    "DeMo": dx.demo(rate(0.0005), top_k=16, chunk_size=32, axis_name="dp", **SPARSE),
    "1-bit Adam": dx.onebit_adam(rate(0.0005), freeze_step=FREEZE_STEP, **ONEBIT),
    "1-bit LAMB": dx.onebit_lamb(rate(0.005), freeze_step=FREEZE_STEP, **ONEBIT),
    "0/1 Adam": dx.zero_one_adam(rate(0.0005), var_freeze_step=FREEZE_STEP, **LOCAL, **ONEBIT),
}
OPTIMIZERS = {
    "AdamW, float32": adamw(dx.dense_mean("dp")),
    "AdamW, bfloat16": adamw(optax.stateless(bfloat16_mean)),
    **{name: optax.chain(CLIP, tx) for name, tx in COMPRESSED.items()},
}
