"""Trains a small transformer over bytes on sites that meet in a folder or a bucket.

python examples/train_sites.py                                       # three, on this machine
python examples/train_sites.py --store s3://bucket/run --name paris  # one of a real run
"""

import argparse
import contextlib
import functools
import json
import logging
import sys
import zlib
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from lm import cluster, local_sites, options, safety, text
from lm.local_sites import own_folder
from lm.model import LanguageModel

import demo_optax as dx

VALIDATION_ROWS = 256


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    peak, steps = args.learning_rate, args.steps
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps, peak / 10)
    overlap = args.delay * args.every if args.overlap is None else args.overlap
    rounds = {"every": args.every, "top_k": args.top_k, "overlap": overlap}
    return dx.local_demo(rate, weight_decay=0.1, **rounds)


def model_sizes(args: argparse.Namespace) -> dict[str, int]:
    return {name: getattr(args, name) for name in ("context", "width", "heads", "layers")}


def make_model(args: argparse.Namespace) -> LanguageModel:
    return LanguageModel(**model_sizes(args), rngs=nnx.Rngs(args.seed))


def describe(site: dx.sites.Site, loss: float, every: int) -> str:
    members = (name if n == every else f"{name} ({n} steps)" for name, n in site.members.items())
    return (
        f"step {site.step:>5}  loss {loss:.3f}  up {site.uploaded / 1e3:,.0f} kB  "
        f"down {site.downloaded / 1e3:,.0f} kB  last round: {', '.join(members) or 'none yet'}"
    )


def train(args: argparse.Namespace) -> tuple[Any, float]:
    """One site's part of the run. Returns the shared weights and their validation loss."""
    tokens = text.read(args.text)
    training, validation = text.split(tokens, args.context)
    cluster.connect(args, tokens)
    if args.batch % jax.device_count():
        raise ValueError(
            f"--batch {args.batch} must be a multiple of {jax.device_count()} devices."
        )
    # The site's own mesh, which has no worker axis.
    mesh = jax.sharding.Mesh(jax.devices(), ("fsdp",))
    jax.set_mesh(mesh)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: make_model(args)))
    specs = cluster.weight_specs(shapes, mesh)
    params = jax.jit(lambda: nnx.state(make_model(args)), out_shardings=specs)()
    held_out = text.evenly_spaced(validation, VALIDATION_ROWS * jax.device_count(), args.context)
    own_seed = zlib.crc32(f"{args.seed} {args.name}".encode())

    def say(line: str) -> None:
        if args.rank == 0:
            print(f"{args.name:<6} {line}", flush=True)

    @jax.jit
    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(batch)

    files = {"sizes.json": json.dumps(model_sizes(args)).encode()}
    run = {"steps": args.steps, "keep_every": args.keep_every, "files": files}
    own = {"name": args.name, "quorum": args.quorum, "grace": args.grace, "catch_sigterm": True}
    site = dx.sites.join(args.store, make_optimizer(args), **run, **own)
    with site, safety.alone_in(own_folder(args)), contextlib.ExitStack() as stack:
        tx = optax.chain(optax.clip_by_global_norm(1.0), site.tx)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(params: Any, opt_state: Any, batch: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
            updates, opt_state = tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state, loss

        def validate() -> float:
            return float(
                loss_fn(site.shared_params(opt_state), cluster.shard_batch(held_out, mesh))
            )

        def start(checkpoint: epath.Path | None) -> tuple[Any, int]:
            if checkpoint is None:
                return tx.init(params), 0
            with safety.reading():
                state = dx.restore(checkpoint, tx.init(params))
            return state, int(checkpoint.name)

        def save(step: int) -> None:
            safety.check_healthy(step, loss := validate(), opt_state)
            # The state holds the weights, and `sync` makes the parameters from it.
            saver.save(step, args=ocp.args.StandardSave(opt_state), force=True)
            drift = f"{site.drift:.0e} from other sites'"
            say(f"Saved. The shared weights' validation loss is {loss:.4f}, and they are {drift}.")

        opt_state, saved = safety.from_last_whole(own_folder(args), start, say)
        if saved:
            say(f"Restored its own state of step {saved}.")
        keep_two = ocp.CheckpointManagerOptions(max_to_keep=2)
        saver = stack.enter_context(ocp.CheckpointManager(own_folder(args), options=keep_two))
        params, opt_state = site.sync(params, opt_state)
        say(f"Joined at step {site.step}, with {optax.tree.size(params):,} parameters.")
        say(f"It computes on {jax.device_count()} × {jax.devices()[0].device_kind}.")
        if not site.running and not site.terminated:
            say(f"{args.store} is finished. A new one needs another --store and --out.")
        while site.running:
            number = site.step // args.every
            rows = text.batch(training, args.batch, args.context, own_seed, site.step)
            params, opt_state, loss = step(params, opt_state, cluster.shard_batch(rows, mesh))
            news = {"tokens": args.batch * args.context, "metrics": {"loss": loss}}
            params, opt_state = site.sync(params, opt_state, **news)
            if site.step // args.every > number:
                say(describe(site, float(loss), args.every))
            if site.step // args.save_every > saved // args.save_every:
                save(saved := site.step)
        if site.terminated:
            if site.step > saved:
                save(saved := site.step)
            sys.exit(f"Ended by SIGTERM, and saved step {saved}. Run it again to rejoin.")
        safety.check_healthy(site.step, final := validate(), opt_state)
        say(f"Done. The shared weights' validation loss is {final:.4f}.")
        return site.shared_params(opt_state), final


if __name__ == "__main__":
    arguments = options.parse_for_sites()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("demo_optax.sites").setLevel(logging.INFO)
    try:
        local_sites.start() if arguments.name is None else train(arguments)
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
