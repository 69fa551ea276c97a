"""The cheap search: AdamW trains a small model on Python, and each variant goes on from there."""

import concurrent.futures
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from benchmarks import measure
from benchmarks.pretrained.variants import VARIANTS
from benchmarks.scaling import corpus, methods, workload

RATES = np.float32(2e-4 * 2 ** np.arange(7))
STEPS, WORKERS = 402, 2


def main(argv: list[str] | None = None) -> None:
    parser = measure.parser(__doc__, "pretrained_small")
    parser.add_argument("--text", type=Path, required=True, help="2 MB or more, of a new kind")
    parser.add_argument("--size", choices=workload.SIZES, default="1.6M")
    args = parser.parse_args(argv)
    size, old, new = (
        workload.SIZES[args.size],
        corpus.installed_source(),
        np.fromfile(args.text, np.uint8),
    )
    steps, adamw = min(STEPS, size.steps), methods.METHODS["AdamW"]

    def starts(text: np.ndarray, steps: int, workers: int) -> np.ndarray:
        return corpus.windows(text, size.context, steps * size.rows, 0).reshape(steps, workers, -1)

    @jax.jit
    def pretrain(old: jax.Array, first: Any, starts: jax.Array) -> Any:
        tx = adamw.transformation(adamw.guess | {"rate": workload.schedule(0.002, size.steps)})
        return workload.fit(functools.partial(size.loss, old), tx, first, starts)

    def losses(texts: tuple[jax.Array, ...], params: Any) -> list[jax.Array]:
        def on(text: jax.Array) -> jax.Array:
            held_out = corpus.held_out(text, size.context, 16 * size.rows * size.context)
            return lax.map(
                functools.partial(size.loss, text, params), held_out.reshape(16, -1)
            ).mean()

        return list(map(on, texts))

    def rows(name: str) -> list[measure.Row]:
        def go_on(
            texts: tuple[jax.Array, ...], first: Any, starts: jax.Array, rate: jax.Array
        ) -> Any:
            tx = VARIANTS[name](workload.schedule(rate, steps))
            return losses(
                texts, workload.fit(functools.partial(size.loss, texts[0]), tx, first, starts)
            )

        all_rates = jax.jit(jax.vmap(go_on, (None, None, None, 0)))
        found = np.transpose(all_rates((new, old), trained, starts(new, steps, WORKERS), RATES))
        pairs = zip(RATES.tolist(), found.tolist(), strict=True)
        return [
            {"variant": name, "rate": rate, "new text": a, "old text": b} for rate, (a, b) in pairs
        ]

    trained = pretrain(old, size.first_weights(0), starts(old, size.steps, 1))
    before = dict(
        zip(("new text", "old text"), map(float, jax.jit(losses)((new, old), trained)), strict=True)
    )
    with concurrent.futures.ThreadPoolExecutor() as compilers:
        runs = list(compilers.map(rows, VARIANTS))
    best = [min(own, key=lambda row: np.nan_to_num(row["new text"], nan=np.inf)) for own in runs]
    tables = {"Each at its best rate": [{"variant": "before", "rate": None} | before, *best]}
    measure.record(args.out, tables | {"All runs": sum(runs, [])})


if __name__ == "__main__":
    main()
