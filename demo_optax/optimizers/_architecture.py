"""Telling a model's kernels from its embeddings and vectors."""

import re
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from demo_optax import _trees
from demo_optax.compression.matrices import View
from demo_optax.optimizers import _muon

_EMBEDDING = re.compile(r"embed|^w[tp]e$", re.IGNORECASE)


class Part(NamedTuple):
    """A leaf's matrices or vectors, and what shapes their steps.

    "muon" orthogonalises each matrix, "rows" divides each row by the usual size of its gradient,
    and "plain" leaves the direction alone.
    """

    view: View
    rule: Literal["muon", "rows", "plain"]


def _guess(name: _trees.Names, shape: tuple[int, ...]) -> Part:
    if len(shape) < 2:
        return Part(View((), (), tuple(range(len(shape)))), "plain")
    # Orthogonalising evens out the rows of a short table, but cannot do so for a long one.
    long_table = any(map(_EMBEDDING.search, name)) and shape[-2] > 2 * shape[-1]
    return Part(View.of(len(shape), -2, -1), "rows" if long_table else "muon")


def read(params: Any, dimensions: Any) -> list[Part]:
    """Each leaf's part. `dimensions`, unless None, says which leaves are Muon's, and how."""
    leaves = jax.tree.leaves_with_path(params)
    guesses = [_guess(_trees.param_name(path), jnp.shape(leaf)) for path, leaf in leaves]
    if dimensions is None:
        return guesses
    return [
        Part(view, "muon") if view else Part(guess.view, "rows" if guess.view.rows else "plain")
        for view, guess in zip(_muon.views(params, dimensions), guesses, strict=True)
    ]
