"""Programs as a user of this release wrote them. Never edit one: mend the library instead."""

import concurrent.futures
import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P

import demo_optax as dx


def normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


PARAMS = {"b": normal(0, 16), "embed": normal(5, 48, 16), "w": normal(1, 32, 16)}
BATCHES = normal(2, 12, 8, 32)


def loss(params, x):
    return jnp.mean(((x @ params["w"] + params["b"]) @ params["embed"].T / 4 - 1) ** 2)


class Int8(dx.exchange.Exchange):
    moves = ("gather",)

    def init(self, params, layout):
        return ()

    def send(self, tree, state, layout, round):
        scales = [jnp.abs(x).max(initial=1e-30) / 127 for x in tree]
        codes = [jnp.round(x / s).astype(jnp.int8) for x, s in zip(tree, scales, strict=True)]
        return list(zip(codes, scales, strict=True)), state

    def receive(self, inbox, state, layout, round):
        shares = round.weights / round.weights.sum()
        return [jnp.tensordot(shares * scales, codes, 1) for codes, scales in inbox], state


class LikeTheManuals:
    """It has the methods of an exchange, and no base class."""

    moves = ("sum",)

    def init(self, params, layout):
        return ()

    def send(self, tree, state, layout, round):
        return [x.astype(jnp.float16) for x in tree], state

    def receive(self, inbox, state, layout, round):
        return [x.astype(jnp.float32) / round.weights.sum() for x in inbox], state


def on_a_mesh(tx, **extra):
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("dp",))
    tx, grad_fn = dx.distribute(tx, mesh, "dp"), dx.worker_grads(loss, mesh, "dp")

    def step(carry, x):
        params, state = carry
        updates, state = tx.update(grad_fn(params, state, x)[1], state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    params = jax.device_put(PARAMS, jax.NamedSharding(mesh, P()))
    params, state = jax.lax.scan(step, (params, tx.init(params)), BATCHES)[0]
    return params, dx.metrics(state)


def local_demos_defaults():
    weights = jnp.array([1.0, 0.0, 2.0, 1.0])
    late = dx.local_demo(1e-2, delay=1, axis_name="dp")
    return on_a_mesh(dx.local_demo(1e-2, axis_name="dp")), on_a_mesh(late, worker_weights=weights)


def exchanges_of_ones_own():
    def diloco(exchange, delay):
        rounds = {"every": 3, "delay": delay, "exchange": exchange, "axis_name": "dp"}
        return dx.local_steps(optax.adam(1e-2), optax.sgd(0.7, 0.9, nesterov=True), **rounds)

    txs = [diloco(Int8(), 1), diloco(LikeTheManuals(), 0)]
    uploads = [[leaf.upload for leaf in dx.plan(tx, PARAMS, "dp", 4).leaves] for tx in txs]
    return [on_a_mesh(tx) for tx in txs], uploads


def a_spike_is_clipped_unless_both_of_deepspeeds_settings_are_given():
    grads = normal(3, 8, 16)
    grads[5, 0] = 1e4

    @functools.partial(jax.jit, static_argnums=0)
    def train(tx):
        def step(state, grads):
            return tx.update(grads, state, PARAMS["b"])[::-1]

        return jax.lax.scan(step, tx.init(PARAMS["b"]), grads)[1]

    settings = [{}, {"max_update": None}, {"bias_correction": False}]
    return [train(dx.onebit_adam(1e-2, freeze_step=3, **more)) for more in settings]


def a_plan_for_a_link():
    shapes = {"w": jax.ShapeDtypeStruct((1024, 512), "float32")}
    link = {"bandwidth": 1e6, "round_trip": 0.1, "step_time": 0.5}
    plan = dx.plan(dx.local_demo(0.1, delay=1, axis_name="dp"), shapes, "dp", 3, **link)
    ours = plan.link.methods["this optimizer"]
    return {
        "bytes": [plan.upload_per_step, plan.download_per_step, plan.state_bytes],
        "link": [ours.upload, ours.download, ours.on_mesh, ours.on_sites],
        "advice": [plan.link.every, plan.link.top_k],
        "leaf": [plan.leaves[0].upload, *plan.leaves[0].tile],
    }


class Scanned(nnx.Module):
    """Only its metadata says that the middle axis counts layers."""

    def __init__(self):
        names = {"out_sharding": (None, "layers", None), "eager_sharding": False}
        self.w = nnx.Param(jnp.asarray(normal(6, 32, 3, 16)), **names)

    def loss(self, x):
        return jnp.mean((jnp.tensordot(x, self.w[...], 1) - 1) ** 2)


def an_nnx_optimizer_on_named_layers():
    def train(tx):
        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(Scanned.loss)(model, x))

        model = Scanned()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for x in BATCHES[:4]:
            step(model, optimizer, x)
        return model.w[...]

    auto = {"muon_weight_dimension_numbers": "auto", "chunk_size": 8, "top_k": 4}
    return {
        "local_demo": train(dx.local_demo(1e-2, every=2, top_k=512, delay=1)),
        "local_muon": train(dx.demo(1e-2, update_rule="local_muon", **auto)),
    }


