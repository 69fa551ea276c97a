"""Joining a run, and keeping a trainer's parameters and state in step with it."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _checks, _host, _trees
from demo_optax._base._types import Leaves
from demo_optax._layout import _labels
from demo_optax.rounds import equations
from demo_optax.rounds.equations import Own, Shared
from demo_optax.sites import _format, _learner, _parts, _runner, _settings, _store, _tx
from demo_optax.sites._counter import Counter, Place
from demo_optax.sites._ledger import Ledger, Terms
from demo_optax.sites._member import Member
from demo_optax.sites._presence import Lease
from demo_optax.sites._store import Location
from demo_optax.sites._tx import SiteState

# How long a site that is failing, or has nothing left to upload, tries to say that it leaves.
_FAREWELL_SECONDS = 2.0


def _find(opt_state: optax.OptState) -> tuple[SiteState, SiteState]:
    """The site's state as the trainer holds it, and with plain arrays."""
    found = [node for _, node in _trees.find(opt_state, lambda x: isinstance(x, SiteState))]
    if len(found) != 1:
        raise ValueError(
            f"opt_state holds {len(found)} states of site.tx, and must hold one. Create it with "
            "site.tx.init(params), or with the init of a chain that has site.tx in it once."
        )
    # nnx.Optimizer wraps every array.
    plain = found[0] if jax.tree_util.all_leaves([found[0].run]) else _trees.unwrap(found[0])
    if isinstance(plain.run, jax.core.Tracer):
        raise ValueError("opt_state is traced, but a site waits for others. Call it outside jit.")
    return found[0], plain


def own_weights(dtypes: list[_trees.Static], own: Own, shared: Shared) -> Leaves:
    leaves = jax.tree.leaves(equations.own_weights(own, shared))
    return [x.astype(dtype) for x, dtype in zip(leaves, _trees.reveal(dtypes), strict=True)]


