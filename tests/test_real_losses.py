"""Losses as real models write them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.experimental import pallas
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from tests.helpers import assert_close, at, make_mesh, place, random_tree, to_numpy
from tests.launch import free_address, run_together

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
    assert dx.traffic(step).select(axis="dp").bytes == 0


ROWS = P(("dp", "fsdp"))


def own_shard_map(fn):
    return lambda x, mesh: jax.shard_map(fn, in_specs=ROWS, out_specs=ROWS)(x)


def in_a_scan(x, mesh):
    """The carry has the batch's type at first, and must keep it."""
    return jax.lax.scan(lambda x, _: (jax.reshard(x, ROWS), None), x, length=2)[0]


def with_the_workers_mean(x):
    """Over one worker, this changes nothing."""
    return jax.lax.pmean(x, "dp") * (1 + jax.lax.axis_index("dp"))


# Each leaves its argument's values as they are. The list says whether the axes are Explicit.
WAYS_TO_NAME_IT = {
    "constraint": (lambda x, mesh: jax.lax.with_sharding_constraint(x, ROWS), [False]),
    "constraint with the mesh": (
        lambda x, mesh: jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, ROWS)),
        [False],
    ),
    "logical rules": (
        lambda x, mesh: linen.with_logical_constraint(x, ("b", None), (("b", ROWS[0]),), mesh),
        [False],
    ),
    "reshard in a scan": (in_a_scan, [True]),
    "out_sharding": (lambda x, mesh: jnp.dot(x, jnp.eye(16), out_sharding=ROWS), [True]),
    "shard_map": (own_shard_map(lambda x: x + 0 * jax.lax.axis_index("fsdp")), [False, True]),
    "collective": (own_shard_map(with_the_workers_mean), [False, True]),
}


def check_a_named_worker_axis(way, explicit, sizes):
    mesh, name_it = make_mesh(explicit, **sizes), WAYS_TO_NAME_IT[way][0]
    columns = "tp" if "tp" in sizes else None

    def loss(params, x):
        out = P(ROWS[0], columns) if explicit else None
        y = jnp.dot(jax.checkpoint(lambda x: name_it(x, mesh))(x), params["w"], out_sharding=out)
        return jnp.mean(jnp.tanh(y) ** 2)

    with jax.set_mesh(mesh):
        args = (place(PARAMS, mesh, {"w": ("fsdp", columns)}), None, jax.device_put(BATCH, ROWS))
        step = jax.jit(dx.worker_grads(loss, mesh, "dp")).lower(*args).compile()
        _, grads = step(*args)
    expected = [jax.grad(plain_loss)(PARAMS, x)["w"] for x in BATCH.reshape(2, 4, 16)]
    for shard in grads["w"].addressable_shards:
        assert_close(shard.data, np.stack(expected)[shard.index])
    assert not dx.traffic(step).select(axis="dp").collectives


@pytest.mark.parametrize(
    "way, explicit", [(way, x) for way, (_, kinds) in WAYS_TO_NAME_IT.items() for x in kinds]
)
@pytest.mark.parametrize("sizes", [{"dp": 2, "fsdp": 2}, {"tp": 2, "dp": 2, "fsdp": 2}], ids=str)
def test_a_loss_may_name_the_worker_axis(way, explicit, sizes):
    check_a_named_worker_axis(way, explicit, sizes)


@pytest.mark.slow
def test_a_loss_may_name_the_worker_axis_in_two_processes(tmp_path):
    command = ["-m", "tests.named_axis_in_process", free_address()]
    codes, logs = run_together([[*command, rank] for rank in range(2)], tmp_path)
    assert codes == [0, 0], logs


def test_a_worker_may_have_one_example_and_a_callback():
    mesh, seen = make_mesh(True, dp=8), []

    def loss(params, x):
        jax.debug.callback(seen.append, 0)
        return plain_loss(params, jax.reshard(x, P("dp")))

    with jax.set_mesh(mesh):
        _, grads = dx.worker_grads(loss, mesh, "dp")(PARAMS, None, jax.device_put(BATCH, P("dp")))
    assert_close(grads["w"], np.stack([jax.grad(plain_loss)(PARAMS, x[None])["w"] for x in BATCH]))
    jax.effects_barrier()
    assert seen


