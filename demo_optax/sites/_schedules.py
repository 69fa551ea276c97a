"""A site's own schedules, and where they part from the run's."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax.optimizers import _local_recipe
from demo_optax.rounds.equations import Recipe
from demo_optax.sites import _lines, _settings
from demo_optax.sites._records import Line, Run

_STEPS_AT_ONCE = 2**13
_OUTER, _MOST_TOY_ROUNDS = "the size of outer's update on a toy", 2**17


class Parting(NamedTuple):
    name: str
    step: int
    difference: str


class Schedules:
    """`local_demo`'s rate and weight decay. Another recipe's are hidden in its `outer`."""

    def __init__(self, recipe: Recipe, shared: optax.Params) -> None:
        self._recipe, blueprint = recipe, _local_recipe.of(recipe)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shared)
        names = ("learning_rate", "weight_decay") if blueprint else ()
        given = {name: getattr(blueprint, name) for name in names}
        self._constants = {name: float(x) for name, x in given.items() if not callable(x)}
        varying = {name: x for name, x in given.items() if callable(x)}
        self._evaluate = jax.jit(
            jax.vmap(lambda step: {k: jnp.asarray(f(step), "float32") for k, f in varying.items()})
        )
        self._varies = bool(varying)
        self._block = functools.lru_cache(2)(self._block_at)
        self._samples = functools.cache(self._sample)

    def _at(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        if not self._varies:
            return {}
        blocks = np.pad(steps, (0, -len(steps) % _STEPS_AT_ONCE)).reshape(-1, _STEPS_AT_ONCE)
        found = [self._evaluate(block.astype(np.int32)) for block in blocks]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(steps)], *found)

    def _block_at(self, first: int) -> dict[str, np.ndarray]:
        return self._at(np.arange(first, first + _STEPS_AT_ONCE))

    def numbers(self, step: int) -> dict[str, float]:
        place = step % _STEPS_AT_ONCE
        values = self._block(step - place)
        return self._constants | {name: float(x[place]) for name, x in values.items()}

    def _sample(self, length: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        if self._constants or self._varies:
            steps = _lines.grid(length)
            return {name: (steps, values) for name, values in self._at(steps).items()}
        timing = self._recipe.timing
        if not (rounds := min(timing.rounds_to(length), _MOST_TOY_ROUNDS)):
            return {}
        sizes = _settings.toy_sizes(self._recipe.outer, self._shapes, rounds, timing.every)
        return {_OUTER: (np.arange(rounds) * timing.every, np.asarray(sizes))}

    def curves(self, length: int) -> dict[str, Line]:
        return {name: _lines.through(*x) for name, x in self._samples(length).items()}

    def partings(self, run: Run) -> list[Parting]:
        found = []
        for name, (steps, values) in self._samples(run.steps).items() if run.curves else ():
            line = run.curves.get(name)
            if line and (i := _lines.parting(line, steps, values)) is not None:
                step, theirs = int(steps[i]), _lines.at(line, steps[i])
                words = f"{name} at step {step} is {values[i]:.7g} here and {theirs:.7g} there"
                found.append(Parting(name, step, words))
        return found
