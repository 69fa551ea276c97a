"""Trains 32M parameters with local_demo, AdamW and Muon on one device. Run it again to resume.

The text is the Python source that is installed here. Each optimizer gets three rates.
"""

import argparse
import dataclasses
import functools
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import trange

import demo_optax as dx
from benchmarks import measure
from benchmarks.quality.optimizers import AXIS
from benchmarks.quality.workload import Run
from benchmarks.scaling import corpus
from examples.lm import text
from examples.lm.model import LanguageModel

# The middle rates: the small workload's, times the square root of its width over this one.
GUESSES = {"local_demo": 0.005, "adamw": 0.0015, "muon": 0.0025}
VALIDATION_BATCHES = 16


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int = 512
    layers: int = 10
    context: int = 256
    workers: int = 8
    rows: int = 8
    steps: int = 2000
    save_every: int = 250
    text_bytes: int = 100_000_000
    factors: tuple[float, ...] = (1.0, 0.5, 2.0)


TINY = Sizes(16, 1, 16, 2, 4, 16, 8, 100_000, (1.0,))


def installed_source(most: int) -> np.ndarray:
    """Distinct files in a fixed random order, so that the last tenth is like the rest."""
    files: dict[bytes, None] = {}
    size = 0
    for source in corpus.installed_files():
        if source not in files:
            files[source], size = None, size + len(source)
        if size >= most:
            break
    return np.frombuffer(b"".join(files), np.uint8)[:most]


def train(run: Run, sizes: Sizes, tokens: np.ndarray, folder: Path) -> measure.Row:
    training, validation = text.split(tokens, sizes.context)
    shape = {"context": sizes.context, "width": sizes.width, "layers": sizes.layers}
    graph, params = nnx.split(LanguageModel(**shape, heads=8, rngs=nnx.Rngs(run.seed)))
    tx, batch = run.transformation(run.rate), sizes.workers * sizes.rows

    @jax.jit
    def loss(params: Any, rows: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(rows)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @functools.partial(jax.vmap, in_axes=(None, 0, 0), out_axes=(None, 0), axis_name=AXIS)
    def step(params: Any, state: Any, rows: jax.Array) -> Any:
        grads = jax.grad(loss)(dx.local_params(params, state, AXIS), rows)
        updates, state = tx.update(grads, state, params)
        return jax.lax.pmax(optax.apply_updates(params, updates), AXIS), state

    init = jax.vmap(tx.init, None, axis_size=sizes.workers, axis_name=AXIS)
    carry = (params, jax.jit(init)(params))
    with ocp.CheckpointManager(
        folder, options=ocp.CheckpointManagerOptions(max_to_keep=1)
    ) as saver:
        if done := saver.latest_step() or 0:
            carry = saver.restore(done, args=ocp.args.StandardRestore(carry))
        for i in trange(done, run.steps, desc=f"{run.optimizer} at {run.rate}"):
            rows = text.batch(training, batch, sizes.context, run.seed, i)
            carry = step(*carry, rows.reshape(sizes.workers, sizes.rows, -1))
            if (i + 1) % sizes.save_every == 0 and i + 1 < run.steps:
                saver.save(i + 1, args=ocp.args.StandardSave(carry))
    held_out = text.evenly_spaced(validation, VALIDATION_BATCHES * batch, sizes.context)
    losses = [loss(carry[0], rows) for rows in np.split(held_out, VALIDATION_BATCHES)]
    row = {"optimizer": run.optimizer, "rate": run.rate, "loss": f"{np.mean(losses):.4f}"}
    return row | {"parameters": optax.tree.size(carry[0])}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/training"), help="(%(default)s)")
    parser.add_argument("--tiny", action="store_true", help="only shows that the command works")
    args = parser.parse_args(argv)
    sizes, record = TINY if args.tiny else Sizes(), args.out / "training.json"
    tokens = installed_source(sizes.text_bytes)
    setting = f"{sizes}, on {len(tokens)} bytes with CRC {zlib.crc32(tokens):08x}"
    saved = json.loads(record.read_text()) if record.exists() else {"Runs": [], "setting": setting}
    if saved["setting"] != setting:
        parser.error(f"--out holds {saved['setting']}, and this is {setting}. Choose another.")
    rows = saved["Runs"]
    measure.record(record, {"Runs": rows}, setting=setting)
    for factor in sizes.factors:
        for optimizer, guess in GUESSES.items():
            run = Run(optimizer, factor * guess, steps=sizes.steps)
            if not any((row["optimizer"], row["rate"]) == (optimizer, run.rate) for row in rows):
                folder = args.out.resolve() / f"{optimizer}-{run.rate}"
                rows.append(train(run, sizes, tokens, folder))
                measure.record(record, {"Runs": rows}, setting=setting)
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