@pytest.mark.parametrize("explicit", [False, True])
def test_a_shard_map_that_holds_the_mesh_must_divide_a_workers_batch(explicit):
    mesh = make_mesh(explicit, dp=2, fsdp=2)
    own = jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("dp"), out_specs=P("dp"))
    grad_fn = dx.worker_grads(lambda params, x: plain_loss(params, own(x)), mesh, "dp")
    expected = [jax.grad(plain_loss)(PARAMS, np.sin(x))["w"] for x in BATCH.reshape(2, 4, 16)]
    with jax.set_mesh(mesh):
        _, grads = grad_fn(PARAMS, None, jax.device_put(BATCH, P("dp")))
        assert_close(grads["w"], np.stack(expected))
        with pytest.raises(ValueError, match="leave out mesh="):
            grad_fn(PARAMS, None, jax.device_put(BATCH[:6], P("dp")))


def check_against_plain_jax(loss, params, batch, mesh):
    """Call it in the mesh, if the program sets one."""
    step = jax.jit(dx.worker_grads(loss, mesh, "dp")).lower(params, None, batch).compile()
    losses, grads = step(params, None, batch)
    expected = jax.jit(jax.value_and_grad(loss))(params, batch)
    assert_close(
        jax.tree.map(lambda rows: np.mean(rows, axis=0), to_numpy((losses, grads))), expected
    )
    assert not dx.traffic(step).select(axis="dp").collectives


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_labels_outside_the_vocabulary_mean_what_they_do_in_plain_jax(mode):
    labels = np.array([[0], [15], [16], [-1], [-17], [99], [3], [3]])

    def loss(params, batch):
        picked = jnp.take_along_axis(batch[0] @ params["w"], batch[1], axis=1, mode=mode)
        return jnp.mean(jnp.nan_to_num(picked, nan=3.0) ** 2)

    with jax.set_mesh(mesh := make_mesh(dp=2, fsdp=2, tp=2)):
        params = place(PARAMS, mesh, {"w": ("fsdp", "tp")})
        check_against_plain_jax(loss, params, jax.device_put((BATCH, labels), ROWS), mesh)


def test_a_cross_entropy_leaves_the_logits_where_they_are():
    def loss(params, batch):
        logits = jax.lax.with_sharding_constraint(batch[0] @ params["w"], P(ROWS[0], "tp"))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    with jax.set_mesh(mesh := make_mesh(dp=2, fsdp=2, tp=2)):
        batch = jax.device_put((BATCH, np.arange(8)), ROWS)
        args = (place(PARAMS, mesh, {"w": (None, "tp")}), None, batch)
        sent = dx.traffic(jax.jit(dx.worker_grads(loss, mesh, "dp")).lower(*args).compile())
    # A device has 2 × 8 logits. Only a few numbers for each example may move.
    assert max(collective.bytes for collective in sent.select(axis="tp").collectives) < 2 * 8 * 4


def test_a_lookup_passes_the_batchs_sharding_on():
    """Programs such as nanodo constrain no activation, and rely on that."""

    def loss(params, tokens):
        rows = params["w"][tokens]
        return rows.sum(), jnp.tanh(rows)

    with jax.set_mesh(mesh := make_mesh(dp=2, fsdp=4)):
        args = (
            place(PARAMS, mesh, {"w": (None, "fsdp")}),
            None,
            jax.device_put(np.arange(8), ROWS),
        )
        (_, rows), _ = dx.worker_grads(loss, mesh, "dp", has_aux=True)(*args)
    assert rows.sharding.spec == P("dp", "fsdp")


def test_an_nnx_embedding_with_an_out_sharding():
    with jax.set_mesh(mesh := make_mesh(True, dp=2, fsdp=2, tp=2)):
        metadata = {"out_sharding": ("tp", "fsdp")}
        model = nnx.Embed(16, 8, rngs=nnx.Rngs(0), embedding_metadata=metadata)

        def loss(model, tokens):
            return jnp.mean(model(tokens, out_sharding=P(ROWS[0], "tp")) ** 2)

        check_against_plain_jax(loss, model, jax.device_put(np.arange(8), ROWS), mesh)


def test_partitioned_linen_layers_in_a_program_that_sets_no_mesh():
    init = linen.with_partitioning(linen.initializers.lecun_normal(), ("fsdp", None, None))
    model = linen.DenseGeneral((2, 4), kernel_init=init)
    params, mesh = model.init(jax.random.key(0), BATCH), make_mesh(dp=2, fsdp=2)
    check_against_plain_jax(lambda p, x: jnp.mean(model.apply(p, x) ** 2), params, BATCH, mesh)


def test_a_partitioned_nnx_layer_inside_linen():
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("fsdp", None))
    model = nnx.bridge.to_linen(nnx.Linear, 16, 16, kernel_init=init)
    with jax.set_mesh(mesh := make_mesh(dp=2, fsdp=2)):
        params = model.init(jax.random.key(0), BATCH)
        check_against_plain_jax(lambda p, x: jnp.mean(model.apply(p, x) ** 2), params, BATCH, mesh)


