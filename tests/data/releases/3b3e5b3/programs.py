"""Programs as a user of this release wrote them. Never edit one: mend the library instead."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from demo_optax import nn


def normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


PARAMS = {"b": normal(0, 16), "w": normal(1, 32, 16)}
BATCHES = normal(2, 6, 8, 32)


def loss(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2)


def init_before_a_pmap():
    def train(tx):
        @functools.partial(jax.pmap, axis_name="dp")
        def step(params, state, x):
            updates, state = tx.update(jax.grad(loss)(params, x), state, params)
            return optax.apply_updates(params, updates), state

        carry = jax.tree.map(lambda x: np.stack([x, x]), (PARAMS, tx.init(PARAMS)))
        for x in BATCHES[:3]:
            carry = step(*carry, x.reshape(2, 4, 32))
        return carry[0]

    small = {"axis_name": "dp", "top_k": 4, "chunk_size": 8}
    return {
        "demo": train(dx.demo(1e-2, **small)),
        "scale_by_demo": train(optax.chain(dx.scale_by_demo(**small), optax.sgd(0.1))),
        "local_muon": train(dx.demo(1e-2, update_rule="local_muon", **small)),
    }


def deepspeeds_settings_while_one_tensors_gradients_grow():
    grads = {"b": normal(3, 2, 10, 16), "w": normal(4, 2, 10, 32, 16)}
    grads["b"][:, 5:] *= 20

    def train(tx):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        def worker(grads):
            return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), grads)[0][0]

        return jax.jit(jax.vmap(worker, axis_name="dp"))(grads)

    same = {"axis_name": "dp", "bias_correction": False, "max_update": None}
    zero_one = {"var_freeze_step": 5, "var_update_scaler": 2, "local_step_scaler": 2}
    return {
        "adam": train(dx.onebit_adam(1e-3, freeze_step=3, **same)),
        "lamb": train(dx.onebit_lamb(1e-2, freeze_step=3, **same)),
        "zero_one": train(dx.zero_one_adam(1e-3, **zero_one, **same)),
    }


def a_jitted_step_that_is_measured_and_resized():
    def start(workers):
        mesh = jax.sharding.Mesh(jax.devices()[:workers], ("dp",))
        tx = optax.chain(optax.clip_by_global_norm(1.0), dx.demo(1e-2, top_k=8, axis_name="dp"))
        tx = dx.distribute(dx.apply_if_all_finite(dx.accumulate(tx, 2), "dp"), mesh, "dp")
        return mesh, tx, jax.device_put(PARAMS, jax.NamedSharding(mesh, P()))

    def scaled_loss(params, x, scale):
        return scale * loss(params, x), x.sum()

    mesh, tx, params = start(4)
    grad_fn = dx.worker_grads(scaled_loss, mesh, "dp", has_aux=True)

    @jax.jit
    def step(params, state, x):
        losses, grads = grad_fn(params, state, x, 2.0)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, losses

    state = tx.init(params)
    compiled = step.lower(params, state, BATCHES[0]).compile()
    for x in BATCHES:
        params, state, losses = compiled(params, state, x)
    plan = dx.plan(tx, params, "dp", 64)
    _, smaller, start_params = start(2)
    return {
        "params": params,
        "losses": losses,
        "metrics": dx.metrics(state),
        "resized": dx.metrics(dx.resize_workers(state, smaller.init(start_params))),
        "drift": dx.replica_drift(params, mesh, "dp"),
        "sent": dx.traffic(compiled).select(axis="dp").bytes,
        "plan": [plan.upload, plan.download, plan.dense_upload, plan.state_bytes],
    }


def a_shard_map_of_ones_own():
    mesh = jax.make_mesh((2,), ("dp",))
    tx = dx.zero_one_adam(1e-2, var_freeze_step=1, local_step_scaler=1, axis_name="dp")
    tx = dx.distribute(tx, mesh, "dp")
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, P())
        specs = dx.state_specs(tx, params)

        @jax.jit
        @jax.shard_map(in_specs=(P(), specs, P("dp")), out_specs=(P(), specs))
        def step(params, state, x):
            grads = jax.grad(loss)(dx.local_params(params, state, "dp"), x)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        state = tx.init(params)
        for x in BATCHES:
            params, state = step(params, state, jax.device_put(x, P("dp")))
    return params


def domino_and_its_layers():
    with jax.set_mesh(jax.make_mesh((2,), ("tp",))):

        @jax.jit
        @jax.shard_map(in_specs=(P(), P(None, "tp"), P("tp")), out_specs=P())
        def mlp(x, up, down):
            hidden = dx.domino.column_parallel_matmul(x, up, axis_name="tp")
            return dx.domino.row_parallel_matmul(jnp.tanh(hidden), down, axis_name="tp")

        up, down = jax.device_put((PARAMS["w"], PARAMS["w"].T / 8), (P(None, "tp"), P("tp")))
        model = nn.Transformer(32, 64, 2, 1, axis_name="tp", tiles=2, rngs=nnx.Rngs(0))
        return mlp(BATCHES[0], up, down), nnx.jit(lambda model: model(BATCHES[:2]))(model)


PROGRAMS = [
    init_before_a_pmap,
    deepspeeds_settings_while_one_tensors_gradients_grow,
    a_jitted_step_that_is_measured_and_resized,
    a_shard_map_of_ones_own,
    domino_and_its_layers,
]
