"""What all sites of a run must agree on, as text, and naming where one differs."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _trees
from demo_optax._layout._labels import Labels
from demo_optax.exchange import _stored
from demo_optax.rounds.equations import Recipe
from demo_optax.sites import _format, _tx

_SAMPLED_STEPS = np.array([0, *(2**i for i in range(31))], np.int32)
_MOST_NAMED = 3


def describe(recipe: Recipe, shared: optax.Params) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(shared)
    found: dict[str, object] = {
        f"the shape of {'/'.join(('params', *_trees.param_name(path)))}": leaf.shape
        for path, leaf in leaves
    }
    found |= {"every": recipe.timing.every, "delay": recipe.timing.delay}
    found |= {"lookahead": recipe.lookahead, "decay": recipe.decay}
    for name, value in (recipe.settings or _behaviour(recipe, shared)).items():
        if callable(value):
            samples = zip(_SAMPLED_STEPS, (value(step) for step in _SAMPLED_STEPS), strict=True)
            found |= {f"{name} at step {step}": sample for step, sample in samples}
        else:
            found[name] = value
    if not recipe.settings:
        name, fields = _stored.in_a_store(recipe.exchange)
        found |= {f"exchange.{field}": value for field, value in fields.items()}
        found["exchange"] = name
    found["a payload's bytes"] = _tx.payload_bytes(recipe, shared)
    return {_printable(name): _text(value) for name, value in found.items()}


def labels(run: _format.Run, params: optax.Params) -> Labels:
    """The axes that the run's founder read as layers, perhaps from metadata that `params` lack."""
    views = run.settings.get("muon_weight_dimension_numbers", "")
    matrices = re.findall(r"\([\d, ]*\)\([\d, ]*\)", views)
    found = []
    for (path, leaf), matrix in zip(jax.tree.leaves_with_path(params), matrices, strict=False):
        within = set(map(int, re.findall(r"\d+", matrix)))
        found.append((_trees.param_name(path), tuple(sorted(set(range(leaf.ndim)) - within))))
    return tuple(found)


def _behaviour(recipe: Recipe, shared: optax.Params) -> dict[str, float]:
    """An optax transformation has no settings to read, so `outer` takes a few steps on a toy."""

    @jax.jit
    def sizes() -> jax.Array:
        toy = jax.tree.map(lambda x: jnp.ones([min(2, n) for n in x.shape], jnp.float32), shared)

        def step(state: optax.OptState, number: jax.Array) -> tuple[optax.OptState, jax.Array]:
            now = number * recipe.timing.every
            updates, state = recipe.outer.update(toy, state, toy, run_step=now)
            return state, optax.tree.norm(updates)

        return jax.lax.scan(step, recipe.outer.init(toy), jnp.arange(3))[1]

    return {f"the size of outer's update {i} on a toy": x for i, x in enumerate(sizes().tolist())}


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _text(value: object) -> str:
    if isinstance(value, type):
        return np.dtype(value).name
    if isinstance(value, float | np.floating | jax.Array):
        return f"{float(value):.7g}"
    return "a function" if callable(value) else _printable(str(value))


def _same(ours: str | None, theirs: str | None) -> bool:
    if ours == theirs or ours is None or theirs is None or (ours + theirs).isdecimal():
        return ours == theirs
    try:
        # Other hardware may round a schedule differently.
        return math.isclose(float(ours), float(theirs), rel_tol=1e-5, abs_tol=1e-9)
    except ValueError:
        return False


def differences(ours: dict[str, str], run: _format.Run) -> list[str]:
    theirs = run.settings
    return [name for name in ours | theirs if not _same(ours.get(name), theirs.get(name))]


def compare(ours: dict[str, str], run: _format.Run) -> None:
    theirs, differing = run.settings, differences(ours, run)
    named = [
        f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} there"
        for name in differing[:_MOST_NAMED]
    ]
    if not named and list(ours) != list(theirs):
        named = ["the parameters are in another order here"]
    if named:
        unnamed = len(differing) - _MOST_NAMED
        more = f", and {unnamed} more" if unnamed > 0 else ""
        raise ValueError(
            f"The store holds a run of another model or other settings: {'; '.join(named)}{more}. "
            "Use that run's, or another store."
        )
