"""Stock transformers, against the same models with Domino's layers swapped in."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from benchmarks.domino_stock import Config, NnxModel, Program
from tests.helpers import assert_close, assert_equal, make_mesh

TOKENS = np.random.default_rng(0).integers(0, Config.vocabulary, (8, 6))
long = pytest.mark.long


def initialized(library, mesh, **options):
    """Returns the program, and its parameters on the mesh."""
    with jax.set_mesh(mesh):
        program = Program(library, Config(**options))
        return program, jax.jit(program.init, out_shardings=program.specs)()


def stock_results(library, params, tokens):
    """The stock model's loss and gradients, from one device."""
    with jax.set_mesh(make_mesh(fsdp=1, tp=1)):
        step = jax.jit(jax.value_and_grad(Program(library, Config()).loss))
        return jax.tree.leaves(jax.device_get(step(jax.device_get(params), tokens)))


def compiled_step(program, params, mesh):
    with jax.set_mesh(mesh):
        tokens = jax.device_put(TOKENS, P("fsdp"))
        step = jax.jit(jax.value_and_grad(program.loss), out_shardings=(P(), program.specs))
        return step.lower(params, tokens).compile(), tokens


def assert_no_weight_is_gathered_over_tp(compiled):
    """Only the gradients of the biases that no metadata shards may be."""
    report = dx.traffic(compiled).select(axis="tp")
    others = [c for c in report.collectives if c.kind != "all-reduce"]
    assert report.collectives and sum(c.bytes for c in others) <= 4 * (24 + 3 * 8) / 2


@pytest.mark.parametrize("library", ["nnx", pytest.param("linen", marks=long)])
def test_a_stock_checkpoint_loads_and_gives_the_same_loss_and_gradients(library, tmp_path):
    mesh = make_mesh(fsdp=2, tp=2)
    stock, stock_params = initialized(library, mesh)
    swapped, fresh = initialized(library, mesh, swapped=True)
    # The tree holds the names, and in NNX the metadata too.
    assert jax.tree.structure(fresh) == jax.tree.structure(stock_params)
    assert jax.tree.leaves(swapped.specs) == jax.tree.leaves(stock.specs)
    assert_equal(jax.tree.leaves(fresh), jax.tree.leaves(stock_params))

    trained = jax.tree.map(lambda p: jax.device_put(np.asarray(p) + 0.1, p.sharding), stock_params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "stock", trained)
        checkpointer.wait_until_finished()
        params = checkpointer.restore(tmp_path / "stock", fresh)

    step, tokens = compiled_step(swapped, params, mesh)
    assert_close(jax.tree.leaves(step(params, tokens)), stock_results(library, trained, TOKENS))
    assert_no_weight_is_gathered_over_tp(step)


@long
# Linen's logical constraints do not work on Explicit axes.
@pytest.mark.parametrize("library, explicit", [("nnx", False), ("nnx", True), ("linen", False)])
def test_each_worker_gets_the_stock_models_gradient(library, explicit):
    mesh = make_mesh(explicit, dp=2, fsdp=2, tp=2)
    program, params = initialized(library, mesh, swapped=True)
    with jax.set_mesh(mesh):
        tokens = jax.device_put(TOKENS, P(("dp", "fsdp")))
        step = jax.jit(dx.worker_grads(program.loss, mesh, "dp")).lower(params, None, tokens)
        step = step.compile()
        results = jax.tree.leaves(jax.device_get(step(params, None, tokens)))
    assert_close([x[1] for x in results], stock_results(library, params, TOKENS[4:]))
    assert not dx.traffic(step).select(axis="dp").collectives
    assert_no_weight_is_gathered_over_tp(step)


@long
def test_a_swapped_model_learns_on_two_workers_in_bfloat16():
    mesh, config = make_mesh(dp=2, fsdp=2, tp=2), Config(swapped=True, dtype=jnp.bfloat16)
    grad_fn = dx.nn.value_and_grad(lambda model, x: config.loss(model(x), x), mesh, "dp")

    @nnx.jit
    def step(model, optimizer, tokens):
        losses, grads = grad_fn(model, optimizer, tokens)
        optimizer.update(model, grads)
        return losses.mean()

    with jax.set_mesh(mesh):
        model = nnx.jit(lambda: NnxModel(config, nnx.Rngs(0)))()
        specs = nnx.get_partition_spec(nnx.state(model))
        tx = optax.chain(dx.dense_mean(axis_name="dp"), optax.sgd(0.3))
        tx = dx.distribute(tx, mesh, "dp", param_specs=specs)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        tokens = jax.device_put(TOKENS, P(("dp", "fsdp")))
        losses = [float(step(model, optimizer, tokens)) for _ in range(10)]
    assert losses[-1] < losses[0] - 1
