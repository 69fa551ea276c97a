"""What all sites of a run must agree on, as text, and naming where one differs."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax import _trees
from demo_optax.optimizers.local_steps import Recipe
from demo_optax.sites import _format, _tx

_SAMPLED_STEPS = np.array([0, *(2**i for i in range(31))], np.int32)
_MOST_NAMED = 3


def describe(recipe: Recipe, shared: optax.Params) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(shared)
    found: dict[str, Any] = {
        f"the shape of {'/'.join(('params', *_trees.param_name(path)))}": leaf.shape
        for path, leaf in leaves
    }
    found |= {name: getattr(recipe, name) for name in ("every", "delay", "lookahead", "decay")}
    for name, value in (recipe.settings or _behaviour(recipe, shared)).items():
        if callable(value):
            samples = zip(_SAMPLED_STEPS, (value(step) for step in _SAMPLED_STEPS), strict=True)
            found |= {f"{name} at step {step}": sample for step, sample in samples}
        else:
            found[name] = value
    exchange = recipe.exchange
    if not recipe.settings:
        fields: Any = dataclasses.fields(exchange) if dataclasses.is_dataclass(exchange) else ()
        found |= {f"exchange.{f.name}": getattr(exchange, f.name) for f in fields}
        found["exchange"] = type(exchange).__name__
    found["a payload's bytes"] = _tx.payload_bytes(_tx.payload_shapes(recipe, shared))
    return {_printable(name): _text(value) for name, value in found.items()}


def _behaviour(recipe: Recipe, shared: optax.Params) -> dict[str, Any]:
    """An optax transformation has no settings to read, so `outer` takes a few steps on a toy."""

    @jax.jit
    def sizes() -> jax.Array:
        toy = jax.tree.map(lambda x: jnp.ones([min(2, n) for n in x.shape], jnp.float32), shared)

        def step(state: Any, number: jax.Array) -> Any:
            updates, state = recipe.outer.update(toy, state, toy, run_step=number * recipe.every)
            return state, optax.tree.norm(updates)

        return jax.lax.scan(step, recipe.outer.init(toy), jnp.arange(3))[1]

    return {f"the size of outer's update {i} on a toy": x for i, x in enumerate(sizes().tolist())}


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _text(value: Any) -> str:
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


def compare(ours: dict[str, str], run: _format.Run) -> None:
    theirs = run.settings
    differing = [name for name in ours | theirs if not _same(ours.get(name), theirs.get(name))]
    named = [
        f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} there"
        for name in differing[:_MOST_NAMED]
    ]
    if not named and list(ours) != list(theirs):
        named = ["the parameters are in another order here"]
    if named:
        more = f", and {len(differing) - _MOST_NAMED} more" * (len(differing) > _MOST_NAMED)
        raise ValueError(
            f"The store holds a run of another model or other settings: {'; '.join(named)}{more}. "
            "Use that run's, or another store."
        )
