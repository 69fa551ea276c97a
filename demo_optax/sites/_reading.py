"""A run keeps the reading of its model that it began with, whatever a later release would read."""

import dataclasses
import re

import jax
import optax

from demo_optax._base import _trees
from demo_optax._layout._labels import Labels
from demo_optax.compression.matrices import View
from demo_optax.optimizers import _architecture, _local_recipe
from demo_optax.optimizers._architecture import Part
from demo_optax.optimizers._local_recipe import Kind
from demo_optax.optimizers.local_steps import RecipeFor
from demo_optax.rounds.equations import Recipe
from demo_optax.sites import _settings
from demo_optax.sites._records import Leaf, Run


def part_of(leaf: Leaf) -> Part:
    return Part(View.of(len(leaf.shape), leaf.rows, leaf.columns), leaf.rule)


def _recorded(run: Run, params: optax.Params) -> list[Part] | None:
    """None if the run has another model or no `local_demo`, which a site's first sync reports."""
    views = run.settings.get("muon_weight_dimension_numbers")
    if views is None or not _settings.has_the_shapes(run, params):
        return None
    if run.format > 1:
        return list(map(part_of, run.leaves))
    parts, sides = [], re.findall(r"\(([\d, ]*)\)\(([\d, ]*)\)", views)
    for (path, leaf), both in zip(jax.tree.leaves_with_path(params), sides, strict=True):
        rows, columns = ([int(a) for a in re.findall(r"\d+", side)] for side in both)
        view, name = View.of(leaf.ndim, rows, columns), _trees.param_name(path)
        parts.append(Part(view, _architecture.first_rule(name, leaf.shape, view)))
    return parts


def as_recorded(recipe_for: RecipeFor, run: Run | None) -> RecipeFor:
    """What the user has set by hand stays, to be compared with the run's."""

    def recipe(params: optax.Params, labels: Labels = ()) -> Recipe:
        found = recipe_for(params, labels)
        if not (run and (own := _local_recipe.of(found)) and (parts := _recorded(run, params))):
            return found

        def adopted(kind: Kind, part: Part) -> Kind:
            if not own.by_hand:
                return kind._replace(part=part)
            if kind.part.rule == "muon":
                return kind
            return kind._replace(part=Part(part.view, "rows" if part.view.rows else "plain"))

        return dataclasses.replace(own, kinds=tuple(map(adopted, own.kinds, parts))).recipe()

    return recipe
