"""What fine-tuning does to the embedding's rows that get no gradient.

A model learns Python source with AdamW, and is then tuned on a text that lacks many of its bytes.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from benchmarks.quality import workload
from benchmarks.quality.experiments import RECIPE_SETTINGS, mini
from examples.lm import text

TUNING = {
    "AdamW": mini("adamw", 0.002, weight_decay=0.0),
    "local_demo": mini("local_demo", 0.006, weight_decay=0.0),
    "demo, recipe": mini("demo", 0.006, weight_decay=0.0, **RECIPE_SETTINGS),
}
STEPS = 100


def main() -> None:
    parser = measure.parser(__doc__, "unused_rows")
    parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    args = parser.parse_args()
    source, plays = (
        text.split(workload.tokens(data, args.text), workload.CONTEXT)
        for data in ("python", "bytes")
    )
    first = dataclasses.replace(mini("adamw", 0.006), data="python")
    loss, params = first.model()
    before, _ = workload.fit(first, loss, params, source[0])
    table = np.asarray(before["embed"]["embedding"][...])
    used = np.isin(np.arange(len(table)), plays[0])

    def with_unused_rows_restored(params: Any) -> Any:
        def restore(path: Any, leaf: jax.Array) -> Any:
            is_table = "embedding" in jax.tree_util.keystr(path)
            return np.where(used[:, None], leaf, table) if is_table else leaf

        return jax.tree.map_with_path(restore, params)

    rows = []
    for name, run in TUNING.items():
        after, _ = workload.fit(dataclasses.replace(run, steps=STEPS), loss, before, plays[0])
        moved = np.square(after["embed"]["embedding"][...] - table).mean(axis=1)
        own, old = (workload.validate(loss, after, part[1]) for part in (plays, source))
        restored = workload.validate(loss, with_unused_rows_restored(after), source[1])
        rows.append(
            {
                "optimizer": name,
                "unused rows move, as a share of used": float(
                    np.sqrt(moved[~used].mean() / moved[used].mean())
                ),
                "loss on the new text": f"{own:.3f}",
                "loss on the old": f"{old:.3f}",
                "with those rows restored": f"{restored:.3f}",
            }
        )
    measure.record(args.out, {"Fine-tuning": rows})


if __name__ == "__main__":
    main()
