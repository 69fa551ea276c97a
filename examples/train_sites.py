"""Trains a small transformer over bytes on sites that meet in a folder or a bucket.

python examples/train_sites.py                                       # three, on this machine
python examples/train_sites.py --store s3://bucket/run --name paris  # one of a real run
"""

import argparse
import contextlib
import functools
import signal
import sys
import urllib.parse
import zlib
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from lm import cluster, local_sites, options, safety, text
from lm.model import LanguageModel

import demo_optax as dx

VALIDATION_ROWS = 256


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    peak, steps = args.learning_rate, args.steps
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps, peak / 10)
    rounds = {"every": args.every, "top_k": args.top_k, "delay": args.delay}
    return dx.local_demo(rate, weight_decay=0.1, **rounds)


def make_model(args: argparse.Namespace) -> LanguageModel:
    sizes = {name: getattr(args, name) for name in ("context", "width", "heads", "layers")}
    return LanguageModel(**sizes, rngs=nnx.Rngs(args.seed))


def own_folder(args: argparse.Namespace) -> epath.Path:
    return args.out / f"site-{urllib.parse.quote(args.name, safe='')}"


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

    waiting = {"quorum": args.quorum, "grace": args.grace}
    site = dx.sites.join(args.store, make_optimizer(args), name=args.name, **waiting)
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
                return safety.load(checkpoint / "default", tx.init(params)), int(checkpoint.name)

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
        if site.step >= args.steps:
            say(f"{args.store} is finished. A new one needs another --store and --out.")
        termination = stack.enter_context(safety.Termination(saver))
        while site.step < args.steps:
            rows = text.batch(training, args.batch, args.context, own_seed, site.step)
            params, opt_state, loss = step(params, opt_state, cluster.shard_batch(rows, mesh))
            done = site.step + 1
            with contextlib.suppress(safety.Terminated), termination.at_once():
                if not termination.caught:
                    params, opt_state = site.sync(params, opt_state)
            if termination.is_due():
                if (done := max(done, site.step)) > saved:
                    save(done)
                saver.wait_until_finished()
                sys.exit(f"Ended by SIGTERM, and saved step {done}. Run it again to rejoin.")
            if site.step % args.every == 0:
                say(describe(site, float(loss), args.every))
            if site.step // args.save_every > saved // args.save_every:
                save(saved := site.step)
        safety.check_healthy(site.step, final := validate(), opt_state)
        say(f"Done. The shared weights' validation loss is {final:.4f}.")
        return site.shared_params(opt_state), final


if __name__ == "__main__":
    arguments = options.parse_for_sites()
    # So that a site which is told to end leaves the run, and no one waits for it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Ended by SIGTERM."))
    try:
        local_sites.start() if arguments.name is None else train(arguments)
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
