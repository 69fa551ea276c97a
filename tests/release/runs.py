"""Whole runs that stopped in mid-round, and the command that keeps them for a release.

With that release first on the path: python -m tests.release.runs tests/data/releases/COMMIT
Each archive holds what was stored at the stop, and the weights on which the unbroken run ends.
`data.zip` holds prepared text and chats, and the rows that the release read from them.
"""

import functools
import re
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

import demo_optax as dx
from demo_optax.trainer import upgrade
from demo_optax.trainer.data import writing
from tests.helpers import Loop, at, make_mesh, random_tree, save
from tests.launch import ROOT
from tests.release import states
from tests.sites.helpers import PARAMS, SHAPES, rate, stepper, together
from tests.trainer.helpers import MODEL, as_lines, command, saved, texts

# The sites stop one step into a round, while the round before is on its way.
SITES_STOP, SITES_END = 45, 64
EXAMPLES = random_tree(SHAPES, 997, seed=2)
SITE_RECIPES = {
    "sites": {"top_k": 2048, "weight_decay": 0.1},
    # NumPy's zero made f1968cc keep a shared momentum, and its one record a gain.
    "sites_numpy": {"outer_momentum": np.float32(0), "embedding_gain": np.float32(1)},
    "sites_kl_shampoo": {"inner": "kl_shampoo"},
}


def run_sites(folder, name, steps, restore=None):
    """Each site's state. `restore` makes it from a checkpoint's folder and a fresh state."""
    amended = threading.Barrier(2)

    def run(worker):
        tx = dx.local_demo(rate, every=4, overlap=2, **SITE_RECIPES[name])
        own = {"name": "ab"[worker], "quorum": 2, "keep_pace": False}
        shared = {"steps": SITES_END, "keep_every": 16, "files": {"config.json": b"{}"}}
        with dx.sites.join(folder / "store", tx, **own, **shared) as site:
            params, step = jax.device_put(PARAMS), stepper(site.tx)
            state = site.tx.init(params)
            params, state = site.sync(
                params, restore(folder / site.name, state) if restore else state
            )
            if not restore and worker == 0:
                dx.sites.amend(folder / "store", rate={24: 0.05, SITES_END: 0.01})
            # Which site claims the first block is a race, so each counts from its own start.
            taken = [site.take(2)]
            amended.wait()
            first = taken[0][0] - 2 * site.step
            while site.running and site.step < steps:
                indices = taken.pop() if taken else site.take(2)
                target = at(EXAMPLES, (indices[0] - first) + 500 * worker)
                news = {"tokens": 64 * (1 + worker), "metrics": {"loss": 1.0}}
                params, state = site.sync(*step(params, state, target), **news)
            return state, first

    return together(*(functools.partial(run, worker) for worker in range(2)))


def keep_sites(name, folder, scratch):
    results = run_sites(folder, name, SITES_STOP)
    for site, (state, _) in zip("ab", results, strict=True):
        save(folder / site, state)
    np.savez(folder / "shared.npz", **results[0][0].shared)
    np.save(folder / "first_examples.npy", [first for _, first in results])
    np.savez(folder / "end.npz", **run_sites(scratch, name, SITES_END)[0][0].shared)


CONTEXT = 16
CORPORA = ("text", "chats")
# It is short, so that a row has room for two chats.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)


def rows_of(corpus):
    """The tokens, document numbers and loss masks of all rows of a corpus."""
    parts = {
        "training": [corpus.row(i) for i in range(corpus.rows)],
        "held_out": [corpus.held_out_row(i) for i in corpus.held_out_places(1000)],
    }
    return {
        f"{part}_{field}": np.stack([getattr(row, field) for row in rows])
        for part, rows in parts.items()
        for field in ("tokens", "documents", "has_loss")
    }


def data_files(scratch):
    """A model with a template, and the file that each corpus was made from."""
    model = shutil.copytree(MODEL, scratch / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)

    def chat(i):
        turns = [("user", str(i)), ("assistant", "y" * (1 + i % 3))] * (1 + (i % 5 == 0))
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    contents = {"text": texts("word"), "chats": as_lines(map(chat, range(100)))}
    return model, {name: saved(scratch, f"{name}.jsonl", contents[name]) for name in CORPORA}


def small_shards():
    """So that the rows come from several."""
    return mock.patch.multiple(writing, SHARD_TOKENS=800, MOST_HELD_OUT_TOKENS=200)


