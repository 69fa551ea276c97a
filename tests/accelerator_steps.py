"""Abstract steps that are compiled for H100s and exported for TPUs."""

import functools

import jax
import jax.numpy as jnp
import optax
import train_lm
from flax import nnx
from jax.sharding import PartitionSpec as P
from lm import cluster
from lm.model import LanguageModel

import demo_optax as dx
from benchmarks.domino_model import Classic
from demo_optax import domino
from demo_optax.gpus import on_mesh

# The function, and the specs of x, w and the result.
MATMULS = {
    "row": (domino.row_parallel_matmul, P(None, "tp"), P("tp"), P()),
    "column": (domino.column_parallel_matmul, P(), P(None, "tp"), P(None, "tp")),
    "gather": (domino.all_gather_matmul, P("tp"), P(None, "tp"), P(None, "tp")),
    "scatter": (domino.matmul_reduce_scatter, P(None, "tp"), P("tp"), P("tp")),
}


classic = functools.partial(Classic, width=2048, hidden=8192, heads=16, tokens=512)


def matmul(name, mesh, backward=False, **options):
    fn, *in_specs, out_specs = MATMULS[name]
    fn = functools.partial(fn, axis_name="tp", **options)
    fn = jax.shard_map(fn, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs)
    array = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    x, w, y = on_mesh([array] * 3, mesh, [*in_specs, out_specs])
    return (lambda x, w, y: jax.vjp(fn, x, w)[1](y), x, w, y) if backward else (fn, x, w)


def training_step(optimizer, mesh, wrapped=True):
    """The example's step on FSDP workers, and its arguments. Wrapped, it accumulates and skips."""
    model = nnx.eval_shape(lambda: LanguageModel(width=256, layers=1, rngs=nnx.Rngs(0)))
    graph, params = nnx.split(model)
    specs = cluster.weight_specs(params, mesh)
    params = on_mesh(params, mesh, specs)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
    tx = dx.apply_if_all_finite(dx.accumulate(tx, 4), "dp") if wrapped else tx
    tx = dx.distribute(tx, mesh, "dp", param_specs=specs)
    state = on_mesh(jax.eval_shape(tx.init, params), mesh, dx.state_specs(tx, params))
    batch = on_mesh(jax.ShapeDtypeStruct((16, 65), jnp.int32), mesh, P(("dp", "fsdp")))
    step = train_lm.make_step(lambda p, batch: nnx.merge(graph, p).loss(batch), tx, mesh)
    return tx, step, (params, state, batch)


OPTIMIZERS = {
    "local_demo": dx.local_demo(1e-3, axis_name="dp"),
    "local_demo_late": dx.local_demo(1e-3, delay=1, axis_name="dp"),
    "demo": dx.demo(1e-3, top_k=8, axis_name="dp"),
    "onebit_adam": dx.onebit_adam(1e-3, freeze_step=10, axis_name="dp"),
    "onebit_lamb": dx.onebit_lamb(1e-3, freeze_step=10, axis_name="dp"),
    "zero_one_adam": dx.zero_one_adam(1e-3, var_freeze_step=9, local_step_scaler=9, axis_name="dp"),
}
