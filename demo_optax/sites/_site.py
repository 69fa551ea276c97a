"""Joining a run, and keeping a trainer's parameters and state in step with it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from demo_optax._base import _checks, _trees
from demo_optax._base._types import PyTree
from demo_optax._layout import _labels
from demo_optax.sites import (
    _averaged,
    _format,
    _founding,
    _history,
    _reading,
    _settings,
    _trainer,
    _tx,
)
from demo_optax.sites._admission import Candidate, Charter
from demo_optax.sites._counter import Counter, Place
from demo_optax.sites._dealer import Dealer
from demo_optax.sites._job import Interrupted, Job
from demo_optax.sites._learner import JaxLearner
from demo_optax.sites._member import FROM_ANOTHER_RUN, Member, Wishes
from demo_optax.sites._meter import Meter
from demo_optax.sites._objects import Location
from demo_optax.sites._parts import Programs
from demo_optax.sites._presence import Lease
from demo_optax.sites._records import Offer, Run
from demo_optax.sites._runtime import Runtime, Stopped, log
from demo_optax.sites._schedules import Parting
from demo_optax.sites._store import Store

# How long a site that is failing, or has nothing left to upload, tries to say that it leaves.
_FAREWELL_SECONDS = 2.0
_MOST_EXAMPLES_A_TAKE = 2**24


class Site:
    """One job's place in a run. `join` makes it, and has the same arguments.

    Attributes:
        tx: The site's optimizer, a pure optax transformation. Its updates move the trainer's
            parameters, which are this site's own weights. It may stand in chains and wrappers.
        name: The site's name.
        averaged: What the last `sync` was given as `averaged`, or the mean if a round landed.
    """

    def __init__(
        self,
        store: Location,
        tx: optax.GradientTransformation,
        *,
        name: str,
        quorum: int,
        grace: float,
        keep_pace: bool,
        donate: bool = False,
        steps: int | None = None,
        keep_every: int | None = None,
        guard: bool | None = None,
        files: Mapping[str, bytes] | None = None,
        create: bool = True,
        catch_sigterm: bool = False,
    ) -> None:
        for flag, value in {
            "donate": donate,
            "create": create,
            "catch_sigterm": catch_sigterm,
        }.items():
            _checks.choice(flag, value, (False, True))
        _checks.size("quorum", quorum)
        _checks.number("quorum", quorum, 1, _format.MOST_SITES, "[]")
        _checks.number("grace", grace, 0, ends="()")
        if not _format.is_name(name):
            raise ValueError(
                f"name must be printable text of 1 to {_format.LONGEST_NAME} bytes, got {name!r}."
            )
        self._charter = Charter(steps, keep_every, guard, {} if files is None else files)
        self._wishes = Wishes(name, quorum, grace, keep_pace)
        recipe_for, self.name = _tx.recipe_of(tx), name
        self.averaged: PyTree = None
        self._runtime, self._job, self._closed = Runtime(), Job(), False
        self._counter, self._meter, self._donate, self._create = Counter(), Meter(), donate, create
        self._member: Member | None = None
        self._partings: list[Parting] = []
        self._warned_of_changes = False
        # Only the job's first process has these two.
        self._store: Store = None  # type: ignore[assignment]
        self._lease: Any = None
        try:
            if catch_sigterm:
                self._job.catch_sigterm()
            self._label, run = self._job.lead(lambda: self._claim(store))
        except BaseException:
            self._leave(0, finished=False)
            raise
        self._recipe_for = _reading.as_recorded(recipe_for, run)
        self._splits: _tx.Splits = {}
        self.tx = _tx.site_tx(self._recipe_for, self._splits)
        self._find = _trainer.Finder(self.tx.init)
        self._dealer = Dealer(self._store, name, self._job.lead)

    def _claim(self, location: Location) -> tuple[str, Run | None]:
        self._store = store = Store(location, self._runtime, self._create)
        if run := _history.read_run(store) if self._create else _history.require_run(store):
            self._charter.refuse_other(run, _history.latest(store, run).course)
        self._lease = Lease(store, self.name, self._wishes.grace)
        return store.label, run

    @property
    def running(self) -> bool:
        """Whether to take another step: the run has not ended, nor is this site `terminated`."""
        return not (self._closed or self.terminated or (self._member and self._member.ended))

    @property
    def terminated(self) -> bool:
        """Whether SIGTERM has come, with `catch_sigterm=True`."""
        return self._job.terminated

    @property
    def step(self) -> int:
        """The run's step at the last `sync`, which schedules follow. It waits for the device.

        It jumps when the site catches up, or ends a round early.
        """
        place, member = self._counter.latest(), self._member
        if not place or not member:
            return 0
        step = member.timing.step(place.round, place.steps)
        return min(step, member.length) if member.ended else step

    @property
    def members(self) -> dict[str, int]:
        """The local steps of each site that counted in the last round that this one has seen."""
        entries = self._member.last.entries if self._member else []
        return {entry.name: entry.steps for entry in entries if entry.share}

    @property
    def drift(self) -> float:
        """How far the shared weights were from any other site's in that round, over their norm.

        It is estimated from two projections, and is 0 on equal hardware.
        """
        return self._member.drift if self._member else 0.0

    @property
    def uploaded(self) -> int:
        """The bytes that this process has written to the store, snapshots included."""
        return self._store.uploaded if self._store else 0

    @property
    def downloaded(self) -> int:
        """The bytes of the objects that it has read."""
        return self._store.downloaded if self._store else 0

    def take(self, n: int) -> np.ndarray:
        """The indices of `n` examples that no other site gets. Every process of the site calls it.

        Over all sites they count up from 0, without end. So read `dataset[i % len(dataset)]`, or a
        dataset that repeats. After a crash, a site gets again only what did not reach the run.
        """
        self._check_open()
        _checks.size("n", n)
        _checks.number("n", n, 1, _MOST_EXAMPLES_A_TAKE, "[]")
        return self._dealer.take(int(n))

    def sync(
        self,
        params: optax.Params,
        opt_state: optax.OptState,
        *,
        tokens: jax.typing.ArrayLike | None = None,
        metrics: Mapping[str, jax.typing.ArrayLike] | None = None,
        examples: int | None = None,
        averaged: PyTree = None,
    ) -> tuple[optax.Params, optax.OptState]:
        """Call it before the first step and after each, in every process of the site.

        The first call starts the run from these weights, or catches up with it, as does a call
        with a restored state. When a round is sent or lands, it does that. Otherwise it returns its
        arguments, and does not wait for the device.

        Args:
            params: The trainer's parameters. Leaves that `tx` does not cover stay as they are.
            opt_state: Any state that holds the state of `tx`.
            tokens: The whole site's tokens since the last call. They are its weight in the round's
                mean. Without them, its steps are.
            metrics: Up to 16 numbers, such as `{"loss": loss}`. `status` shows each round's means.
            examples: How many of the examples from `take` were trained on since the last call. By
                default those of one `take`, which is right however far a loader fetches ahead.
            averaged: State that is not trained, such as BatchNorm's statistics, of up to 2²⁰
                numbers. Give it in every call, and go on with `site.averaged`.

        Returns:
            The parameters and the state to go on with, sharded as they were.
        """
        self._check_open()
        state, before = self._find(opt_state), self._counter.read
        if examples is not None:
            _checks.integer("examples", examples, 0)
        if before is not None:
            self._meter.add(tokens, metrics)
            self._dealer.trained(examples)
        self.averaged, member = averaged, self._member
        place = self._counter.look(state, member.due if member else 0)
        ending = self._job.must_end()
        if place is None:
            return params, opt_state
        restored = before is None or place[:2] != before[:2] or place.steps < before.steps
        if not ending and (member is None or restored or place.steps >= member.due):
            with jax.set_mesh(None):
                params, opt_state, place = self._work(params, opt_state, restored or not member)
        self._counter.start_from(place)
        return params, opt_state

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("This site has left its run. Call sync inside its `with` block.")

    def _work(
        self, params: optax.Params, opt_state: optax.OptState, entering: bool
    ) -> tuple[optax.Params, optax.OptState, Place]:
        state = jax.tree.map(jnp.asarray, self._find(opt_state))
        given = _trainer.covered(params, state)
        self._splits.update(_tx.splits_of(state.shared))
        if self._member is None:
            _averaged.check(self.averaged)
            recipe = self._recipe_for(state.shared, _labels.find(state.inner))
            self._programs = Programs(recipe, _tx.whole_tensors(state.shared), self._donate)
        self._own_averaged = self._flat_averaged()
        learner = JaxLearner(self._programs, state, self._own_averaged)
        try:
            self._member = member = self._member or self._start(params, learner)
            member.pacing.pace = self._counter.pace
            if entering:
                self._enter(member, learner)
            else:
                self._look_for_changes(given, learner)
            self._refuse_parted(member, learner)
            if learner.steps >= member.due:
                member.advance(learner)
        except Interrupted:
            if self._member:
                self._member.abandon(learner)
        if learner.has_mean:
            self.averaged = _averaged.unflatten(learner.averaged, self.averaged)
        place = Place(learner.run, learner.round, learner.steps)
        return *_trainer.put_back(params, opt_state, given, learner), place

    def _flat_averaged(self) -> np.ndarray:
        vector = _averaged.flatten(self.averaged)
        if self._member and vector.size != self._own_averaged.size:
            raise ValueError(
                f"averaged has {vector.size:,} numbers, and had {self._own_averaged.size:,} in the "
                "first sync. Give the same tree in every call."
            )
        return vector

    def _start(self, params: optax.Params, learner: JaxLearner) -> Member:
        lead, charter = self._job.lead_until_sigterm, self._charter
        candidate = Candidate(self._programs, params, learner.shared.weights, self.averaged)
        size = _trees.size_in_bytes((learner.shared, learner.averaged))
        run: Run | None = lead(lambda: _history.read_run(self._store))
        if run is None:
            if learner.run:
                raise ValueError(FROM_ANOTHER_RUN)
            draft = candidate.draft(self.name, charter, size)
            run = _founding.found(self._store, lead, learner, draft, charter.files)
        # Another site may have founded it since this one joined.
        charter.refuse_other(run, lead(lambda: _history.latest(self._store, run)).course)
        candidate.admit(run, charter, self._label)
        self._partings = candidate.schedules.partings(run)
        _settings.refuse("; ".join(x.difference for x in self._partings if x.step < run.steps))
        wishes = dataclasses.replace(self._wishes, steps=int(charter.steps or 0))
        terms = self._programs.terms(size, candidate.schedules.numbers)
        return Member(run, terms, wishes, self._lease, lead, self._report)

    def _enter(self, member: Member, learner: JaxLearner) -> None:
        fresh = not learner.run
        self._meter.clear()
        member.enter(learner)
        if fresh and member.follower.replaced:
            founder = member.run.founder or "another site"
            # A site that could have founded the run may have meant to.
            tell = log.warning if self._create and founder != self.name else log.info
            tell(
                "%s takes the weights of the run that %s founded, in place of its own.",
                self.name,
                founder,
            )

    def _report(self) -> Offer:
        tokens, metrics = self._meter.read()
        averaged = self._own_averaged.tobytes()
        return Offer(tokens=tokens, metrics=metrics, place=self._dealer.place, averaged=averaged)

    def _refuse_parted(self, member: Member, learner: JaxLearner) -> None:
        """Where the run's schedule has not been replaced, this site's must still be the same."""
        amended = member.landed.course.rate[0][0] if member.landed.course.rate else math.inf
        now = member.timing.step(learner.round, learner.steps)
        for name, step, difference in self._partings:
            if step < min(now, member.length) and not (name == "learning_rate" and amended < now):
                _settings.refuse(difference)

    def _look_for_changes(self, given: dict[_trees.Names, jax.Array], learner: JaxLearner) -> None:
        if not self._warned_of_changes and (name := _trainer.changed(given, learner)) is not None:
            self._warned_of_changes = True
            log.warning(
                "%s was changed after site.tx had updated it, and each step undoes that. A site "
                "shares only its optimizer's steps, so put the change into the loss, or into the "
                "inner optimizer of local_steps.",
                "/".join(("params", *name)),
            )

    def shared_params(self, opt_state: optax.OptState) -> optax.Params:
        """The weights that all sites share, in float32. Evaluate and keep these."""
        return jax.tree.map(jnp.copy, self._find(opt_state).shared)

    def close(self) -> None:
        """Leaves the run, so that no site waits for this one. Its last uploads get two graces."""
        self._leave(0 if self.terminated else 2 * self._wishes.grace, finished=not self.terminated)

    def _leave(self, seconds: float, finished: bool) -> None:
        try:
            if self._lease and not self._closed:
                if self._member and self._counter.read:
                    number = self._counter.read.round
                    self._member.leave(number, max(seconds, _FAREWELL_SECONDS), finished)
                self._runtime.finish([self._runtime.spawn(self._lease.release)], _FAREWELL_SECONDS)
        finally:
            self._runtime.stop(Stopped("This site has left its run."))
            self._job.release_sigterm()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            return self.close()
        if self._member:
            self._member.say(note=f"It ended with {kind.__name__}.")
        return self._leave(0, finished=False)


def join(
    store: Location,
    tx: optax.GradientTransformation,
    *,
    name: str,
    quorum: int = 1,
    grace: float = 30.0,
    keep_pace: bool = True,
    donate: bool = False,
    steps: int | None = None,
    keep_every: int | None = None,
    guard: bool | None = None,
    files: Mapping[str, bytes] | None = None,
    create: bool = True,
    catch_sigterm: bool = False,
) -> Site:
    """Makes this job a site of the run in a store. Every process of the job calls it.

    `steps`, `keep_every`, `guard` and `files` belong to the run, and are its founder's. A site that
    names none adopts them. One that names other values for the first three is refused.

    Args:
        store: A folder, a URL that starts with `s3://`, `gs://` or `az://`, or an obstore store. It
            may also be a function that makes one, which is called again when credentials expire.
        tx: The result of `local_demo` or `local_steps`, with no `axis_name`. All sites give the
            same.
        name: This site's own name, of at most 64 bytes. After a crash, join under it again.
        quorum: The fewest sites with which this one will end a round.
        grace: The seconds that it waits for a site which has been on time lately and is late.
        keep_pace: Whether a slow site takes fewer steps in a round, with a smaller weight, so that
            no one waits for it. Without that, a run with no faults does not depend on timing.
        donate: Whether `sync` may use up its arguments, as a step with `donate_argnums` does. It
            then holds no second copy, and keeps what only it reads in the host's memory.
        steps: The run's length, up to 10⁷. All sites then leave `while site.running` on the weights
            that `load` gives.
        keep_every: The steps between milestones, which are snapshots that are never deleted.
        guard: Whether a site whose payloads point away from the others' loses its weight until
            they no longer do. It is for runs whose sites draw on one mix of data.
        files: Up to 256 small files of 128 MiB in all, such as a tokenizer, for `describe` to give.
        create: Whether this site may found the run if the store holds none.
        catch_sigterm: Whether SIGTERM makes `site.running` false, and `sync` return at once, so
            that the loop can save and leave. A handler that was set before is still called.

    Returns:
        A `Site`, which leaves the run at the end of a `with` block.

    Examples:
        >>> import tempfile, jax, jax.numpy as jnp, optax, demo_optax as dx
        >>> folder, params = tempfile.TemporaryDirectory(), jnp.ones((8, 8))
        >>> with dx.sites.join(folder.name, dx.local_demo(0.1), name="paris", steps=8) as site:
        ...     params, opt_state = site.sync(params, site.tx.init(params))
        ...     while site.running:
        ...         updates, opt_state = jax.jit(site.tx.update)(2 * params, opt_state, params)
        ...         params, opt_state = site.sync(optax.apply_updates(params, updates), opt_state)
        >>> site.members
        {'paris': 4}
    """
    return Site(
        store,
        tx,
        name=name,
        quorum=quorum,
        grace=grace,
        keep_pace=keep_pace,
        donate=donate,
        steps=steps,
        keep_every=keep_every,
        guard=guard,
        files=files,
        create=create,
        catch_sigterm=catch_sigterm,
    )
