"""`dx.nn.value_and_grad`, NNX's random streams, and the messages for a wrong swap."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import demo_optax as dx
from tests.helpers import assert_close, assert_equal, assert_replicas_identical, make_mesh, save

BATCH = np.random.default_rng(0).standard_normal((8, 32), np.float32)
DEMO = dx.demo(0.01, axis_name="dp")
SGD = optax.chain(dx.dense_mean("dp"), optax.sgd(0.1))


class Net(nnx.Module):
    def __init__(self, dropout=0.0, norm=False):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(32, 32, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.5, rngs=rngs) if norm else nnx.identity
        self.calls = nnx.Variable(jnp.int32(0))
        self.table = nnx.Variable(jnp.ones((1000, 32)))

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x) * self.table[0]))


def loss_and_mask(model, x):
    y = model(x)
    return jnp.mean((y - 1) ** 2), y == 0


@pytest.fixture(params=[False, True], ids=["auto", "explicit"])
def mesh(request):
    with jax.set_mesh(mesh := make_mesh(request.param, dp=2)):
        yield mesh


def start(mesh, tx, wrt=nnx.Param, **options):
    model = Net(**options)
    return model, nnx.Optimizer(model, dx.distribute(tx, mesh, "dp"), wrt=wrt)


def stepper(mesh, loss=loss_and_mask):
    @nnx.jit
    def step(model, optimizer, *args):
        grad_fn = dx.nn.value_and_grad(loss, mesh, "dp", has_aux=True)
        (_, aux), grads = grad_fn(model, optimizer, *args)
        optimizer.update(model, grads)
        return aux

    return step


def all_differ(masks):
    rows = np.reshape(masks, (-1, 4 * 32))
    return len(np.unique(rows, axis=0)) == len(rows)


def test_with_a_dense_mean_the_step_is_flaxs_own(mesh):
    model, optimizer = start(mesh, SGD)
    stepper(mesh)(model, optimizer, BATCH)
    plain = Net()
    _, grads = nnx.value_and_grad(loss_and_mask, has_aux=True)(plain, BATCH)
    nnx.Optimizer(plain, optax.sgd(0.1), wrt=nnx.Param).update(plain, grads)
    assert_close(nnx.state(model, nnx.Param), nnx.state(plain, nnx.Param), atol=1e-6)


def test_dropout_differs_between_steps_and_workers_and_resumes_exactly(mesh, tmp_path):
    step, pair = stepper(mesh), start(mesh, DEMO, dropout=0.5)
    masks = [step(*pair, BATCH) for _ in range(2)]
    save(tmp_path / "state", nnx.state(pair))
    masks.append(step(*pair, BATCH))
    assert all_differ(masks)

    again = start(mesh, DEMO, dropout=0.5)
    nnx.update(again, ocp.StandardCheckpointer().restore(tmp_path / "state", nnx.state(again)))
    assert_equal(step(*again, BATCH), masks[-1])
    assert_equal(again[0].linear.kernel[...], pair[0].linear.kernel[...])


def test_streams_among_the_arguments_advance_too_and_nothing_is_sent_for_them(mesh):
    def loss(model, x, rngs):
        return jnp.mean(model(x)), jax.random.bernoulli(rngs.noise(), shape=x.shape)

    step, rngs = stepper(mesh, loss), nnx.Rngs(noise=1)
    pair = start(mesh, SGD)  # It counts no steps.
    assert all_differ([step(*pair, BATCH, rngs) for _ in range(3)])
    pair = start(mesh, dx.local_demo(0.01, axis_name="dp"), dropout=0.5)
    sent = dx.traffic(step.lower(*pair, BATCH, rngs).compile()).select(axis="dp")
    assert {collective.branch for collective in sent.collectives} == {"sync"}


def test_only_the_state_that_the_loss_changes_is_averaged(mesh):
    def loss(model, x):
        model.calls[...] += 1
        return loss_and_mask(model, x)

    step = stepper(mesh, loss)
    model, optimizer = start(mesh, dx.local_demo(0.01, axis_name="dp"), norm=True)
    expected = 0.5 * np.mean(model.linear(BATCH), axis=0)
    compiled = step.lower(model, optimizer, BATCH).compile()
    step(model, optimizer, BATCH)
    assert_close(model.norm.mean[...], expected)
    assert model.calls[...] == 1
    assert_replicas_identical(nnx.state(model, nnx.BatchStat))
    in_every_step = [c for c in dx.traffic(compiled).collectives if not c.branch]
    assert sum(c.bytes for c in in_every_step) == 4 * 2 * 32


class Count(nnx.Variable):
    pass


def count_the_experts_tokens(model, x):
    chosen = jnp.argmax(model(x)[:, :3], axis=1)
    model.load[...] += jax.nn.one_hot(chosen, 3, dtype=model.load.dtype).sum(axis=0)
    return jnp.mean(model(x))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_count_of_the_batch_needs_a_rule_and_then_ends_as_under_flax(mesh, dtype):
    (model, optimizer), plain = start(mesh, SGD), Net()
    model.load, plain.load = (Count(jnp.ones(3, dtype)) for _ in range(2))
    with pytest.raises(ValueError, match=r"changes model\.load .*combine_state"):
        dx.nn.value_and_grad(count_the_experts_tokens, mesh, "dp")(model, optimizer, BATCH)
    rules = {Count: lambda old, rows: old + (rows - old).sum(axis=0)}
    grad_fn = dx.nn.value_and_grad(count_the_experts_tokens, mesh, "dp", combine_state=rules)
    nnx.jit(grad_fn)(model, optimizer, BATCH)
    nnx.value_and_grad(count_the_experts_tokens)(plain, BATCH)
    assert_equal(model.load[...], plain.load[...])


def test_state_that_does_not_read_the_batch_ends_as_under_flax(mesh):
    def loss(model, x, examples):
        model.linear.kernel[...] = jnp.clip(model.linear.kernel[...], -0.1, 0.1)
        model.calls[...] += 1
        examples[...] += len(x)
        return nnx.remat(lambda model, x: jnp.mean(model(x)))(model, x)

    (model, optimizer), plain = start(mesh, SGD), Net()
    seen, plain_seen = Count(jnp.int32(3)), Count(jnp.int32(3))
    grad_fn = nnx.jit(dx.nn.value_and_grad(loss, mesh, "dp"))
    assert not dx.traffic(grad_fn.lower(model, optimizer, BATCH, seen).compile()).collectives
    grad_fn(model, optimizer, BATCH, seen)
    nnx.value_and_grad(loss)(plain, BATCH, plain_seen)
    assert seen[...] == plain_seen[...] == 11
    assert_equal(*(nnx.state(x, nnx.Not(nnx.RngState)) for x in (model, plain)))


def test_state_is_kept_in_a_loss_that_averages_over_the_workers(mesh):
    def loss(model, x):
        model.calls[...] += 1
        return jnp.mean(model(x - jax.lax.pmean(x, "dp")))

    model, optimizer = start(mesh, SGD)
    dx.nn.value_and_grad(loss, mesh, "dp")(model, optimizer, BATCH)
    assert model.calls[...] == 1


def test_the_gradients_are_for_what_the_optimizer_trains(mesh):
    model, optimizer = start(mesh, DEMO, wrt=nnx.All(nnx.Param, nnx.PathContains("kernel")))
    stepper(mesh)(model, optimizer, BATCH)
    assert not np.any(model.linear.bias[...])
    assert np.any(model.linear.kernel[...] != Net().linear.kernel[...])
    assert all(isinstance(x, jax.Array) for x in dx.metrics(optimizer.opt_state).values())


@pytest.mark.parametrize("tx, jit", [(SGD, nnx.jit), (DEMO, nnx.jit), (DEMO, jax.jit)])
def test_a_step_that_splits_the_model_itself_freezes_no_stream(mesh, tx, jit):
    """Under `jax.jit` the changes to the model are lost, and only the optimizer is returned."""

    @jit
    def step(model, optimizer):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def loss(params, x, rest):
            return loss_and_mask(nnx.merge(graph, params, rest, copy=True), x)

        grad_fn = dx.worker_grads(loss, mesh, "dp", has_aux=True)
        (_, mask), grads = grad_fn(params, optimizer.opt_state, BATCH, rest)
        optimizer.update(model, grads)
        return optimizer, mask

    (model, optimizer), masks = start(mesh, tx, dropout=0.5), []
    for _ in range(3):
        optimizer, mask = step(model, optimizer)
        masks.append(mask)
    assert all_differ(masks)


def test_a_stream_that_cannot_advance_is_refused(mesh):
    graph, params, rest = nnx.split(Net(dropout=0.5), nnx.Param, ...)
    grad_fn = dx.worker_grads(
        lambda params, x, rest: nnx.merge(graph, params, rest, copy=True)(x).sum(), mesh, "dp"
    )
    with pytest.raises(ValueError, match="same random numbers"):
        jax.jit(lambda params: grad_fn(params, None, BATCH, rest))(params)


LINES = r"(?s)dx\.distribute\(.*dx\.worker_grads\(.*dx\.nn\.value_and_grad\("
WEIGHTS = jnp.ones((32, 32))


def plain_loss(w, x):
    return jnp.mean(x @ w)


def plain_step(tx, batch=BATCH, grad_fn=None):
    @jax.jit
    def step(state, x):
        grads = (
            jax.grad(plain_loss)(WEIGHTS, x) if grad_fn is None else grad_fn(WEIGHTS, state, x)[1]
        )
        return tx.update(grads, state, WEIGHTS)

    return step.trace(jax.eval_shape(tx.init, WEIGHTS), batch)


@pytest.mark.parametrize(
    "tx", [dx.local_demo(0.1), dx.demo(0.1), dx.onebit_adam(0.1, freeze_step=1)]
)
def test_an_optimizer_that_saves_nothing_says_so(tx):
    sharded = jax.device_put(BATCH, jax.NamedSharding(make_mesh(data=4), jax.P("data")))
    with pytest.warns(UserWarning, match=r"(?s)4 devices are one worker.*axis_name='data'"):
        plain_step(tx, sharded)
    with warnings.catch_warnings(action="error"):
        plain_step(tx)


def test_each_other_wrong_swap_shows_the_lines_to_write(mesh):
    grad_fn = dx.worker_grads(plain_loss, mesh, "dp")
    for_nnx = dx.nn.value_and_grad(loss_and_mask, mesh, "dp", has_aux=True)
    distributed = dx.distribute(DEMO, mesh, "dp")

    def with_nnx(tx):
        return for_nnx(model := Net(), nnx.Optimizer(model, tx, wrt=nnx.Param), BATCH)

    for wrong in (
        lambda: plain_step(DEMO),
        lambda: plain_step(DEMO, grad_fn=grad_fn),
        lambda: plain_step(dx.demo(0.1), grad_fn=grad_fn),
        lambda: plain_step(dx.local_demo(0.1), grad_fn=grad_fn),
        lambda: plain_step(distributed),
        lambda: plain_step(dx.distribute(dx.demo(0.1), mesh, "dp"), grad_fn=grad_fn),
        lambda: plain_step(dx.distribute(optax.adamw(0.1), mesh, "dp"), grad_fn=grad_fn),
        lambda: grad_fn(WEIGHTS, BATCH),
        lambda: for_nnx(Net(), BATCH),
        lambda: with_nnx(optax.adamw(0.1)),
        lambda: with_nnx(optax.chain(optax.clip_by_global_norm(1.0), distributed)),
    ):
        # A warning may come first.
        kinds = (ValueError, TypeError, UserWarning)
        with warnings.catch_warnings(action="error"), pytest.raises(kinds, match=LINES):
            wrong()
