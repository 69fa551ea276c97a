"""Bad input gets an error that names the cause and the fix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from tests.contract.cases import CASES, every_optimizer
from tests.helpers import assert_equal, make_mesh, place

PARAMS = {"w": np.ones((8, 8), np.float32)}
MESH = make_mesh(dp=4)
DEMO = dx.demo(0.1, axis_name="dp")


@pytest.mark.parametrize(
    "name, argument, values",
    [
        ("demo", "top_k", [0, 1.5, True, jnp.array(3)]),
        ("demo", "chunk_size", [0, "64"]),
        ("demo", "decay", [-0.1, 1.1, float("nan"), "0.9"]),
        ("demo", "alpha", [-0.1, 2]),
        ("demo", "basis", ["fft"]),
        ("demo", "implementation", ["triton", True]),
        ("local_demo", "implementation", ["triton"]),
        ("demo", "value_bits", [4]),
        ("demo", "average", ["all"]),
        ("demo", "seed", [-1, 2**32]),
        ("demo", "update_rule", ["adam"]),
        ("demo", "muon_beta", [1, -0.1]),
        ("demo", "weight_decay", [-1]),
        ("demo", "muon_weight_dimension_numbers", [{}]),
        ("local_demo", "state_dtype", ["float16", "bf16", None]),
        ("local_demo", "fast_muon", ["yes"]),
        ("onebit_adam", "freeze_step", [0, -5, 0.15]),
        ("onebit_adam", "b1", [1]),
        ("onebit_adam", "b2", [1, -0.1]),
        ("onebit_adam", "eps", [0]),
        ("onebit_adam", "max_update", [0]),
        ("onebit_lamb", "freeze_step", [0]),
        ("onebit_lamb", "min_coeff", [-1, 11]),
        ("onebit_lamb", "factor_max", [0.1]),
        ("onebit_lamb", "coeff_beta", [1]),
        ("onebit_lamb", "factor_threshold", [1.5]),
        ("zero_one_adam", "var_freeze_step", [0]),
        ("zero_one_adam", "var_update_scaler", [0]),
        ("zero_one_adam", "local_step_scaler", [0]),
        ("zero_one_adam", "local_step_clipper", [0]),
    ],
)
def test_out_of_range_arguments(name, argument, values):
    for value in values:
        with pytest.raises(ValueError, match=argument):
            CASES[name](**{argument: value})


@pytest.mark.parametrize("name", ["demo", "onebit_adam", "onebit_lamb", "zero_one_adam"])
def test_negative_rate(name):
    with pytest.raises(ValueError, match="learning_rate must be"):
        CASES[name](-0.1)


def test_bad_tile_function():
    with pytest.raises(ValueError, match=r"chunk_size returned \(4,\).*tuple of 2"):
        dx.demo(0.1, chunk_size=lambda shape: (4,)).init(PARAMS)


@every_optimizer
@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_leaves_that_are_not_real(name, dtype):
    with pytest.raises(ValueError, match=rf"params\['n'\] has dtype {dtype}.*Cast it"):
        dx.distribute(CASES[name](), MESH, "dp").init(PARAMS | {"n": np.ones(3, dtype)})


@every_optimizer
@pytest.mark.parametrize("distributed", [False, True])
def test_gradients_that_were_already_summed(name, distributed):
    tx = CASES[name]()
    if distributed:
        tx = dx.distribute(optax.chain(optax.trace(0.9), tx), MESH, "dp")
        state, specs = jax.eval_shape(tx.init, PARAMS), dx.state_specs(tx, PARAMS)
    else:
        state, specs = None, None

    def step(params, state, batch):
        grads = jax.grad(lambda params: jnp.sum(batch @ params["w"]))(params)
        return tx.update(grads, state or tx.init(params), params)[0]

    mapped = jax.shard_map(step, mesh=MESH, in_specs=(P(), specs, P("dp")), out_specs=P())
    with pytest.raises(ValueError, match=r"grads\['w'\] was already summed.*local_params"):
        jax.eval_shape(mapped, PARAMS, state, np.ones((4, 8), np.float32))


@pytest.mark.parametrize("shape", [(8, 8), (4, 8)])
@pytest.mark.parametrize("with_params", [True, False])
def test_ordinary_gradients(shape, with_params):
    params = {"w": np.ones(shape, np.float32)}
    tx = dx.distribute(DEMO, MESH, "dp")
    with pytest.raises(ValueError, match="worker_grads"):
        tx.update(params, tx.init(params), params if with_params else None)


@pytest.mark.parametrize(
    "tx",
    [
        dx.demo(0.1),
        optax.adam(0.1),
        optax.apply_if_finite(DEMO, 3),
        optax.masked(DEMO, {"w": False}),
        optax.partition({0: DEMO, 1: optax.adam(0.1)}, {"w": 1}),
    ],
)
def test_chains_whose_workers_would_diverge(tx):
    with pytest.raises(ValueError, match=r"params\['w'\] would differ.*dense_mean"):
        dx.distribute(tx, MESH, "dp").init(PARAMS)


def test_unknown_axes():
    for call in (dx.distribute, dx.worker_grads, dx.replica_drift):
        with pytest.raises(ValueError, match=r"'data' is not an axis.*\('dp',\)"):
            call(DEMO, MESH, "data")
    with pytest.raises(ValueError, match="'data' is not a mapped axis"):
        dx.distribute(dx.demo(0.1, axis_name="data"), MESH, "dp").init(PARAMS)
    with pytest.raises(ValueError, match="'dp' is not a mapped axis.*distribute"):
        DEMO.update(PARAMS, DEMO.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="'dp' is not a mapped axis.*inside"):
        CASES["onebit_adam"]().init(PARAMS)


def test_a_batch_that_the_workers_do_not_divide():
    grad_fn = dx.worker_grads(lambda params, batch: 0.0, MESH, "dp")
    with pytest.raises(ValueError, match=r"batch\['x'\] has shape \(6, 8\).*multiple of 4"):
        grad_fn(PARAMS, None, {"x": np.ones((6, 8))})


@pytest.mark.parametrize(
    "spec, param_specs, message",
    [
        (P("dp"), None, "sharded over the worker axis"),
        (P("fsdp"), None, "specs as param_specs"),
        (P("fsdp"), P(None, "fsdp"), "specs as param_specs"),
        (P(), {"v": P()}, r"needs a PartitionSpec.*params\['w'\]"),
        (P(), P("tp"), "Use only the axes"),
    ],
)
def test_shardings_that_would_gather(spec, param_specs, message):
    mesh = make_mesh(dp=2, fsdp=2)
    with pytest.raises(ValueError, match=message):
        dx.distribute(DEMO, mesh, "dp", param_specs=param_specs).init(
            place(PARAMS, mesh, {"w": spec})
        )


def test_a_state_of_another_basis_is_never_misread():
    old, new = (dx.demo(0.1, basis=basis) for basis in ("dct", "identity"))
    with pytest.raises(ValueError, match="basis.*resize_workers"):
        new.update(PARAMS, old.init(PARAMS), PARAMS)
    old, new = (dx.distribute(CASES["demo"](basis=b), MESH, "dp") for b in ("dct", "identity"))
    with pytest.raises(ValueError, match="basis.*resize_workers"):
        new.update({"w": np.ones((4, 8, 8), np.float32)}, old.init(PARAMS), PARAMS)


def test_wrappers_in_the_wrong_order():
    tx = dx.distribute(DEMO, MESH, "dp")
    with pytest.raises(ValueError, match="outermost"):
        dx.accumulate(tx, 2)
    with pytest.raises(ValueError, match="result of demo_optax.distribute"):
        dx.state_specs(optax.chain(tx), PARAMS)
    with pytest.raises(ValueError, match="every_k"):
        dx.accumulate(DEMO, 0)


def test_a_losss_own_error_reaches_the_user_at_once():
    calls = []

    def loss(params, x):
        calls.append(x)
        raise ValueError("the labels are missing")

    with pytest.raises(ValueError, match="the labels are missing") as caught:
        dx.worker_grads(loss, MESH, "dp")(np.ones(2), None, np.ones((8, 2)))
    assert len(calls) == 1 and not isinstance(caught.value.__context__, ValueError)


@pytest.mark.parametrize(
    "tx",
    [
        dx.demo(0.1, axis_name="dp"),
        dx.demo(0.1, update_rule="local_muon", axis_name="dp"),
        dx.scale_by_demo(axis_name="dp"),
        dx.local_demo(0.1, axis_name="dp"),
        dx.local_steps(optax.adam(0.1), optax.sgd(1.0), every=2, axis_name="dp"),
        dx.compressed_mean(dx.exchange.LowRank(1), "dp"),
    ],
)
def test_init_outside_a_map_gives_the_state_that_it_gives_inside(tx):
    params = {"w": np.ones((8, 8), np.float32)}
    inside = jax.vmap(lambda _: tx.init(params), out_axes=None, axis_name="dp")(np.arange(3))
    assert_equal(tx.init(params), inside)


@pytest.mark.parametrize(
    "tx", [dx.local_demo(0.1, delay=1, axis_name="dp"), dx.onebit_mean("dp")], ids=["late", "1 bit"]
)
def test_a_state_with_a_part_for_each_worker_needs_the_map(tx):
    with pytest.raises(ValueError, match="axis_name 'dp' is not a mapped axis here"):
        tx.init({"w": np.ones((8, 8), np.float32)})


def test_a_decay_that_inject_hyperparams_would_round_to_1_is_refused():
    params = jnp.ones(4, jnp.bfloat16)
    inject = functools.partial(optax.inject_hyperparams, dx.onebit_adam, "freeze_step")
    with pytest.raises(ValueError, match="b1 came as bfloat16.*hyperparam_dtype"):
        inject()(0.1, freeze_step=2).init(params)
    state = inject(hyperparam_dtype=jnp.float32)(0.1, freeze_step=2).init(params)
    assert state.hyperparams["b2"] == jnp.float32(0.999)