class Site:
    """One job's place in a run. `join` makes it.

    Attributes:
        tx: The site's optimizer, a pure optax transformation. Its updates move the trainer's
            parameters, which are this site's own weights. It may stand in chains and wrappers.
        name: The site's name.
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
    ) -> None:
        _checks.choice("donate", donate, (False, True))
        _checks.size("quorum", quorum)
        _checks.number("quorum", quorum, 1, _format.MOST_SITES, "[]")
        _checks.number("grace", grace, 0, ends="()")
        if not _format.is_name(name):
            raise ValueError(
                f"name must be printable text of 1 to {_format.LONGEST_NAME} bytes, got {name!r}."
            )
        self._recipe_for = _tx.recipe_of(tx)
        self._splits: _tx.Splits = {}
        self.tx, self.name = _tx.site_tx(self._recipe_for, self._splits), name
        self._quorum, self._grace, self._keep_pace = quorum, grace, keep_pace
        self._runtime, self._closed = _store.Runtime(), False
        self._lease: Lease | None = None
        self._member: Member | None = None
        self._counter, self._donate = Counter(), donate

        def claim() -> None:
            objects = _store.Store(_store.connect(store, create=True), self._runtime)
            self._lease = Lease(objects, self.name, grace)

        _host.lead(claim)

    @property
    def step(self) -> int:
        """The run's step at the last `sync`, which schedules follow. It waits for the device.

        It jumps when the site catches up, or ends a round early.
        """
        place = self._counter.latest()
        return self._terms.timing.step(place.round, place.steps) if place else 0

    @property
    def members(self) -> dict[str, int]:
        """The local steps of each site that counted in the last round that this one has seen."""
        last = self._member and self._member.last
        return {entry.name: entry.steps for entry in last.entries} if last else {}

    @property
    def drift(self) -> float:
        """How far the shared weights were from any other site's in that round, over their norm.

        It is estimated from two projections, and is 0 on equal hardware.
        """
        return self._member.drift if self._member else 0.0

    @property
    def uploaded(self) -> int:
        """The bytes that this process has written to the store, snapshots included."""
        return self._lease.store.uploaded if self._lease else 0

    @property
    def downloaded(self) -> int:
        """The bytes of the objects that it has read."""
        return self._lease.store.downloaded if self._lease else 0

    def sync(
        self, params: optax.Params, opt_state: optax.OptState
    ) -> tuple[optax.Params, optax.OptState]:
        """Call it before the first step and after each, in every process of the site.

        The first call starts the run from these weights, or catches up with it, as does a call
        with a restored state. At the end of a round it exchanges. Otherwise it returns its
        arguments, and does not wait for the device.

        Args:
            params: The trainer's parameters. Leaves that `tx` does not cover stay as they are.
            opt_state: Any state that holds the state of `tx`.

        Returns:
            The parameters and the state to go on with, sharded as they were.
        """
        if self._closed:
            raise ValueError("This site has left its run. Call sync inside its `with` block.")
        held, state = _find(opt_state)
        before = self._counter.read
        place = self._counter.look(state, self._member.planned if self._member else 0)
        if place is None:
            return params, opt_state
        entering = before is None or (place.run, place.round) != (before.run, before.round)
        if self._member is None or entering or place.steps >= self._member.planned:
            with jax.set_mesh(None):
                params, state = self._work(params, opt_state, entering)
            fresh = _trees.refill(held, jax.tree.leaves(state))
            opt_state = jax.tree.map(
                lambda x: fresh if x is held else x, opt_state, is_leaf=lambda x: x is held
            )
            place = Place(*(int(_host.fetch(x)) for x in (state.run, state.round, state.steps)))
        self._counter.start_from(place)
        return params, opt_state

    def _work(
        self, params: optax.Params, opt_state: optax.OptState, entering: bool
    ) -> tuple[optax.Params, SiteState]:
        _, state = _find(opt_state)
        leaves = {_trees.param_name(p): x for p, x in jax.tree.leaves_with_path(params)}
        covered = {_trees.param_name(p): x for p, x in jax.tree.leaves_with_path(state.shared)}
        for name, shared in covered.items():
            if name not in leaves or jnp.shape(leaves[name]) != shared.shape:
                raise ValueError(
                    f"opt_state holds weights of shape {shared.shape} for {'/'.join(name)!r}, and "
                    "params does not. Pass the tree of parameters that the optimizer's init got."
                )
        state = jax.tree.map(jnp.asarray, state)
        member = self._member or self._start(state)
        self._splits.update(_tx.splits_of(state.shared))
        learner = _learner.JaxLearner(self._programs, state)
        if entering:
            compare = functools.partial(_settings.compare, self._settings)
            member.enter(learner, self._settings, compare)
        member.pace = self._counter.pace
        if learner.steps >= member.planned:
            member.finish_round(learner)
        state = learner.state()
        like = [jnp.asarray(leaves[name]) for name in covered]
        make = self._programs.runner.jitted(own_weights, like, donate=False)
        dtypes = _trees.hide([x.dtype for x in like])
        if self._donate:
            state = _learner.set_aside(state)
            _learner.use_up(like, keep=(state, opt_state))
        own, shared = _tx.views(state)
        weights = make(dtypes, own._replace(inner=None), shared._replace(outer=None))
        leaves.update(zip(covered, weights, strict=True))
        # The clock of the next step starts when this work is done.
        return jax.block_until_ready((_trees.refill(params, leaves.values()), state))

    def _start(self, state: SiteState) -> Member:
        recipe, lease = self._recipe_for(state.shared, _labels.find(state.inner)), self._lease
        layout, shared = _tx.whole_tensors(state.shared), _tx.views(state)[1]
        self._programs = programs = _parts.choose(recipe, layout, _runner.Runner(), self._donate)
        self._settings = _settings.describe(recipe, state.shared)
        sizes = (
            _format.HEADER_BYTES + _trees.size_in_bytes(programs.shapes),
            _trees.size_in_bytes(shared),
        )
        self._terms = terms = Terms(recipe.timing, *sizes, programs.norm)
        ledger = lease and Ledger(lease.store, lease.sender, terms, self._quorum, self._grace)
        self._member = Member(self.name, ledger, terms, self._keep_pace, _host.lead)
        return self._member

    def shared_params(self, opt_state: optax.OptState) -> optax.Params:
        """The weights that all sites share, in float32. Evaluate and keep these."""
        return jax.tree.map(jnp.copy, _find(opt_state)[1].shared)

    def close(self) -> None:
        """Leaves the run, so that no site waits for this one. Its last uploads get two graces."""
        self._leave(2 * self._grace)

    def _leave(self, seconds: float) -> None:
        if self._lease and not self._closed:
            if self._member and self._counter.read:
                self._member.leave(self._counter.read.round, max(seconds, _FAREWELL_SECONDS))
            self._runtime.wait([self._runtime.spawn(self._lease.release)], _FAREWELL_SECONDS)
        self._runtime.stop("This site has left its run.")
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave(0 if kind else 2 * self._grace)


def join(
    store: Location,
    tx: optax.GradientTransformation,
    *,
    name: str,
    quorum: int = 1,
    grace: float = 30.0,
    keep_pace: bool = True,
    donate: bool = False,
) -> Site:
    """Makes this job a site of the run in a store. Every process of the job calls it.

    Args:
        store: A folder, a URL that starts with `s3://`, `gs://` or `az://`, or an obstore store.
        tx: The result of `local_demo` or `local_steps`, with no `axis_name`. All sites give the
            same.
        name: This site's own name, of at most 64 bytes. After a crash, join under it again.
        quorum: The fewest sites with which this one will end a round.
        grace: The seconds that it waits for a site which was in the last round and is late.
        keep_pace: Whether a slow site takes fewer steps in a round, with a smaller weight, so that
            no one waits for it. Without that, a run with no faults does not depend on timing.
        donate: Whether `sync` may use up its arguments, as a step with `donate_argnums` does. It
            then holds no second copy, and keeps what only it reads in the host's memory.

    Returns:
        A `Site`, which leaves the run at the end of a `with` block.

    Examples:
        >>> import tempfile, jax, jax.numpy as jnp, optax, demo_optax as dx
        >>> folder, params = tempfile.TemporaryDirectory(), jnp.ones((8, 8))
        >>> with dx.sites.join(folder.name, dx.local_demo(0.1), name="paris") as site:
        ...     params, opt_state = site.sync(params, site.tx.init(params))
        ...     while site.step < 8:
        ...         updates, opt_state = jax.jit(site.tx.update)(2 * params, opt_state, params)
        ...         params, opt_state = site.sync(optax.apply_updates(params, updates), opt_state)
        >>> site.members
        {'paris': 4}
    """
    return Site(
        store, tx, name=name, quorum=quorum, grace=grace, keep_pace=keep_pace, donate=donate
    )
