"""A run's weights as one safetensors file."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import safetensors.numpy

from demo_optax._base import _host
from demo_optax.sites import _description, _history
from demo_optax.sites._load import Onlooker
from demo_optax.sites._objects import Location


def export(store: Location, out: Path, step: int | None, dtype: str) -> int:
    """Returns the step of the weights. A tensor's name is its path, with dots between."""
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"{out} must be a file in a folder that exists.")
    onlooker = Onlooker(store, None, None)
    run = onlooker.run
    names = [".".join(map(str, leaf.path)) or "params" for leaf in run.leaves]
    names += [".".join(map(str, ["averaged", *leaf.path])) for leaf in run.averaged]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"Two leaves would be named {twice[0]!r}. Save what load gives instead.")
    onlooker.start(None if step is None else onlooker.milestone(step))
    averaged = onlooker.averaged(_description.shapes_of(run.averaged))
    tensors = {}
    for name, leaf in zip(
        names, jax.tree.leaves((onlooker.reader.shared.weights, averaged)), strict=True
    ):
        tensors[name] = _host.fetch(leaf).astype(jnp.dtype(dtype))
        leaf.delete()
    reached = _history.step_after(run, onlooker.landed())
    partial = out.with_name(f"{out.name}.partial")
    safetensors.numpy.save_file(tensors, partial, metadata={"step": str(reached)})
    partial.replace(out)
    return reached
