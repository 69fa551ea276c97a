"""A run's weights, from its store alone."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _checks, _trees
from demo_optax._base._types import ArrayOrShape, PyTree
from demo_optax.rounds.equations import Shared
from demo_optax.sites import (
    _averaged,
    _description,
    _follower,
    _history,
    _reading,
    _rules,
    _settings,
    _snapshots,
    _tx,
)
from demo_optax.sites._follower import Follower
from demo_optax.sites._job import Job
from demo_optax.sites._learner import JaxReader
from demo_optax.sites._objects import Location
from demo_optax.sites._parts import Programs
from demo_optax.sites._payloads import Sealed
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._runtime import Runtime
from demo_optax.sites._store import Store

_SHORTEST_POLL, _LONGEST_POLL = 0.1, 30.0


def _in_float32(leaf: ArrayOrShape) -> jax.Array:
    """A copy. If it holds what a snapshot does, that part is not downloaded."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, jnp.float32, device=leaf.sharding)
    return jnp.array(leaf, jnp.float32)


class Onlooker:
    """A copy of what is shared that is no site."""

    def __init__(
        self, store: Location, tx: optax.GradientTransformation | None, params: optax.Params | None
    ) -> None:
        recipe_for = None if tx is None else _tx.recipe_of(tx)
        _checks.floating(params)
        self.store, self.lead = Store(store, Runtime()), Job().lead
        self.run = run = self.lead(lambda: _history.require_run(self.store))
        if tx is None or params is None:
            _history.require_format_2(self.store, run, "be loaded without tx and params")
        self._recipe_for = recipe_for or _tx.recipe_of(self._recorded_tx(run))
        self._like = _description.shapes_of(run.leaves) if params is None else params
        self.latest = self.lead(lambda: _history.latest(self.store, run))

    def _recorded_tx(self, run: Run) -> optax.GradientTransformation:
        if (tx := _description.tx_of(run)) is None:
            raise ValueError(
                f"The run in {self.store.label} uses local_steps, which a store cannot record. "
                "Give its tx."
            )
        return tx

    def _programs(self, weights: optax.Params) -> Programs:
        recipe = _reading.as_recorded(self._recipe_for, self.run)(weights)
        programs = Programs(recipe, _tx.whole_tensors(weights), donate=True)
        ours = _settings.describe(recipe, weights, programs[0].payload_bytes, bool(self.run.steps))
        ours |= _settings.shapes("averaged", self.run.averaged)
        _settings.refuse(_settings.differences(ours, self.run.settings))
        return programs

    def start(self, rounds: int | None) -> None:
        """After that many rounds, or else after all that have landed."""
        weights = jax.tree.map(_in_float32, self._like)
        programs = self._programs(weights)
        outer = jax.tree.map(jnp.array, programs.recipe.outer.init(weights))
        averaged = np.zeros(sum(math.prod(x.shape) for x in self.run.averaged), np.float32)
        with jax.set_mesh(None):
            shared = Shared(weights, outer, jnp.zeros((), jnp.int32))
        self.reader = JaxReader(programs, shared, averaged)
        terms = programs.terms(_trees.size_in_bytes((shared, averaged)), lambda step: {})
        self.follower = Follower(self.store, self.run, terms, self.lead)
        self.reach(rounds, reload=True)

    def reach(self, rounds: int | None, reload: bool) -> None:
        wanted = 0

        def target() -> int:
            nonlocal wanted
            self.latest = self.follower.latest(self.latest.round + 1)
            return (wanted := self.follower.landed_by(self.latest) if rounds is None else rounds)

        def land(sealed: Sealed) -> None:
            if sealed.manifest.round == wanted - 1:
                self._check(sealed)
            self.follower.land(self.reader, sealed)

        with jax.set_mesh(None):
            self.follower.reach(self.reader, target, reload, land, chases=False)

    def _check(self, sealed: Sealed) -> None:
        checks = _follower.checks_of(sealed)
        if checks and not _follower.agreeing(self.reader.check(), checks):
            raise ValueError(
                f"Replayed with this tx, the weights before round {sealed.manifest.round} are not "
                "those of its sites. Give the run's own tx, with the same schedules."
            )

    def milestone(self, step: int) -> int:
        """The rounds before it."""
        _checks.integer("step", step, 0)
        _history.require_format_2(self.store, self.run, "go back to a step")
        rounds, last = -(-int(step) // self.run.every), self.latest
        is_kept = not rounds or _rules.is_milestone(self.run, rounds)
        if rounds > last.round + 1 or not (is_kept or (last.last and rounds == last.round + 1)):
            found = self.lead(lambda: _snapshots.milestones_text(self.store, self.run))
            raise ValueError(f"step is {step:,}, and must be a milestone's: {found}.")
        return rounds

    def landed(self) -> Manifest:
        return self.follower.after(self.reader.applied)

    def averaged(self, like: PyTree) -> PyTree:
        return _averaged.unflatten(self.reader.averaged, jax.tree.map(_in_float32, like))


def load(
    store: Location,
    tx: optax.GradientTransformation | None = None,
    params: optax.Params | None = None,
    *,
    step: int | None = None,
    averaged: PyTree = None,
) -> optax.Params:
    """The run's shared weights, from its store alone. It only reads.

    Args:
        store: As for `join`.
        tx: The run's optimizer, with which the rounds since the last snapshot are replayed. A store
            of format 2 knows a `local_demo` by itself.
        params: Arrays or `jax.ShapeDtypeStruct`s, shaped and sharded as the result should be. By
            default the `shapes` of `describe`.
        step: That of a milestone. By default the latest weights.
        averaged: A tree like the one that the sites gave to `sync` under this name.

    Returns:
        A tree like `params`, in float32. With `averaged`, a pair of that and the sites' mean of it.
    """
    onlooker = Onlooker(store, tx, params)
    if averaged is not None:
        ours, theirs = _description.leaves_of(averaged), onlooker.run.averaged
        _settings.refuse(
            _settings.differences(*(_settings.shapes("averaged", x) for x in (ours, theirs)))
        )
    onlooker.start(None if step is None else onlooker.milestone(step))
    weights = onlooker.reader.shared.weights
    return weights if averaged is None else (weights, onlooker.averaged(averaged))


def follow(
    store: Location,
    tx: optax.GradientTransformation | None = None,
    params: optax.Params | None = None,
) -> Iterator[tuple[int, optax.Params]]:
    """The step and the shared weights, from the latest to the run's end. It only reads.

    Each item is the latest when it is asked for, so a slow reader skips steps. In a run with no
    `steps` it never ends. The arguments are those of `load`.
    """
    onlooker = Onlooker(store, tx, params)
    onlooker.store.anchor = "run.json"

    def items() -> Iterator[tuple[int, optax.Params]]:
        onlooker.start(None)
        while True:
            landed, weights = onlooker.landed(), onlooker.reader.shared.weights
            yield _history.step_after(onlooker.run, landed), jax.tree.map(jnp.copy, weights)
            if landed.last:
                return
            onlooker.reach(None, reload=False)
            while onlooker.reader.applied == landed.round + 1:
                pause = onlooker.latest.seconds / 8 or 1.0
                onlooker.store.runtime.sleep(min(max(_SHORTEST_POLL, pause), _LONGEST_POLL))
                onlooker.reach(None, reload=False)

    return items()