def a_distributed_optimizer_whose_init_alone_sees_the_names():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("dp",))
    tx = dx.local_demo(1e-2, every=2, top_k=512, delay=1, axis_name="dp")
    tx, named = dx.distribute(tx, mesh, "dp"), nnx.state(Scanned())
    params, state = nnx.as_pure(named), tx.init(named)
    for step in range(4):
        grads = jax.tree.map(lambda x, step=step: normal(step, 2, *x.shape), params)
        updates, state = tx.update(grads, state, params)
    return updates


def a_site_on_named_layers():
    model, tx = Scanned(), dx.local_demo(1e-2, every=2, top_k=512)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(Scanned.loss)(model, x))

    with tempfile.TemporaryDirectory() as store:
        with dx.sites.join(store, tx, name="a") as site:
            optimizer = nnx.Optimizer(model, site.tx, wrt=nnx.Param)
            while site.step < 4:
                params, optimizer.opt_state = site.sync(nnx.state(model), optimizer.opt_state)
                nnx.update(model, params)
                step(model, optimizer, BATCHES[site.step])
        shared = site.shared_params(optimizer.opt_state)
        return shared, dx.sites.load(store, tx, shared)


def two_sites():
    recipe = dx.local_demo(1e-2, every=4, top_k=168, delay=1, weight_decay=0.1)

    def train(store, name):
        with dx.sites.join(store, recipe, name=name, quorum=2, keep_pace=False) as site:
            tx = optax.chain(optax.clip_by_global_norm(1.0), site.tx)

            @jax.jit
            def step(params, state, x):
                updates, state = tx.update(jax.grad(loss)(params, x), state, params)
                return optax.apply_updates(params, updates), state

            first = jax.tree.map(jnp.asarray, PARAMS)
            params, state = site.sync(first, tx.init(first))
            while site.step < 12:
                x = BATCHES[site.step, "ab".index(name) :: 2]
                previous = params, state
                params, state = site.sync(*step(params, state, x))
            shown = [site.step, site.members, site.drift, dx.metrics(state)]
            return params, site.shared_params(state), site.shared_params(previous[1]), shown

    with tempfile.TemporaryDirectory() as store, concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, [store] * 2, "ab"))
        return results, dx.sites.load(store, recipe, PARAMS)


def a_sites_arguments_outlive_sync():
    with (
        tempfile.TemporaryDirectory() as store,
        dx.sites.join(store, dx.local_demo(1e-2, every=1), name="a") as site,
    ):
        params = jax.tree.map(jnp.asarray, PARAMS)
        params, state = site.sync(params, site.tx.init(params))
        _, state = jax.jit(site.tx.update)(params, state, params)
        after, _ = site.sync(params, state)
        return params, state.shared, state.progress, after


PROGRAMS = [
    local_demos_defaults,
    exchanges_of_ones_own,
    a_spike_is_clipped_unless_both_of_deepspeeds_settings_are_given,
    a_plan_for_a_link,
    an_nnx_optimizer_on_named_layers,
    a_distributed_optimizer_whose_init_alone_sees_the_names,
    a_site_on_named_layers,
    two_sites,
    a_sites_arguments_outlive_sync,
]