def keep_data(folder, scratch):
    model, files = data_files(scratch)
    for name, data in files.items():
        flags = ["--model", model, "--data", data, "--context", CONTEXT, "--out", folder / name]
        with small_shards():
            command("prepare", *flags)
        np.savez(
            folder / f"{name}.npz", **rows_of(upgrade.open_corpus(str(folder / name), CONTEXT))
        )


TRAINER_STOP = 10
TRAINER_FLAGS = ["--name", "a", "--data", ROOT / "LICENSE", "--micro-batch", 1, "--batch", 8]
TRAINER_FLAGS += ["--model", ROOT / "tests/data/families/qwen2", "--steps", 24, "--keep-every", 8]
TRAINER_FLAGS += ["--context", CONTEXT, "--held-out", 4, "--every", 4, "--overlap", 3]
TRAINER_FLAGS += ["--learning-rate", 0.02]


def run_trainer(release, folder, scratch):
    """If the release kept prepared data, that is the site's own, whose place its folder holds."""
    places = ["--store", folder / "store", "--out", folder / "out", "--cache", scratch / "cache"]
    if (release / "data.zip").exists():
        shutil.unpack_archive(release / "data.zip", scratch / "data")
        text, chats = (scratch / "data" / name for name in CORPORA)
        places += ["--own-data", text, chats, "--weights", "shared", 0.5, text, 0.25, chats, 0.25]
    command("train", *places, *TRAINER_FLAGS)


def flat_weights(store):
    leaves = jax.tree.leaves_with_path(dx.sites.load(store))
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def keep_trainer(release, folder, scratch):
    terminated = property(lambda site: site.step >= TRAINER_STOP)
    with mock.patch.object(dx.sites.Site, "terminated", terminated):
        try:
            run_trainer(release, folder, scratch)
        except SystemExit as ending:
            assert "SIGTERM" in str(ending)
    np.savez(folder / "loaded.npz", **flat_weights(folder / "store"))
    run_trainer(release, scratch, scratch)
    np.savez(folder / "end.npz", **flat_weights(scratch / "store"))


# These are f1968cc's states on a mesh. Later releases keep theirs with `states.RUNS`.
MESH_STOP, MESH_END = 9, 16
MESH_GRADS = random_tree(SHAPES, MESH_END, 2, seed=3)
ROUNDS = {"every": 4, "top_k": 256, "axis_name": "dp"}


def as_in_0_2(overlap, outer_momentum=None):
    return (
        ROUNDS | states.as_in_0_2(ROUNDS["every"], overlap, outer_momentum) | {"overlap": overlap}
    )


STATIC = ("every", "top_k", "delay", "overlap", "decay", "outer_momentum", "outer_gain")
ON_A_MESH = {
    "mid_round": lambda: dx.local_demo(rate, weight_decay=0.1, **as_in_0_2(2)),
    "whole_round": lambda: dx.local_demo(rate, state_dtype="bfloat16", **as_in_0_2(4)),
    "injected": lambda: optax.inject_hyperparams(dx.local_demo, STATIC)(rate, **as_in_0_2(2)),
    "numpy": lambda: dx.local_demo(rate, **as_in_0_2(2, np.float32(0))),
    "diloco": lambda: dx.local_steps(
        optax.adam(rate), optax.sgd(0.7, momentum=0.5), every=4, overlap=1, axis_name="dp"
    ),
}


def mesh_loop(name):
    return Loop(ON_A_MESH[name](), make_mesh(dp=2, fsdp=2), {"b": jax.P(), "w": jax.P("fsdp")})


def keep_docs_code(source, folder):
    """Each page of the release in `source`, with nothing but its code and commands."""
    folder.mkdir(parents=True)
    for page in [source / "README.md", *sorted(source.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text)
        kept = [
            f"```{language}\n{code}```\n"
            for language, code in blocks
            if language in ("python", "sh") or re.search(r"(?m)^(python|demo-optax) ", code)
        ]
        if kept:
            (folder / page.name).write_text("\n".join(kept), encoding="utf-8")


def record(release):
    if not (release / "docs").exists():
        keep_docs_code(Path(dx.__file__).parents[1], release / "docs")
    for name in ("sites", "sites_kl_shampoo"):
        states.archive(release / name, functools.partial(keep_sites, name))
    states.archive(release / "data", keep_data)
    states.archive(release / "trainer", functools.partial(keep_trainer, release))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    record(Path(sys.argv[1]).resolve())
