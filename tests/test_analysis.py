"""`traffic`, `plan` and `replica_drift` on programs whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from benchmarks.shapes import olmo
from tests.contract.cases import CASES
from tests.helpers import make_mesh

MESH = make_mesh(dp=2, tp=4)


def traffic_of(fn):
    x = jax.ShapeDtypeStruct((16, 32), jnp.float32, sharding=jax.NamedSharding(MESH, P("dp", "tp")))
    specs = P("dp", "tp")
    mapped = jax.shard_map(fn, mesh=MESH, in_specs=specs, out_specs=specs, check_vma=False)
    return dx.traffic(jax.jit(mapped).lower(x).compile())


@pytest.mark.parametrize(
    "fn, kind, axes, received",
    [
        (lambda x: lax.psum(x, "dp"), "all-reduce", ("dp",), 256),
        (lambda x: lax.psum(x, ("dp", "tp")), "all-reduce", ("dp", "tp"), 448),
        (lambda x: lax.all_gather(x, "tp"), "all-gather", ("tp",), 768),
        (lambda x: lax.all_to_all(x, "tp", 0, 0, tiled=True), "all-to-all", ("tp",), 192),
        (lambda x: lax.psum_scatter(x, "tp", tiled=True), "reduce-scatter", ("tp",), 192),
        (lambda x: lax.ppermute(x, "dp", [(0, 1), (1, 0)]), "collective-permute", ("dp",), 256),
    ],
)
def test_each_kind_of_collective(fn, kind, axes, received):
    (found,) = traffic_of(fn).collectives
    assert (found.kind, found.axes, found.bytes, found.received) == (kind, axes, 256, received)


def test_a_conditional_without_collectives_adds_no_branch():
    traffic = traffic_of(lambda x: lax.psum(lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "dp"))
    assert (traffic.branches, traffic.bytes) == ((), 256)


def test_loops_and_branches():
    def fn(x):
        x = lax.fori_loop(0, 5, lambda _, x: lax.psum(jnp.sin(x), "tp"), x)
        return lax.cond(x[0, 0] > 0, lambda x: lax.psum(x, "dp"), jnp.cos, x)

    traffic = traffic_of(fn)
    assert traffic.select(branch="case0").bytes == 5 * 256
    assert traffic.select(branch="case1").bytes == 6 * 256
    assert "all-reduce  dp    case1" in repr(traffic)
    with pytest.raises(ValueError, match="branch 'onebit' is not in this step"):
        traffic.select(branch="onebit")
    with pytest.raises(ValueError, match="axis 'data' is not"):
        traffic.select(axis="data")
    with pytest.raises(ValueError, match="kind must be one of"):
        traffic.select(kind="psum")


@pytest.mark.parametrize("axis, spec", [("dp", P("dp")), ("tp", P("tp"))])
def test_collectives_that_the_partitioner_adds(axis, spec):
    x = jax.ShapeDtypeStruct((16, 32), jnp.float32, sharding=jax.NamedSharding(MESH, spec))
    (found,) = dx.traffic(jax.jit(lambda x: x.sum(axis=0)).lower(x).compile()).collectives
    assert (found.kind, found.axes, found.bytes) == ("all-reduce", (axis,), 128)


def test_traffic_under_pmap():
    compiled = jax.pmap(lambda x: lax.psum(x, "dp"), "dp").lower(np.ones((4, 8), "f")).compile()
    assert dx.traffic(compiled).select(axis="dp").bytes == 32


def test_traffic_needs_a_compiled_program():
    with pytest.raises(TypeError, match=r"lower\(\*args\).compile"):
        dx.traffic(jax.jit(jnp.sin).lower(1.0))


@pytest.mark.parametrize(
    "width, top_k, dense, megabytes",
    [
        (1024, 8, 636.9, 7.49),
        (1024, 1, 636.9, 0.93),
        (2048, 16, 2416.6, 55.16),
        (2048, 2, 2416.6, 6.89),
    ],
)
@pytest.mark.slow
def test_plan_reproduces_the_demo_papers_table(width, top_k, dense, megabytes):
    plan = dx.plan(dx.demo(0.1, top_k=top_k, axis_name="dp"), olmo(width), "dp", 64)
    # The original spends 96 bits on a coefficient where we spend 28.
    assert plan.upload * 96 / 28 / 1e6 == pytest.approx(megabytes, abs=0.01)
    assert plan.dense_upload / 1e6 == pytest.approx(dense, rel=0.03)
    assert plan.download == 63 * plan.upload


def test_downloads_break_even_where_plan_says():
    tx, params = dx.demo(0.1, axis_name="dp"), jax.ShapeDtypeStruct((256, 256), jnp.float32)
    with jax.set_mesh(MESH):
        even = dx.plan(tx, params, "dp", 2).break_even_workers
    below, above = (dx.plan(tx, params, "dp", workers) for workers in (even - 1, even + 1))
    assert below.download < below.dense_download
    assert above.download > above.dense_download
    assert dx.plan(dx.onebit_mean("dp"), params, "dp", 1024).break_even_workers is None


@pytest.mark.parametrize("spec, device", [(P(), 1), (P(), 4), (P("tp"), 6)])
@pytest.mark.parametrize("error", [0.0, 0.5, np.nan])
def test_replica_drift_reads_each_devices_own_buffer(spec, device, error):
    sharding = jax.NamedSharding(MESH, spec)
    shards = [np.ones(sharding.shard_shape((8,)), np.float32) for _ in range(8)]
    shards[device][1] += error
    buffers = list(map(jax.device_put, shards, MESH.devices.flat))
    params = {"w": jax.make_array_from_single_device_arrays((8,), sharding, buffers)}
    assert dx.replica_drift(params, MESH, "dp") == (np.inf if np.isnan(error) else error)


def shapes_of(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


@pytest.mark.parametrize("specs", [[P("tp"), P()], [P(), P("tp")]], ids=str)
def test_plan_tells_leaves_of_one_shape_apart(specs):
    tx = dx.distribute(dx.dense_mean("dp"), MESH, "dp", param_specs=specs)
    assert dx.plan(tx, shapes_of((256, 256), (256, 256)), "dp", 2).upload == 1_310_720


@pytest.mark.parametrize(
    "other, shape",
    [
        (dx.onebit_adam(0.1, freeze_step=1, axis_name="dp"), (64,)),
        (dx.dense_mean("dp"), (2048, 2048)),
    ],
    ids=["onebit", "dense"],
)
@pytest.mark.slow
def test_the_break_even_of_a_mixture(other, shape):
    tx = optax.partition({"demo": dx.demo(0.1, axis_name="dp"), "other": other}, ["demo", "other"])
    params = shapes_of((4096, 4096), shape)
    count = dx.plan(tx, params, "dp", 1024).break_even_workers
    below, above = (dx.plan(tx, params, "dp", n) for n in (count, count + 1))
    assert below.download <= below.dense_download and above.download > above.dense_download


@pytest.mark.parametrize(
    "name", ["demo_local_muon", "onebit_adam", "onebit_lamb", "zero_one_adam", "local_demo_late"]
)
@pytest.mark.long
def test_plan_for_models_of_7_and_70_billion(name):
    sizes = {"chunk_size": 64} if name == "demo_local_muon" else {}
    params = shapes_of(*[(8, 4096, 27000)] * 8, (80, 8192, 28672), (80, 28672, 8192))
    plan = dx.plan(CASES[name](**sizes), params, "dp", 2)
    assert plan.parameters > 44e9 and plan.state_bytes >= 4 * plan.parameters
    bits = 8 * plan.upload / plan.parameters
    assert bits == pytest.approx(
        {"demo_local_muon": 4 * 28 / 4096, "local_demo_late": 5 / 32}.get(name, 1.5), rel=1e-3
    )
