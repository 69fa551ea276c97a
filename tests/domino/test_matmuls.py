"""Tiled and ring matmuls equal the unsharded product, and move the untiled bytes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from demo_optax import domino
from tests.helpers import assert_close, make_mesh

pytestmark = pytest.mark.usefixtures("float64")

FEATURES, TOKENS = P(None, None, "tp"), P(None, "tp")
# The specs of x, w and the product.
SPECS = {
    domino.row_parallel_matmul: (FEATURES, P("tp"), P()),
    domino.column_parallel_matmul: (P(), P(None, "tp"), FEATURES),
    domino.all_gather_matmul: (TOKENS, P(None, "tp"), FEATURES),
    domino.matmul_reduce_scatter: (FEATURES, P("tp"), TOKENS),
}
ROW, COLUMN, GATHER, SCATTER = SPECS
VARIANTS = [
    *(
        (ROW, {"row_tiles": r, "column_tiles": c})
        for r, c in [(1, 1), (2, 1), (4, 1), (1, 4), (2, 2)]
    ),
    *((COLUMN, {"row_tiles": tiles}) for tiles in (1, 2, 4)),
    *((GATHER, {"gather_axis": 1, "bidirectional": both}) for both in (False, True)),
    *((SCATTER, {"scatter_axis": 1, "bidirectional": both}) for both in (False, True)),
]
ONE_OF_EACH = [VARIANTS[i] for i in (4, 7, 9, 11)]
X, W, COTANGENT = (
    np.random.default_rng(0).standard_normal(shape) / 4
    for shape in [(2, 48, 24), (24, 24), (2, 48, 24)]
)


def sharded(matmul, settings, mesh, wrap=lambda fn: fn, specs=None):
    *in_specs, out_specs = specs or SPECS[matmul]
    local = wrap(functools.partial(matmul, axis_name="tp", **settings))
    return jax.shard_map(local, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs)


def with_gradients(fn, x, w):
    y, backward = jax.vjp(fn, x, w)
    return y, *backward(jnp.asarray(COTANGENT, y.dtype))


def check(functions, reference=jnp.matmul, dtype=np.float64, atol=1e-12):
    x, w = X.astype(dtype), W.astype(dtype)
    results = jax.jit(lambda x, w: [with_gradients(fn, x, w) for fn in functions])(x, w)
    expected = with_gradients(reference, x.astype(np.float64), w.astype(np.float64))
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(dtype)}
    results = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), results)
    assert_close(results, [expected] * len(functions), atol=atol)


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
def test_outputs_and_gradients(devices):
    check([sharded(*variant, make_mesh(tp=devices)) for variant in VARIANTS])


def test_bfloat16_is_within_two_percent_of_the_largest_entry():
    largest = max(np.abs(result).max() for result in with_gradients(jnp.matmul, X, W))
    functions = [sharded(*variant, make_mesh(tp=8)) for variant in ONE_OF_EACH]
    check(functions, dtype=jnp.bfloat16, atol=0.02 * largest)


def scanned(fn):
    def twice(x, w):
        return (
            jax.lax.scan(lambda _, x: (None, fn(x, w)), None, jnp.stack([x, 2 * x]))[1].sum(0) / 3
        )

    return twice


def vmapped(fn):
    return lambda x, w: jax.vmap(fn, (0, None))(x[:, None], w)[:, 0]


@pytest.mark.parametrize("wrap", [jax.checkpoint, scanned, vmapped])
def test_under_transformations(wrap):
    check([sharded(*variant, make_mesh(tp=3), wrap) for variant in ONE_OF_EACH])


def test_beside_a_data_axis():
    def specs(matmul):
        x, w, y = SPECS[matmul]
        return P("dp", *x[1:]), w, P("dp", *y[1:])

    mesh = make_mesh(dp=2, tp=3)
    check([sharded(fn, settings, mesh, specs=specs(fn)) for fn, settings in ONE_OF_EACH])


def test_scattering_the_columns_and_a_wider_accumulator():
    settings = {"scatter_axis": -1, "bidirectional": True}
    check([sharded(SCATTER, settings, make_mesh(tp=3), specs=(FEATURES, P("tp"), FEATURES))])
    for fn, settings in ONE_OF_EACH:
        wide = {"preferred_element_type": jnp.float32, "precision": "highest"} | settings
        x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
        product = jax.jit(sharded(fn, wide, make_mesh(tp=3)))(x, w)
        assert_close(product, x.astype(np.float64) @ w.astype(np.float64), atol=1e-6)


@pytest.mark.parametrize("matmul, settings", ONE_OF_EACH)
def test_the_bytes_are_those_of_the_untiled_matmul(matmul, settings):
    untiled = {
        ROW: lambda x, w: jax.lax.psum(x @ w, "tp"),
        COLUMN: jnp.matmul,
        GATHER: lambda x, w: jax.lax.all_gather(x, "tp", axis=1, tiled=True) @ w,
        SCATTER: lambda x, w: jax.lax.psum_scatter(x @ w, "tp", scatter_dimension=1, tiled=True),
    }

    def received(wrap):
        fn = sharded(matmul, settings, make_mesh(tp=4), wrap)
        step = jax.jit(jax.value_and_grad(lambda x, w: jnp.sum(jnp.sin(fn(x, w))), (0, 1)))
        return dx.traffic(step.lower(X, W).compile()).received

    assert received(lambda fn: fn) == received(lambda _: untiled[matmul]) > X.nbytes


@pytest.mark.parametrize(
    "matmul, settings, message",
    [
        (ROW, {"row_tiles": 5}, r"row_tiles=5 does not divide the 96 rows.*\(2, 48, 6\)"),
        (ROW, {"column_tiles": 5}, r"column_tiles=5.*\(6, 24\)"),
        (ROW, {"row_tiles": 0}, "row_tiles must be"),
        (ROW, {"axis_name": "model"}, "'model' is not a mapped axis"),
        (COLUMN, {"row_tiles": 7}, r"row_tiles=7.*\(2, 48, 24\)"),
        (GATHER, {"gather_axis": 2}, r"gather_axis=2.*\(2, 12, 24\)"),
        (SCATTER, {"scatter_axis": 0}, r"scatter_axis=0.*\(2, 48, 24\).*4 equal parts"),
        (SCATTER, {"scatter_axis": 3}, r"scatter_axis=3.*\(2, 48, 24\)"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_shapes(matmul, settings, message):
    wrap = lambda fn: functools.partial(fn, **settings)  # noqa: E731
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(sharded(matmul, {}, make_mesh(tp=4), wrap), X, W)
