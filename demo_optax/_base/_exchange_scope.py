"""A named scope that tells an optimizer's own collectives from the others in a compiled step."""

import contextlib
import hashlib
from typing import NamedTuple

import jax

PREFIX = "dx_exchange_"


class Workers(NamedTuple):
    """The sizes of a mesh's axes, and which of them are the worker axes."""

    mesh: tuple[tuple[str, int], ...]
    axes: tuple[str, ...]


# What each scope that this process has traced stands for, by its name.
TRACED: dict[str, Workers] = {}


def around(worker_axes: tuple[str, ...]) -> contextlib.AbstractContextManager[object]:
    """Returns the scope for workers on manual axes of the current mesh, and otherwise none."""
    mesh = jax.sharding.get_abstract_mesh()
    if not worker_axes or not set(worker_axes) <= set(mesh.manual_axes):
        return contextlib.nullcontext()
    workers = Workers(tuple(mesh.shape.items()), worker_axes)
    # The name is the same in every process, since a program may come from the compilation cache.
    name = PREFIX + hashlib.sha256(repr(workers).encode()).hexdigest()[:8]
    TRACED[name] = workers
    return jax.named_scope(name)
