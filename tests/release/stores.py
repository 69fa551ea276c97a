"""Small runs of two sites, stopped in mid-round, and the command that keeps them for a release.

With that release first on the path: python -m tests.release.stores tests/data/releases/COMMIT
Each archive holds the store, both sites' checkpoints, and the weights now and at `END`.
"""

import dataclasses
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import demo_optax as dx
from tests.helpers import save
from tests.sites.helpers import PARAMS, diloco, local_demo, together, train

# By then each run has a snapshot, and rounds after it.
STOP, END = 43, 48


@dataclasses.dataclass(frozen=True)
class UsersOwn(dx.exchange.Dense):
    """Format 1 holds the name and the fields of an exchange that declares nothing."""

    note: str = "mine"


RECIPES = {
    "plain": lambda: local_demo(top_k=2048),
    "delayed": lambda: local_demo(top_k=2048, delay=1),
    "diloco": diloco,
    "sparse": lambda: diloco(delay=1, exchange=dx.exchange.Sparse(top_k=32, chunk_size=8)),
    "own_exchange": lambda: diloco(exchange=UsersOwn(np.float16)),
}


def run_both(folder, name, steps):
    """Each site's state. A site goes on from its checkpoint in `folder`, if there is one."""

    def run(worker):
        options = {"name": "ab"[worker], "quorum": 2, "keep_pace": False}
        with dx.sites.join(folder / "store", RECIPES[name](), **options) as site:
            state = site.tx.init(jax.device_put(PARAMS))
            if (saved := folder / site.name).exists():
                state = dx.restore(saved, state)
            return train(site, steps, worker, state=state)[1]

    return together(*(functools.partial(run, worker) for worker in range(2)))


def keep(name, archive):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "stopped")
        for site, state in zip("ab", run_both(folder, name, STOP), strict=True):
            save(folder / site, state)
            # Orbax writes the absolute path here.
            (folder / site / "commit_success.txt").write_text("")
        np.savez(folder / "loaded.npz", **dx.sites.load(folder / "store", RECIPES[name](), PARAMS))
        copy = shutil.copytree(folder, Path(temporary, "continued"))
        np.savez(folder / "end.npz", **run_both(copy, name, END)[0].shared)
        shutil.make_archive(archive, "zip", folder)


if __name__ == "__main__":
    for recipe in RECIPES:
        keep(recipe, Path(sys.argv[1]).resolve() / "stores" / recipe)
