"""What a founder records of a run, and how a joiner is held against that."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _checks, _trees
from demo_optax._base._types import PyTree
from demo_optax.sites import (
    _amend,
    _check,
    _description,
    _format,
    _history,
    _records,
    _settings,
    _snapshots,
)
from demo_optax.sites._parts import Programs
from demo_optax.sites._records import Course, Run, Snapshot
from demo_optax.sites._runtime import log
from demo_optax.sites._schedules import Schedules

MOST_FILES, MOST_FILE_BYTES, _LONGEST_FILE_NAME = 256, 2**27, 255
_SAME_WEIGHTS = 1e-4


@dataclasses.dataclass(frozen=True)
class Charter:
    """The arguments of `join` that belong to the run. With None, a site adopts the run's."""

    steps: int | None
    keep_every: int | None
    guard: bool | None
    files: Mapping[str, bytes]

    def __post_init__(self) -> None:
        _amend.check_steps("steps", self.steps)
        _amend.check_steps("keep_every", self.keep_every)
        _checks.choice("guard", self.guard, (None, False, True))
        if not isinstance(self.files, Mapping):
            raise ValueError(f"files must be a dict from names to bytes, got {type(self.files)}.")
        for name, data in self.files.items():
            is_name = isinstance(name, str) and name.isprintable()
            if not (is_name and 0 < len(name) <= _LONGEST_FILE_NAME and isinstance(data, bytes)):
                raise ValueError(
                    f"files[{name!r:.80}] must be bytes, under a printable name of at most "
                    f"{_LONGEST_FILE_NAME} characters. Use Path.read_bytes or str.encode."
                )
        if len(self.files) > MOST_FILES or sum(map(len, self.files.values())) > MOST_FILE_BYTES:
            raise ValueError(
                f"files may hold {MOST_FILES} files of {MOST_FILE_BYTES:,} bytes in all. They are "
                "for a configuration and a tokenizer, not for data."
            )

    def refuse_other(self, run: Run, course: Course) -> None:
        theirs = {
            "steps": (course.steps, run.steps),
            "keep_every": (run.keep_every,),
            "guard": (run.guard,),
        }
        for name, accepted in theirs.items() if run.format > 1 else ():
            if (ours := getattr(self, name)) is not None and ours not in accepted:
                there = accepted[0] if name == "guard" else accepted[0] or None
                raise ValueError(
                    f"{name} belongs to the run, and is {ours} here and {there} there. Leave it "
                    "out to adopt the run's."
                )


class Candidate:
    """A site at its first `sync`. `params` may have leaves that its optimizer does not cover."""

    def __init__(
        self, programs: Programs, params: optax.Params, shared: optax.Params, averaged: PyTree
    ) -> None:
        self.programs, self.recipe = programs, programs.recipe
        self.schedules = Schedules(self.recipe, shared)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shared)
        self._averaged = _description.leaves_of(averaged)
        self._notes = _settings.notes(self.recipe, self._shapes)
        covered = {_trees.param_name(path) for path, _ in jax.tree.leaves_with_path(shared)}
        frozen = {
            _records.printable("/".join(("params", *_trees.param_name(path)))): jnp.asarray(leaf)
            for path, leaf in jax.tree.leaves_with_path(params)
            if _trees.param_name(path) not in covered and _is_real(leaf)
        }
        checks = zip(frozen, _check.of_each([*frozen.values()], programs.runner), strict=True)
        self._frozen = {name: x for name, x in checks if all(map(math.isfinite, x))}

    def _settings(self, has_length: bool) -> dict[str, str]:
        found = _settings.describe(
            self.recipe, self._shapes, self.programs[0].payload_bytes, has_length
        )
        return found | _settings.shapes("averaged", self._averaged)

    def draft(self, name: str, charter: Charter, shared_bytes: int) -> Run:
        """It lacks its id and its weights."""
        return Run(
            format=_format.VERSION,
            id=0,
            every=int(self.recipe.timing.every),
            settings=self._settings(bool(charter.steps)),
            start=Snapshot([]),
            founder=name,
            steps=int(charter.steps or 0),
            keep_every=int(charter.keep_every or 0),
            guard=bool(charter.guard),
            leaves=_description.leaves_of(self._shapes, self.recipe),
            local_demo=_description.arguments_of(self.recipe),
            curves=self.schedules.curves(charter.steps or 0),
            notes=self._notes,
            frozen=self._frozen,
            averaged=self._averaged,
            shared_bytes=shared_bytes,
        )

    def admit(self, run: Run, charter: Charter, store: str) -> None:
        """Refuses what would change the shared weights, and warns of the rest."""
        if run.format == 1 and self._averaged:
            raise ValueError(f"The store {store} cannot average state. {_history.FORMAT_1_LIMITS}")
        _settings.refuse(_settings.differences(self._settings(bool(run.steps)), run.settings))
        if run.format == 1:
            asks = charter.steps or charter.keep_every or charter.guard or charter.files
            (log.warning if asks else log.info)(
                "The store %s is old. %s", store, _history.FORMAT_1_LIMITS
            )
            return
        if difference := _settings.differences(self._notes, run.notes):
            log.warning(
                "This site steps unlike the run's founder: %s. It may be meant.", difference
            )
        for name in [name for name in self._frozen if name in run.frozen]:
            if (
                math.dist(self._frozen[name], run.frozen[name])
                > _SAME_WEIGHTS * run.frozen[name][0]
            ):
                log.warning(
                    "%s is not shared, and differs from the founder's. If it is frozen, the sites "
                    "are training on different models: load the founder's.",
                    name,
                )
                break
        for name, file in _snapshots.file_records(charter.files).items():
            if run.files.get(name) != file:
                log.warning("files[%r] is not the run's, which describe gives.", name)


def _is_real(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and any(jnp.issubdtype(dtype, x) for x in (jnp.floating, jnp.integer))
