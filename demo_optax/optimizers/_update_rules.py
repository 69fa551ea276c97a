"""What each of DeMo's update rules does before and after the exchange."""

import itertools
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from demo_optax import _checks, _notes, _trees
from demo_optax.compression import matrices
from demo_optax.optimizers import _architecture, _muon

MUON_BETA = 0.8
_WITH_MUON = ("muon", "local_muon")


def make(
    update_rule: str, muon_dimensions: Any, muon_beta: jax.typing.ArrayLike
) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    """The links before and after the exchange. The sign rule is applied while decoding."""
    _checks.choice("update_rule", update_rule, ("sign", "sgd", *_WITH_MUON))
    _checks.number("muon_beta", muon_beta, 0, 1, "[)")
    if muon_dimensions is not None and update_rule not in _WITH_MUON:
        raise ValueError(
            f"muon_weight_dimension_numbers has no effect with update_rule={update_rule!r}. "
            "Remove it, or pass update_rule='muon' or 'local_muon'."
        )
    local, with_muon = update_rule == "local_muon", update_rule in _WITH_MUON
    # inject_hyperparams passes arrays, the default among them, and traces them in `update`.
    known = not isinstance(muon_beta, jax.core.Tracer)
    if not local and known and abs(float(muon_beta) - MUON_BETA) > 1e-3:  # type: ignore[arg-type]
        warnings.warn(
            f"muon_beta has no effect with update_rule={update_rule!r}. Remove it, or pass "
            "update_rule='local_muon'.",
            stacklevel=3,
        )

    if _architecture.is_auto(muon_dimensions):
        muon_dimensions = _architecture.Reader().dimension_numbers

    def on_matrices(x: jax.Array, view: matrices.View) -> jax.Array:
        x = x.astype(jnp.float32)
        return _muon.unit_rms(x if local else matrices.orthogonalize(x, view), view)

    def finish(momenta: optax.Updates, _: Any) -> optax.Updates:
        views = _muon.views(momenta, muon_dimensions)
        leaves = zip(
            jax.tree.leaves(_muon.map_matrices(on_matrices, momenta, views)), views, strict=True
        )
        return _trees.refill(momenta, [x if view else jnp.sign(x) for x, view in leaves])

    def init(params: optax.Params) -> optax.EmptyState:
        if with_muon and muon_dimensions is None:
            _warn_of_misread_leaves(params)
        _notes.add(params, lambda: ({"rule": rule} for rule in rules(params)))
        return optax.EmptyState()

    def rules(params: optax.Params) -> Iterable[str]:
        if not with_muon:
            return itertools.repeat(update_rule)
        return (update_rule if view else "sign" for view in _muon.views(params, muon_dimensions))

    after = optax.stateless(finish) if with_muon else optax.identity()
    return (
        _local_muon(muon_dimensions, muon_beta) if local else optax.identity(),
        optax.GradientTransformation(init, after.update),
    )


def _warn_of_misread_leaves(params: optax.Params) -> None:
    parts = _architecture.Reader()(params)
    for (path, leaf), (view, _) in zip(jax.tree.leaves_with_path(params), parts, strict=True):
        shape = jnp.shape(leaf)
        if (len(shape) == 2) != bool(view.rows) and sum(n > 1 for n in shape) > 1:
            warnings.warn(
                f"By default Muon covers the leaves of rank 2, but params"
                f"{jax.tree_util.keystr(path)}, of shape {shape}, seems to hold "
                f"{'kernels' if view.rows else 'vectors'}. Pass "
                "muon_weight_dimension_numbers='auto', or a tree of your own.",
                stacklevel=2,
            )
            return


def _local_muon(dimensions: Any, beta: jax.typing.ArrayLike) -> optax.GradientTransformation:
    """Muon's direction of a worker's own gradients. Other leaves pass through."""

    def for_tree(tree: Any) -> optax.GradientTransformation:
        views = _muon.views(tree, dimensions)
        mask = _trees.refill(tree, [view is not None for view in views])
        return optax.masked(_muon.scale_by_muon(beta, list(filter(None, views))), lambda _: mask)

    def init(params: optax.Params) -> optax.OptState:
        _checks.floating(params)
        return for_tree(params).init(params)

    def update(updates: optax.Updates, state: optax.OptState, params: Any = None) -> Any:
        return for_tree(updates).update(_trees.float32(updates), state)

    return optax.GradientTransformation(init, update)
