"""The pipeline and the Flax layers against plain, unsharded models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from demo_optax import nn
from tests.helpers import assert_close, compilations, make_mesh, random_tree

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 5, 48))
MASK = (RNG.random((8, 24, 5, 5)) < 0.7) | np.eye(5, dtype=bool)
OPTIONS = {"axis_name": "tp", "param_dtype": jnp.float64}


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def mlp(weights, x, mask=None):
    return linear(weights["out"], jax.nn.gelu(linear(weights["up"], x)))


def attention(weights, x, mask):
    q, k, v = jnp.unstack(linear(weights["qkv"], x).reshape(8, 5, 24, 3, 2), axis=3)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(2)
    shares = jax.nn.softmax(jnp.where(mask & np.tri(5, dtype=bool), scores, -jnp.inf))
    return linear(weights["out"], jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape))


def transformer(weights, x, mask):
    for i, layer in weights["layers"].items():
        normed = x / jnp.sqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)
        x += (attention, mlp)[i % 2](layer, normed * weights["norms"][i]["scale"], mask)
    return x


def randomized(model):
    """So that the biases are not zero."""

    def shifted(p):
        return jax.device_put(
            np.cos(np.arange(p.size)).reshape(p.shape) / 9 + np.asarray(p), p.sharding
        )

    graph, params = nnx.split(model)
    return graph, jax.tree.map(shifted, params)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(fn, params, x):
    def loss(params, x):
        y = fn(params, x)
        return jnp.mean(jnp.sin(y)), y

    return jax.tree.leaves(jax.grad(loss, (0, 1), has_aux=True)(params, x))


def check(mesh, make, reference, x_spec=None, **inputs):
    with jax.set_mesh(mesh):
        graph, params = randomized(make(rngs=nnx.Rngs(0), **OPTIONS))
        x = jax.device_put(X, x_spec or P())
        ours = with_gradients(lambda p, x: nnx.merge(graph, p)(x, **inputs), params, x)
    weights = nnx.to_pure_dict(jax.device_get(params))
    assert_close(ours, with_gradients(functools.partial(reference, **inputs), weights, X), 1e-12)


@pytest.mark.parametrize(
    "devices, tiles, explicit",
    [(1, 2, True), (2, 4, False), (3, 2, True), (4, 1, True), (8, 2, False)],
)
@pytest.mark.long
def test_transformer(devices, tiles, explicit):
    make = functools.partial(
        nn.Transformer, 48, 72, 24, 1 + (devices == 3), tiles=tiles, is_causal=True
    )
    check(make_mesh(explicit, tp=devices), make, transformer, mask=MASK)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.long
def test_single_layers_beside_a_data_axis(explicit):
    mesh = make_mesh(explicit, dp=2, tp=4)
    check(mesh, functools.partial(nn.MLP, 48, 72), mlp, P("dp"))
    make = functools.partial(nn.Attention, 48, 24, is_causal=True)
    check(mesh, make, attention, P("dp"), mask=MASK[0, 0])
    check(mesh, functools.partial(nn.ColumnParallelLinear, 48, 8), linear, P("dp"))
    make = functools.partial(nn.RowParallelLinear, 48, 6, column_tiles=3)
    check(mesh, make, linear, P("dp", None, "tp"))


@pytest.mark.parametrize("explicit", [False, True])
def test_worker_grads_of_a_domino_layer_cross_no_worker_axis(explicit):
    mesh = make_mesh(explicit, dp=2, tp=4)
    with jax.set_mesh(mesh):
        graph, params = randomized(nn.MLP(48, 72, rngs=nnx.Rngs(0), **OPTIONS))
        grad_fn = dx.worker_grads(lambda p, x: jnp.sum(nnx.merge(graph, p)(x)), mesh, "dp")
        compiled = jax.jit(grad_fn).lower(params, None, X).compile()
        ours = jax.tree.leaves(jax.device_get(compiled(params, None, X)))
    assert not dx.traffic(compiled).select(axis="dp").collectives
    plain = jax.vmap(jax.value_and_grad(lambda p, x: jnp.sum(mlp(p, x))), (None, 0))
    expected = jax.jit(plain)(nnx.to_pure_dict(jax.device_get(params)), X.reshape(2, 4, 5, 48))
    assert_close(ours, jax.tree.leaves(expected), atol=1e-12)


@pytest.mark.long
def test_parameters_and_dropout_do_not_depend_on_tiles_or_devices():
    def output(devices, tiles, *seeds):
        with jax.set_mesh(make_mesh(tp=devices)):
            rngs, keys = nnx.Rngs(0), [None if s is None else jax.random.key(s) for s in seeds]
            model = nn.Transformer(
                48, 72, 24, 1, tiles=tiles, dropout_rate=0.3, rngs=rngs, **OPTIONS
            )
            return jax.device_get(jax.jit(lambda m: [m(X, key=key) for key in keys])(model))

    first, second, undropped = output(1, 1, 0, 1, None)
    assert_close(output(3, 2, 0)[0], first, atol=1e-12)
    assert np.abs(first - second).mean() > 0.1 < np.abs(first - undropped).mean()


def test_dropout_zeroes_its_share_and_rescales_the_rest():
    with jax.set_mesh(make_mesh(tp=2)):
        model = nn.MLP(48, 8, dropout_rate=0.25, rngs=nnx.Rngs(0), **OPTIONS)
        dropped, whole = jax.device_get((model(X, key=jax.random.key(0)), model(X)))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert_close(dropped[dropped != 0], whole[dropped != 0] / 0.75, atol=1e-12)


@pytest.mark.parametrize("micro_batches", [2, 4])
def test_pipeline_of_the_users_sublayers_under_remat_and_scan(micro_batches):
    weights = random_tree({"a": (2, 3, 48, 12), "b": (2, 3, 12, 48), "bias": (2, 3, 48)})
    weights = {key: value.astype(np.float64) / 6 for key, value in weights.items()}

    def sublayer(a, b, bias):
        return jnp.tanh, lambda x: jax.nn.relu(x @ a) @ b, lambda x, y: x + y + bias

    def model(run, weights, x):
        def block(x, weights):
            return run(list(map(sublayer, *weights.values())), x), None

        return jax.lax.scan(jax.checkpoint(block), x, weights)[0]

    def plain(sublayers, x):
        for before, local, after in sublayers:
            x = after(x, local(before(x)))
        return x

    run = functools.partial(dx.domino.pipeline, axis_name="tp", micro_batches=micro_batches)
    specs = {"a": P(None, None, None, "tp"), "b": P(None, None, "tp"), "bias": P()}
    local = functools.partial(model, run)
    sharded = jax.shard_map(local, mesh=make_mesh(tp=3), in_specs=(specs, P()), out_specs=P())
    expected = with_gradients(functools.partial(model, plain), weights, X)
    assert_close(with_gradients(sharded, weights, X), expected, atol=1e-12)


def test_what_does_not_fit_is_refused():
    options = {"axis_name": "tp", "rngs": nnx.Rngs(0)}
    with pytest.raises(ValueError, match="under jax.set_mesh"):
        nn.MLP(48, 8, **options)
    with jax.set_mesh(make_mesh(tp=4)):
        with pytest.raises(ValueError, match="num_heads=6 cannot be split between the 4 devices"):
            nn.Attention(48, 6, **options)
        with pytest.raises(ValueError, match=r"\(8, 5, 48\).*tiles=3"):
            nn.MLP(48, 8, tiles=3, **options)(X)
        with pytest.raises(ValueError, match=r"mask has shape \(8, 5\).*\(8, 4, 5, 5\)"):
            nn.Attention(48, 4, **options)(X, mask=np.ones((8, 5), bool))


def test_eager_calls_compile_once():
    with jax.set_mesh(make_mesh(tp=4)):
        layer = nn.MLP(48, 96, **OPTIONS, rngs=nnx.Rngs(0))
        first = layer(X)
        with compilations() as names:
            assert_close([layer(X) for _ in range(4)], [first] * 4)
    assert not names


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(nn.MLP, 48, 8),
        functools.partial(nn.Transformer, 48, 8, 2, 1),
        functools.partial(nn.Llama, 48, 8, 2, 1),
    ],
    ids=["MLP", "Transformer", "Llama"],
)
@pytest.mark.long
def test_layers_stack_under_vmap_and_run_under_scan(make):
    layers = {"transform_metadata": {nnx.PARTITION_NAME: None}}

    def create(seed):
        return make(rngs=nnx.Rngs(jax.random.key(seed)), **OPTIONS)

    with jax.set_mesh(make_mesh(tp=2)):
        stack = nnx.vmap(create, **layers)(jnp.arange(3))
        axes = {"in_axes": (0, nnx.Carry), "out_axes": nnx.Carry}
        scanned = nnx.jit(nnx.scan(lambda layer, x: layer(x), **axes, **layers))(stack, X)
        assert_close(scanned, functools.reduce(lambda x, i: create(i)(x), range(3), X), 1e-10)


def test_an_additive_mask_never_passes_for_a_boolean_one():
    allowed = np.tri(5, dtype=bool)
    additive = np.where(allowed, 0, -np.inf)
    with jax.set_mesh(make_mesh(tp=2)):
        layer = nn.Attention(48, 2, rngs=nnx.Rngs(0), **OPTIONS)
        with pytest.raises(ValueError, match="negative entries.*mask == 0"):
            jax.jit(lambda x: layer(x, mask=additive))(X)
        traced = jax.jit(lambda mask: layer(X, mask=mask))
        assert np.isnan(traced(additive)).all()
        assert_close(traced(allowed.astype(float)), layer(X, mask=allowed), 1e-12)


@pytest.mark.parametrize("is_causal", [False, True])
def test_left_padding_does_not_see_the_future(is_causal):
    mask = (np.arange(5) >= 2) & (np.tri(5, dtype=bool) | is_causal)
    changed = X + (np.arange(5) == 4)[:, None]
    with jax.set_mesh(make_mesh(tp=2)):
        layer = nn.Attention(48, 2, is_causal=is_causal, rngs=nnx.Rngs(0), **OPTIONS)
        first, second = (np.asarray(layer(x, mask=mask)) for x in (X, changed))
    assert_close(first[:, :4], second[:, :4], 1e-12)
    assert np.abs(first[:, 4] - second[:, 4]).max() > 0.01
