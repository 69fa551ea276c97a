"""Losses as real models write them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from tests.helpers import assert_close, at, make_mesh, place, random_tree

PARAMS, BATCH = random_tree({"w": (16, 16)}), random_tree({"x": (8, 16)}, seed=1)["x"]


def plain_loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"]) ** 2)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_loss_with_a_shard_map_of_its_own(explicit):
    mesh = make_mesh(explicit, dp=2, fsdp=2)

    def loss(params, x):
        on_rows = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=P("fsdp"), out_specs=P("fsdp"))
        return jnp.mean(on_rows(x) ** 2 * params["w"][:1])

    with jax.set_mesh(mesh):
        batch = jax.device_put(BATCH, P(("dp", "fsdp")))
        args = (place(PARAMS, mesh), None, batch)
        step = jax.jit(dx.worker_grads(loss, mesh, "dp")).lower(*args).compile()
        _, grads = step(*args)
    expected = np.zeros((2, 16, 16))
    expected[:, 0] = np.mean(np.tanh(BATCH.reshape(2, 4, 16)) ** 2, axis=1) / 16
    assert_close(grads["w"], expected)
    if not (explicit and jax.__version__.startswith("0.10.")):
        assert dx.traffic(step).select(axis="dp").bytes == 0


@pytest.mark.parametrize(
    "constrain",
    [
        lambda x, mesh: jax.lax.with_sharding_constraint(x, P("dp")),
        lambda x, mesh: jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, P("dp"))),
        lambda x, mesh: linen.with_logical_constraint(x, ("b", None), (("b", "dp"),), mesh),
        lambda x, mesh: jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("dp"), out_specs=P("dp"))(x),
    ],
)
def test_a_loss_that_names_the_worker_axis_is_told_so(constrain):
    mesh = make_mesh(dp=2, fsdp=2)
    grad_fn = dx.worker_grads(lambda params, x: plain_loss(params, constrain(x, mesh)), mesh, "dp")
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="must not name the axis 'dp'"):
        grad_fn(PARAMS, None, BATCH)


def test_a_whole_equinox_module_is_sent_to_partition():
    mesh, model = make_mesh(dp=2), eqx.nn.MLP(16, 1, 8, 1, key=jax.random.key(0))
    tx = dx.local_demo(0.1, axis_name="dp")
    for call in (
        dx.local_demo(0.1).init,
        dx.onebit_adam(0.1, freeze_step=1).init,
        dx.distribute(tx, mesh, "dp").init,
        lambda model: dx.plan(tx, model, "dp", 2),
        lambda model: dx.worker_grads(plain_loss, mesh, "dp")(model, None, BATCH),
    ):
        with pytest.raises(TypeError, match=r"params\.activation is a .*eqx\.partition"):
            call(model)


@pytest.mark.parametrize("counts", [[[4, 1], [2, 3]], [[4, 0], [3, 0]]])
def test_a_sum_over_a_constant_weighs_every_token_alike(counts):
    """`counts` has each worker's real tokens in each of two micro-batches."""
    mesh, masks = make_mesh(dp=2), (np.arange(4) < np.array(counts)[..., None]).reshape(2, 8)
    rows = np.stack([BATCH, 2 * BATCH])

    def summed(params, batch):
        x, mask = batch
        return jnp.sum(jnp.tanh(x @ params["w"]).mean(axis=-1) * mask) / 4

    def last_update(tx, **extra):
        tx = dx.distribute(dx.accumulate(tx, every_k=2), mesh, "dp")
        state = tx.init(PARAMS)
        for i in range(2):
            _, grads = dx.worker_grads(summed, mesh, "dp")(PARAMS, state, at((rows, masks), i))
            updates, state = tx.update(grads, state, PARAMS, **extra)
        return updates["w"]

    everything = jax.grad(summed)(PARAMS, (rows, masks))["w"] / 4
    assert_close(last_update(dx.dense_mean("dp")), everything)
    # Muon gives each worker's step one size, so the tokens come back as weights.
    muon = optax.contrib.muon(0.1)
    muloco = dx.local_steps(muon, optax.sgd(1.0), every=1, axis_name="dp")
    own = [(rows[:, part], masks[:, part]) for part in (slice(4), slice(4, 8))]
    step = jax.jit(
        lambda batch: muon.update(jax.grad(summed)(PARAMS, batch), muon.init(PARAMS), PARAMS)
    )
    tokens = np.sum(counts, axis=0)
    expected = np.average([step(batch)[0]["w"] for batch in own], axis=0, weights=tokens)
    assert_close(last_update(muloco, worker_weights=tokens), expected, atol=1e-3)
