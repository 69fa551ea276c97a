"""Trains a small transformer over bytes on several workers. Run it again to resume.

python examples/train_lm.py --help
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from lm import checkpoints, cluster, options, report, text
from lm.model import LanguageModel, domino_stack, plain_stack
from tqdm import trange

import demo_optax as dx

VALIDATION_BATCHES = 8


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    peak, steps = args.learning_rate, args.steps
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 20, steps, peak / 10)
    clip = optax.clip_by_global_norm(1.0)
    shared = {"weight_decay": 0.1, "axis_name": "dp"}
    betas = {"b1": 0.7, "b2": 0.95}
    match args.optimizer:
        case "adamw":
            adamw = optax.adamw(rate, **betas, weight_decay=0.1)
            return optax.chain(dx.dense_mean("dp"), clip, adamw)
        case "local_demo":
            tx = dx.local_demo(rate, every=args.every, top_k=args.top_k, delay=args.delay, **shared)
        case "demo":
            sent = {"top_k": args.top_k, "value_bits": args.value_bits, "average": "workers"}
            tx = dx.demo(rate, update_rule=args.update_rule, decay=0.95, **sent, **shared)
        case "onebit_adam":
            tx = dx.onebit_adam(rate, freeze_step=args.freeze_step, **betas, **shared)
        case "onebit_lamb":
            tx = dx.onebit_lamb(rate, freeze_step=args.freeze_step, b2=0.95, **shared)
        case "zero_one_adam":
            local = {"local_step_scaler": max(1, steps // 4), "local_step_clipper": 4}
            local |= {"max_update": 4.0}
            tx = dx.zero_one_adam(
                rate, var_freeze_step=args.freeze_step, **betas, **local, **shared
            )
    return optax.chain(clip, tx)


def make_model(args: argparse.Namespace) -> LanguageModel:
    stack = functools.partial(domino_stack, tiles=args.tiles) if args.tensor else plain_stack
    sizes = {name: getattr(args, name) for name in ("context", "width", "heads", "layers")}
    return LanguageModel(**sizes, stack=stack, rngs=nnx.Rngs(args.seed))


def make_step(loss_fn: Callable[..., Any], tx: Any, mesh: jax.sharding.Mesh) -> Callable[..., Any]:
    """The training step. `tx` comes from `dx.distribute`."""
    grad_fn = dx.worker_grads(loss_fn, mesh, "dp")  # value_and_grad without the all-reduce

    def step(params: Any, opt_state: Any, batch: jax.Array) -> Any:
        losses, grads = grad_fn(params, opt_state, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        # Averaging the losses here would cross the slow link in every step.
        return optax.apply_updates(params, updates), opt_state, losses

    return step


def main(args: argparse.Namespace) -> None:
    tokens = text.read(args.text)
    training, validation = text.split(tokens, args.context)
    optimizer = make_optimizer(args)
    mesh = cluster.start(args)
    jax.set_mesh(mesh)
    say = print if args.rank == 0 else lambda _: None

    settings = report.settings(args, mesh, tokens)
    saver = checkpoints.manager(args.out)
    saved = checkpoints.saved_log(saver, settings)

    graph, shapes = nnx.split(nnx.eval_shape(lambda: make_model(args)))
    specs = cluster.weight_specs(shapes, mesh)
    params = jax.jit(lambda: nnx.state(make_model(args)), out_shardings=specs)()
    tx = dx.distribute(optimizer, mesh, "dp", param_specs=specs)
    opt_state = tx.init(params)

    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(batch)

    def batch(index: int) -> jax.Array:
        rows = text.batch(training, args.batch, args.context, args.seed, index)
        return cluster.shard_batch(rows, mesh)

    if saved:
        same_layout = checkpoints.same_layout(saved["settings"], settings)
        params, opt_state = checkpoints.restore(saver, params, opt_state, same_layout)
        say(f"Resuming after step {saver.latest_step()} from {args.out}.")
        if changed := checkpoints.changes(saved["settings"], settings):
            say(f"Changed: {changed}." + ("" if same_layout else " Resized the optimizer state."))

    layout = (specs, dx.state_specs(tx, params), jax.P("dp"))
    step = jax.jit(make_step(loss_fn, tx, mesh), out_shardings=layout, donate_argnums=(0, 1))
    step = step.lower(params, opt_state, batch(0)).compile()
    upload = report.upload(step, shapes, mesh, args)
    log = (saved or {"train_loss": [], "validation": []}) | {"settings": settings, "upload": upload}
    say(f"{optax.tree.size(params):,} parameters on {dict(mesh.shape)} {jax.default_backend()}s.")
    say(report.describe(upload))

    held_out = text.evenly_spaced(validation, VALIDATION_BATCHES * args.batch, args.context)
    held_out, evaluate = cluster.shard_batch(held_out, mesh), jax.jit(loss_fn)
    done = len(log["train_loss"])
    bar = trange(done, args.steps, initial=done, total=args.steps, disable=args.rank > 0)
    shown, unlogged = {}, []
    for index in bar:
        params, opt_state, losses = step(params, opt_state, batch(index))
        shown["train"] = losses.addressable_data(0).item()
        unlogged.append(losses)
        if (index + 1) % args.save_every == 0 or index + 1 == args.steps:
            log["train_loss"] += jnp.stack(unlogged).mean(axis=1).tolist()
            unlogged.clear()
            shown["validation"] = float(evaluate(params, held_out))
            metrics = {name: value.item() for name, value in dx.metrics(opt_state).items()}
            log["validation"].append({"step": index + 1, "loss": shown["validation"], **metrics})
            checkpoints.save(saver, params, opt_state, log)
        bar.set_postfix(shown, refresh=False)
    saver.close()
    if args.rank == 0:
        report.write(args.out, log)
    say(f"Validation loss {log['validation'][-1]['loss']:.4f}. The log and plot are in {args.out}.")


if __name__ == "__main__":
    try:
        main(options.parse())
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
