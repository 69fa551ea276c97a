"""What all sites of a run must agree on, as text, and naming where one differs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _trees
from demo_optax.exchange import _stored
from demo_optax.optimizers import _local_recipe
from demo_optax.rounds.equations import Recipe
from demo_optax.sites._lines import SAMPLED_STEPS
from demo_optax.sites._records import Leaf, Run, printable

_MOST_NAMED = 3


def describe(
    recipe: Recipe, shared: optax.Params, payload_bytes: int, has_length: bool
) -> dict[str, str]:
    """In a run that has a length, a schedule matters only until then, and is compared by itself."""
    found: dict[str, object] = dict(_shapes_of(shared))
    found |= {"every": recipe.timing.every, "delay": recipe.timing.delay}
    found |= {"overlap": recipe.timing.overlap} if recipe.timing.lands_in_mid_round else {}
    found |= {"lookahead": recipe.lookahead, "decay": recipe.decay}
    for name, value in (recipe.settings or _behaviour(recipe, shared)).items():
        if callable(value) and not has_length:
            samples = zip(SAMPLED_STEPS, (value(step) for step in SAMPLED_STEPS), strict=True)
            found |= {f"{name} at step {step}": sample for step, sample in samples}
        else:
            found[name] = value
    if not recipe.settings:
        name, fields = _stored.in_a_store(recipe.exchange)
        found |= {f"exchange.{field}": value for field, value in fields.items()}
        found["exchange"] = name
    found["a payload's bytes"] = payload_bytes
    return {printable(name): _text(value) for name, value in found.items()}


def _shapes_of(params: optax.Params) -> dict[str, str]:
    return {
        printable(f"the shape of {'/'.join(('params', *_trees.param_name(path)))}"): str(
            jnp.shape(leaf)
        )
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def has_the_shapes(run: Run, params: optax.Params) -> bool:
    theirs = [pair for pair in run.settings.items() if pair[0].startswith("the shape of params")]
    return list(_shapes_of(params).items()) == theirs


def shapes(tree: str, leaves: list[Leaf]) -> dict[str, str]:
    paths = ("/".join((tree, *map(str, leaf.path))) for leaf in leaves)
    pairs = zip(paths, leaves, strict=True)
    return {printable(f"the shape of {path}"): str(leaf.shape) for path, leaf in pairs}


def notes(recipe: Recipe, shared: optax.Params) -> dict[str, str]:
    """What sites may differ in, since it shapes only their own steps."""
    if blueprint := _local_recipe.of(recipe):
        found = {"state_dtype": np.dtype(blueprint.state_dtype).name}
        rules = "".join(kind.part.rule[0] for kind in blueprint.kinds)
        return found | {"fast_muon": str(blueprint.fast_muon), "the rule of each leaf": rules}
    try:
        sizes = toy_sizes(recipe.inner, shared, 3, 1).tolist()
    except (TypeError, ValueError):  # It needs arguments that only the trainer has.
        return {}
    return {f"the size of inner's update {i} on a toy": _text(x) for i, x in enumerate(sizes)}


def toy_sizes(
    tx: optax.GradientTransformationExtraArgs, shared: optax.Params, calls: int, stride: int
) -> jax.Array:
    """An optax transformation has no settings to read, so it takes some steps on a toy."""

    @jax.jit
    def sizes() -> jax.Array:
        toy = jax.tree.map(lambda x: jnp.ones([min(2, n) for n in x.shape], jnp.float32), shared)

        def step(state: optax.OptState, number: jax.Array) -> tuple[optax.OptState, jax.Array]:
            updates, state = tx.update(toy, state, toy, run_step=number * stride)
            return state, optax.tree.norm(updates)

        return jax.lax.scan(step, tx.init(toy), jnp.arange(calls))[1]

    return sizes()


def _behaviour(recipe: Recipe, shared: optax.Params) -> dict[str, float]:
    sizes = toy_sizes(recipe.outer, shared, 3, recipe.timing.every).tolist()
    return {f"the size of outer's update {i} on a toy": x for i, x in enumerate(sizes)}


def _text(value: object) -> str:
    if isinstance(value, type):
        return np.dtype(value).name
    if isinstance(value, float | np.floating | jax.Array):
        return f"{float(value):.7g}"
    return "a function" if callable(value) else printable(str(value))


def _same(ours: str | None, theirs: str | None) -> bool:
    if ours == theirs or ours is None or theirs is None or (ours + theirs).isdecimal():
        return ours == theirs
    try:
        # Other hardware may round a schedule differently.
        return math.isclose(float(ours), float(theirs), rel_tol=1e-5, abs_tol=1e-9)
    except ValueError:
        return False


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """In words, or nothing."""
    differing = [name for name in ours | theirs if not _same(ours.get(name), theirs.get(name))]
    named = [
        f"{name} is {ours.get(name, 'absent')} here and {theirs.get(name, 'absent')} there"
        for name in differing[:_MOST_NAMED]
    ]
    if not named and list(ours) != list(theirs):
        return "the parameters are in another order here"
    unnamed = len(differing) - _MOST_NAMED
    return "; ".join(named) + (f", and {unnamed} more" if unnamed > 0 else "")


def refuse(difference: str) -> None:
    if difference:
        raise ValueError(
            f"The store holds a run of another model or other settings: {difference}. Use that "
            "run's, or another store."
        )
