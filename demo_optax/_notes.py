"""What the links of a chain say about each leaf while `plan` traces their `init`."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from demo_optax import _trees

Notes = dict[_trees.Names, dict[str, Any]]

_NOTES: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)


@contextlib.contextmanager
def listen() -> Iterator[Notes]:
    notes: Notes = {}
    token = _NOTES.set(notes)
    try:
        yield notes
    finally:
        _NOTES.reset(token)


def add(tree: Any, facts: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """`facts` gives a dict for each leaf. It is only called if someone listens."""
    if (notes := _NOTES.get()) is not None:
        for (path, _), fact in zip(jax.tree.leaves_with_path(tree), facts(), strict=False):
            notes.setdefault(_trees.param_name(path), {}).update(fact)