def test_a_loss_may_close_over_arrays_and_compute_some_while_it_is_traced():
    with jax.set_mesh(mesh := make_mesh(True, dp=2, fsdp=2)):
        frozen = place(PARAMS, mesh, {"w": (None, "fsdp")})["w"]

        def loss(params, x):
            with jax.ensure_compile_time_eval():
                frequencies = 2.0 ** -jnp.arange(16)
            return jnp.mean(jnp.sin(x @ params["w"] * frequencies) @ frozen)

        check_against_plain_jax(loss, PARAMS, jax.device_put(BATCH, P("dp")), mesh)


def test_callbacks_run_on_a_worker_that_is_sharded_two_ways():
    seen = []

    def loss(params, x):
        jax.debug.callback(seen.append, x)
        return plain_loss(
            params, jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        )

    _, grads = dx.worker_grads(loss, make_mesh(dp=2, fsdp=2, tp=2), "dp")(PARAMS, None, BATCH)
    assert_close(grads["w"].mean(axis=0), jax.grad(plain_loss)(PARAMS, np.sin(BATCH))["w"])
    jax.effects_barrier()
    assert sorted(x[0, 0] for x in seen) == sorted(BATCH[::4, 0])


def test_a_kernel_in_a_shard_map_that_holds_the_mesh_moves_no_rows():
    def double(x, out):
        out[...] = 2 * x[...]

    def with_a_kernel(x):
        return pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    mesh = make_mesh(dp=2, fsdp=2)
    own = jax.shard_map(with_a_kernel, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    grad_fn = dx.worker_grads(lambda w, x: (w, own(x)), mesh, "dp", has_aux=True)
    args = (1.0, None, jax.device_put(BATCH, jax.NamedSharding(mesh, ROWS)))
    step = jax.jit(grad_fn).lower(*args).compile()
    (_, doubled), _ = step(*args)
    assert_close(doubled, 2 * BATCH.reshape(2, 4, 16))
    assert not dx.traffic(step).collectives


@jax.custom_vjp
def scaled(x, factor):
    return x * factor


scaled.defvjp(lambda x, factor: (scaled(x, factor), factor), lambda f, grad: (3 * f * grad, None))


@pytest.mark.parametrize("explicit", [False, True])
def test_the_gradients_can_be_differentiated_through_custom_rules(explicit):
    def loss(params, x):
        y = jax.nn.relu(jax.nn.softplus(x @ params["w"]) - 1)
        return jnp.mean(scaled(y, jnp.int32(2)) ** 2)

    def second_derivative(grad_fn):
        return jax.jit(jax.grad(lambda params: jnp.sum(grad_fn(params)["w"] * PARAMS["w"])))(PARAMS)

    expected = second_derivative(lambda params: jax.grad(loss)(params, BATCH))
    with jax.set_mesh(mesh := make_mesh(explicit, dp=2, fsdp=2)):
        grad_fn, batch = dx.worker_grads(loss, mesh, "dp"), jax.device_put(BATCH, ROWS)
        actual = second_derivative(lambda params: grad_fn(params, None, batch)[1])
    assert_close(actual["w"] / 2, expected["w"], atol=1e-4)


def test_a_loss_may_average_over_the_workers_itself():
    def loss(params, x):
        return plain_loss(params, x - jax.lax.pmean(x.mean(axis=0), "dp"))

    _, grads = dx.worker_grads(loss, make_mesh(dp=2), "dp")(PARAMS, None, BATCH)
    assert_close(grads["w"].mean(axis=0), jax.grad(plain_loss)(PARAMS, BATCH - BATCH.mean(0))["w"])


@pytest.mark.parametrize(
    "loss_of, name",
    [
        (lambda batch: lambda params, _: plain_loss(params, batch["x"]), "x"),
        (lambda batch: (lambda x: lambda params, _: plain_loss(params, x))(batch["x"][:6]), "x"),
        (lambda batch: lambda params, own: plain_loss(params, own["x"]) * batch["y"].sum(), "y"),
    ],
)
def test_a_loss_that_closes_over_the_batch_is_refused(loss_of, name):
    @jax.jit
    def step(batch):
        return dx.worker_grads(loss_of(batch), make_mesh(dp=2), "dp")(PARAMS, None, batch)

    with pytest.raises(ValueError, match=rf"does not read batch\['{name}'\]"):
        step({"x": BATCH, "y": BATCH[:, 0]})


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
