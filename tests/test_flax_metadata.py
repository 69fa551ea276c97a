"""Flax's own recipes for sharding a train state, on a distributed optimizer."""

import pickle

import flax
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from tests.helpers import assert_equal, make_mesh, restore_on_host, save

OPTIMIZERS = {
    "demo": dx.demo(1e-3, axis_name="dp"),
    "onebit_adam": dx.onebit_adam(1e-3, freeze_step=2, axis_name="dp"),
    "local_demo": dx.local_demo(1e-3, delay=1, axis_name="dp"),
}
BATCH = jnp.ones((8, 256))
INIT = nn.initializers.lecun_normal()

pytestmark = pytest.mark.filterwarnings("error:.*across the worker axis")


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := make_mesh(dp=2, fsdp=2)):
        yield mesh


def distributed(name, mesh, specs):
    tx = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name])
    return dx.distribute(tx, mesh, "dp", param_specs=specs)


def linen(name, mesh, box=nn.with_partitioning, axis="fsdp"):
    model = nn.Dense(256, kernel_init=box(INIT, (axis, None)))
    tx = distributed(name, mesh, {"params": {"kernel": P("fsdp"), "bias": P()}})
    grad_fn = dx.worker_grads(lambda params, x: jnp.mean(model.apply(params, x) ** 2), mesh, "dp")

    def create():
        params = model.init(jax.random.key(0), BATCH)
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    def step(state):
        return state.apply_gradients(grads=grad_fn(state.params, state.opt_state, BATCH)[1])

    return create, step


def sent(step, state, shardings):
    jitted = jax.jit(step, in_shardings=(shardings,), out_shardings=shardings)
    return dx.traffic(jitted.lower(state).compile()).select(axis="dp").bytes


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_linens_specs_send_what_state_specs_do(name, mesh):
    create, step = linen(name, mesh)
    state = jax.eval_shape(create)
    specs = nn.get_partition_spec(state)
    by_hand = specs.replace(opt_state=dx.state_specs(state.tx, state.params))
    assert sent(step, state, specs) == sent(step, state, by_hand)
    shardings = jax.tree.leaves(nn.get_sharding(state, mesh))
    assert [sharding.spec for sharding in shardings] == jax.tree.leaves(specs)
    if name == "demo":
        assert sent(step, state, specs) == 1248


def test_logical_names_need_a_rule_for_the_workers_and_its_lack_is_reported(mesh):
    create, step = linen("demo", mesh, nn.with_logical_partitioning, "embed")
    state = jax.eval_shape(create)
    specs, rules = nn.get_partition_spec(state), [("embed", "fsdp")]
    assert sent(step, state, nn.logical_to_mesh(specs, [*rules, ("dp", "dp")])) == 1248
    with pytest.warns(UserWarning, match=r"(?s)across the worker axis.*\('dp', 'dp'\)"):
        sent(step, state, nn.logical_to_mesh(specs, rules))


def test_boxes_over_the_worker_axis_are_refused_in_a_jitted_init(mesh):
    with pytest.raises(ValueError, match=r"kernel.* is sharded over the worker axis 'dp'"):
        jax.jit(linen("demo", mesh, axis=("dp", "fsdp"))[0])()


def test_param_specs_may_be_a_function(mesh):
    params = jax.eval_shape(linen("demo", mesh)[0]).params
    specs = dx.state_specs(distributed("demo", mesh, nn.get_partition_spec), params)
    assert P("dp", "fsdp") in jax.tree.leaves(specs)
    with pytest.raises(ValueError, match="param_specs=nn.get_partition_spec"):
        jax.eval_shape(distributed("demo", mesh, None).init, params)


def test_boxes_are_alike_in_the_parameters_the_gradients_and_the_state(mesh):
    params = linen("demo", mesh)[0]().params
    tx = dx.accumulate(OPTIMIZERS["demo"], 2)
    state = dx.distribute(tx, mesh, "dp", param_specs=nn.get_partition_spec).init(params)
    grad_fn = dx.worker_grads(lambda p, x: nn.Dense(256).apply(p, x).sum(), mesh, "dp")
    _, grads = grad_fn(params, state, BATCH)
    total = jax.tree.map(lambda g, before, p: g + before + 0 * p, grads, state.total, params)
    assert_equal(total, grads)
    assert jax.jit(nn.unbox)(state).total["params"]["kernel"].sharding.spec == P("dp", "fsdp")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_nnx_reads_the_states_own_sharding(name, mesh):
    init = nnx.with_partitioning(INIT, ("fsdp", None))
    model = nnx.Linear(256, 256, kernel_init=init, rngs=nnx.Rngs(0))
    tx = distributed(name, mesh, nnx.get_partition_spec(nnx.state(model)))
    state = nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param)).opt_state
    specs = jax.tree.leaves(nnx.get_partition_spec(state))
    assert specs == [leaf.sharding.spec for leaf in jax.tree.leaves(state)]
    assert any(spec[:2] == ("dp", "fsdp") for spec in specs)


def test_a_described_state_is_stored_as_a_plain_one(mesh, tmp_path):
    state = linen("demo", mesh)[0]().opt_state
    plain = jax.tree.map(
        lambda x: x._base(*x) if hasattr(x, "_base") else x,
        state,
        is_leaf=lambda x: hasattr(x, "_base"),
    )
    assert jax.tree.structure(plain) != jax.tree.structure(state)
    save(tmp_path / "plain", plain)
    save(tmp_path / "described", state)
    assert_equal(restore_on_host(tmp_path / "plain"), restore_on_host(tmp_path / "described"))
    on_host = jax.device_get(state)
    assert_equal(pickle.loads(pickle.dumps(on_host)), on_host)
    stored = flax.serialization.to_bytes(jax.device_get(plain))
    assert_equal(flax.serialization.from_bytes(on_host, stored), on_host)
    assert dx.metrics(nn.unbox(state)).keys() == dx.metrics(state).keys()


class OwnBox(flax.struct.PyTreeNode, nn.meta.AxisMetadata):
    value: jax.Array
    axes: tuple = flax.struct.field(pytree_node=False)

    def unbox(self):
        return self.value

    def replace_boxed(self, value):
        return self.replace(value=value)

    def add_axis(self, index, params):
        return self

    def remove_axis(self, index, params):
        return self

    def get_partition_spec(self):
        return P(*self.axes)


def in_nnxs_box(value, axes):
    return nnx.bridge.NNXMeta(nnx.Param, value, {"out_sharding": axes, "eager_sharding": False})


@pytest.mark.parametrize("make", [OwnBox, in_nnxs_box])
def test_any_axis_metadata_gets_the_worker_axis_and_names_its_layers(make, mesh):
    create, step = linen("demo", mesh, lambda init, axes: lambda *x: make(init(*x), axes))
    state = jax.eval_shape(create)
    assert sent(step, state, nn.get_partition_spec(state)) == 1248
    scanned = {"w": make(jax.ShapeDtypeStruct((64, 3, 96), "float32"), (None, "layers", None))}
    assert dx.plan(dx.local_demo(0.1), scanned).leaves[0].matrices == (3, 64, 96)
