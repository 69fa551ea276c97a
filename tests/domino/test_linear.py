"""The linear layers and their `dot_general`s, against Flax's own on one device."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from demo_optax import nn
from tests.helpers import assert_close, assert_equal, compilations, make_mesh

LAYERS = {
    "column": functools.partial(nn.ColumnParallelLinear, axis_name="tp"),
    "tiled column": functools.partial(nn.ColumnParallelLinear, axis_name="tp", row_tiles=2),
    "row": functools.partial(nn.RowParallelLinear, axis_name="tp"),
    "row in a grid": functools.partial(nn.RowParallelLinear, axis_name="tp", column_tiles=3),
}
NORMAL = jax.nn.initializers.normal(0.5)
long = pytest.mark.long


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


def with_gradients(fn, *args):
    y, pull_back = jax.vjp(fn, *args)
    return jax.tree.leaves((y, pull_back(jnp.cos(y))))


def results(layer, x):
    return jax.jit(functools.partial(with_gradients, lambda layer, x: layer(x)))(layer, x)


def doubled_dot(lhs, rhs, dimension_numbers, precision=None, **_):
    return 2 * lax.dot_general(lhs, rhs, dimension_numbers, precision)


def in_float16(arrays, dtype):
    return [array.astype(jnp.float16) for array in arrays]


# A value for each argument of nnx.Linear, which changes its result or its metadata.
ARGUMENTS = [
    {"use_bias": False, "dtype": jnp.bfloat16, "kernel_init": NORMAL, "kernel_metadata": {"a": 1}},
    {"param_dtype": jnp.bfloat16, "bias_init": NORMAL, "bias_metadata": {"b": 2}},
    {"promote_dtype": in_float16, "preferred_element_type": jnp.float32},
    {"dot_general": doubled_dot, "precision": "highest"},
]


def test_every_argument_of_flaxs_layer_is_tried():
    names = set(inspect.signature(nnx.Linear.__init__).parameters)
    assert names - set().union(*ARGUMENTS) == {"self", "in_features", "out_features", "rngs"}


@pytest.mark.parametrize("options", ARGUMENTS, ids=lambda options: ",".join(options))
@pytest.mark.parametrize("name", [pytest.param("tiled column", marks=long), "row"])
def test_the_arguments_mean_what_they_do_in_flax(name, options):
    stock_rngs, rngs, x = nnx.Rngs(0), nnx.Rngs(0), normal(4, 8)
    stock = nnx.Linear(8, 6, rngs=stock_rngs, **options)
    expected = results(stock, x)
    with jax.set_mesh(make_mesh(tp=2)):
        layer = LAYERS[name](8, 6, rngs=rngs, **options)
        ours = results(layer, x)
    assert_equal(jax.tree.leaves(layer), jax.tree.leaves(stock))
    assert int(rngs.default.count[...]) == int(stock_rngs.default.count[...])
    for path, param in nnx.to_flat_state(nnx.state(stock)):
        assert param.get_metadata().items() <= getattr(layer, *path).get_metadata().items()
    assert [y.dtype for y in ours] == [y.dtype for y in expected]
    tolerance = 1e-4 if "dot_general" in options else 0.05  # The others round to 16 bits.
    assert_close(*([np.float32(y) for y in ys] for ys in (ours, expected)), tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_each_matmul_has_the_precision(name):
    with jax.set_mesh(make_mesh(tp=2)):
        layer = nnx.eval_shape(lambda: LAYERS[name](8, 6, precision="highest", rngs=nnx.Rngs(0)))
        step = functools.partial(with_gradients, lambda layer, x: layer(x))
        lines = str(jax.make_jaxpr(step)(layer, normal(4, 8)))
    assert lines.count("dot_general[") == lines.count("precision=(Precision.HIGHEST") >= 3


@pytest.mark.parametrize(
    "shape, spec, explicit",
    [
        ((8,), P(), True),
        pytest.param((3, 1, 8), P(), False, marks=long),
        pytest.param((4, 8), P("fsdp"), True, marks=long),
        pytest.param((3, 4, 8), P(None, "fsdp"), True, marks=long),
        ((2, 4, 3, 8), P("dp", "fsdp"), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["tiled column", "row in a grid"])
def test_any_rank_and_batch_sharding_with_fsdp_and_logical_names(name, shape, spec, explicit):
    x, options = normal(*shape), {"bias_init": NORMAL}
    expected = results(nnx.Linear(8, 12, rngs=nnx.Rngs(0), **options), x)
    names = ("embed", "mlp") if "column" in name else ("mlp", "embed")
    options["kernel_init"] = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
    rules = nnx.logical_axis_rules((("embed", "fsdp"), ("mlp", "tp")))
    with jax.set_mesh(make_mesh(explicit, dp=2, fsdp=2, tp=2)), rules:
        layer = LAYERS[name](8, 12, rngs=nnx.Rngs(0), **options)
        ours = results(layer, jax.device_put(x, spec))
    assert layer.kernel.out_sharding == names
    assert set(layer.kernel.sharding.spec) == {"fsdp", "tp"}
    assert_close(ours, expected)


@pytest.mark.parametrize("name", ["tiled column", "row"])
@pytest.mark.parametrize("spec", [P("dp"), P(None, "dp")], ids=str)
def test_tiles_of_a_sharded_batch_stay_on_their_devices(name, spec):
    with jax.set_mesh(make_mesh(dp=2, tp=2)):
        layer = LAYERS[name](8, 8, rngs=nnx.Rngs(0))
        x = jax.device_put(normal(4, 4, 8), spec)
        step = jax.jit(lambda layer, x: with_gradients(layer, x))
        report = dx.traffic(step.lower(layer, x).compile())
    assert not report.select(axis="dp").collectives
    assert report.select(axis="tp", kind="all-reduce").bytes == x.nbytes / 2


@pytest.mark.parametrize("explicit", [False, True])
def test_out_sharding_can_scatter_the_tokens(explicit):
    x, spec = normal(2, 8, 8), P("dp", "tp")
    expected = nnx.Linear(8, 6, rngs=nnx.Rngs(0))(x)
    mesh = make_mesh(explicit, dp=2, tp=2)
    with jax.set_mesh(mesh):
        y = LAYERS["row"](8, 6, rngs=nnx.Rngs(0))(x, out_sharding=spec)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 3)
    assert_close(y, expected)


@pytest.mark.parametrize(
    "dot, options",
    [
        (nn.ColumnParallelDot("tp", row_tiles=2, kernel_dim=-2), {"features": (3, 2, 5)}),
        (nn.RowParallelDot("tp", kernel_dim=1), {"features": (3, 5), "axis": (1, -1)}),
        (nn.ColumnParallelDot("tp", row_tiles=2), {"features": 2, "batch_dims": (0,)}),
        (nn.RowParallelDot("tp", column_tiles=2), {"features": 2, "batch_dims": (0,)}),
    ],
)
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=long)])
def test_general_layers_in_a_program_that_sets_no_mesh(dot, options, explicit):
    x = normal(3, 5, 4, 6)
    stock = linen.DenseGeneral(**options, use_bias=False)
    layer = stock.clone(dot_general=dot)
    params = jax.jit(layer.init)(jax.random.key(0), x)
    expected = jax.jit(functools.partial(with_gradients, stock.apply))(params, x)
    params = jax.device_put(params, jax.NamedSharding(make_mesh(explicit, tp=2), P()))
    step = jax.jit(functools.partial(with_gradients, layer.apply)).lower(params, x).compile()
    assert_close(step(params, x), expected)
    assert dx.traffic(step).select(axis="tp", kind="all-reduce").collectives


@long
@pytest.mark.parametrize("explicit", [False, True])
def test_layers_stack_under_vmap_and_run_under_scan_remat_and_jvp(explicit):
    stacked = {"transform_metadata": {nnx.PARTITION_NAME: None}}

    def outputs(column, row):
        @nnx.vmap(**stacked)
        def create(seed):
            rngs = nnx.Rngs(jax.random.key(seed))
            return nnx.Sequential(column(8, 6, rngs=rngs), jnp.tanh, row(6, 8, rngs=rngs))

        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry, **stacked)
        @nnx.remat
        def run(block, x):
            return x + block(x)

        stack, x = create(jnp.arange(3)), normal(4, 8)
        gradients = nnx.jit(nnx.grad(lambda stack: jnp.sin(run(stack, x)).sum()))(stack)
        graph, state = nnx.split(stack)
        forward_mode = jax.jvp(lambda state: run(nnx.merge(graph, state), x), [state], [state])
        return jax.tree.leaves((gradients, forward_mode))

    expected = outputs(nnx.Linear, nnx.Linear)
    with jax.set_mesh(make_mesh(explicit, tp=2)):
        assert_close(outputs(LAYERS["column"], LAYERS["row"]), expected, 1e-4)


def test_a_remat_policy_that_saves_matmuls_saves_the_all_reduce():
    def sent(policy):
        block = jax.checkpoint(lambda layer, x: jnp.sin(layer(x)), policy=policy)
        step = jax.jit(functools.partial(with_gradients, block))
        return dx.traffic(step.lower(layer, x).compile()).bytes

    with jax.set_mesh(make_mesh(tp=2)):
        layer = LAYERS["row"](8, 8, rngs=nnx.Rngs(0))
        x = jax.device_put(normal(4, 8), P(None, "tp"))
        assert sent(jax.checkpoint_policies.dots_with_no_batch_dims_saveable) == x.nbytes


def test_equal_layers_share_their_compilation():
    with jax.set_mesh(make_mesh(tp=2)):
        first, second = (LAYERS["row"](8, 6, rngs=nnx.Rngs(seed)) for seed in range(2))
        first(normal(4, 8))
        with compilations() as names:
            second(normal(4, 8))
    assert not names and nnx.graphdef(first) == nnx.graphdef(second)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_pipelined_layer_takes_fsdp_metadata(explicit):
    x = normal(4, 8)
    with jax.set_mesh(make_mesh(explicit, fsdp=2, tp=2)):
        mlp = nn.MLP(8, 6, axis_name="tp", rngs=nnx.Rngs(0))
        expected = mlp(x)
        for layer, spec in ((mlp.up, ("fsdp", "tp")), (mlp.out, ("tp", "fsdp"))):
            layer.kernel = nnx.Param(layer.kernel[...], out_sharding=spec)
        assert_close(mlp(x), expected)


def test_what_does_not_fit_is_refused():
    rngs, x = nnx.Rngs(0), normal(4, 8)
    with pytest.raises(ValueError, match="under jax.set_mesh"):
        LAYERS["row"](8, 8, rngs=rngs)
    with pytest.raises(ValueError, match="row_tiles must be"):
        nn.RowParallelDot("tp", row_tiles=0)
    with jax.set_mesh(make_mesh(fsdp=2, tp=4)):
        with pytest.raises(ValueError, match="out_features=6 cannot be split between the 4"):
            LAYERS["column"](8, 6, rngs=rngs)
        with pytest.raises(ValueError, match="RowParallelLinear needs 'tp' on dimension 0"):
            LAYERS["row"](8, 8, kernel_metadata={"out_sharding": ("fsdp", "tp")}, rngs=rngs)
        with pytest.raises(ValueError, match="column_tiles=3 does not divide the 8 columns"):
            LAYERS["row in a grid"](8, 8, rngs=rngs)(x)
        for dot, message in {
            nn.ColumnParallelDot("tp"): r"kernel.shape\[1\]=2 cannot be split",
            nn.ColumnParallelDot("tp", kernel_dim=0): r"one of the output dimensions \[1, 2\]",
            nn.ColumnParallelDot("model"): "'model'.*'fsdp', 'tp'",
        }.items():
            with pytest.raises(ValueError, match=message):
                nnx.LinearGeneral(8, (2, 4), dot_general=dot, rngs=rngs)(x)
        layer = LAYERS["row"](8, 8, rngs=rngs)
        with pytest.raises(ValueError, match="inside a shard_map over 'tp'"):
            jax.shard_map(lambda layer: layer(x), in_specs=P(), out_specs=P())(layer)
