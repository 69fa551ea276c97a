"""What all sites of a run share: the model's files, and the record of its founder's flags."""

import dataclasses
import functools
import json
import math
from typing import Annotated, Any

import msgspec
import optax
from msgspec import Meta

import demo_optax as dx
from demo_optax.trainer import upgrade
from demo_optax.trainer.config import RunConfig, TrainConfig, flag
from demo_optax.trainer.model import architecture, hub, small

RECORD = "training.json"
FORMAT = 3
DEFAULTS = {"context": 2048, "held_out": 64, "top_k": 168}
FOR_PRETRAINED_WEIGHTS = {"embedding_gain": 0.2, "weight_decay": 0.0}
_PRETRAINED_RATE_AT_WIDTH_1 = 0.012
# From scratch: the rate at a width of 1, and the rate times the weight decay times the steps.
_RATE_AT_WIDTH_1 = 0.08
_TOTAL_DECAY = 0.7
_MOST_WEIGHT_DECAY = 0.1
# They shape only a site's own steps, and take least memory.
_LEAN: dict[str, Any] = {"state_dtype": "bfloat16", "fast_muon": True}

Positive = Annotated[int, Meta(ge=1)]


class SharedSource(msgspec.Struct, frozen=True):
    """A corpus by its index's digest. It has an address if `prepare` wrote it."""

    digest: str
    address: str | None
    weight: Annotated[float, Meta(ge=0)]


class Record(msgspec.Struct, frozen=True):
    """The founder's flags, with the defaults of its day.

    Attributes:
        shared: The sources that the run shares.
    """

    learning_rate: float
    embedding_gain: float
    weight_decay: float
    context: Positive
    held_out: Positive
    every: Positive
    overlap: int
    top_k: Positive
    steps: int | None = None
    keep_every: int | None = None
    format: int = FORMAT
    from_scratch: bool = False
    shared: list[SharedSource] = []


@dataclasses.dataclass(frozen=True)
class Run:
    """A run that a store holds, or that this site would found.

    Attributes:
        files: The model's configuration and tokenizer.
        store: The one that holds it, or None before it is founded.
        id: That store's name for it.
    """

    files: dict[str, bytes]
    record: Record
    store: str | None = None
    id: int | None = None

    @property
    def is_founded(self) -> bool:
        return self.store is not None

    @functools.cached_property
    def architecture(self) -> architecture.Architecture:
        return architecture.read(self.files["config.json"])

    def recipe(self, inner: str) -> optax.GradientTransformation:
        """The rate rises over a twentieth of the steps, and then falls on a line to 0.

        What this leaves out, a site takes from the run that it joins.
        """
        record = self.record
        steps = record.steps or 1
        rising = steps // 20
        up = optax.linear_schedule(0, record.learning_rate, rising)
        down = optax.linear_schedule(record.learning_rate, 0, steps - rising)
        return dx.local_demo(
            optax.join_schedules([up, down], [rising]),
            every=record.every,
            overlap=record.overlap,
            top_k=record.top_k,
            weight_decay=record.weight_decay,
            embedding_gain=record.embedding_gain,
            inner=inner,
            **_LEAN,
        )

    def founding_arguments(self, shared: list[SharedSource]) -> dict[str, Any]:
        """Those of `join`."""
        if self.is_founded:
            return {"create": False}
        record = msgspec.json.encode(msgspec.structs.replace(self.record, shared=shared))
        files = self.files | {RECORD: record}
        return {"steps": self.record.steps, "keep_every": self.record.keep_every, "files": files}


def in_store(store: str) -> Run:
    description = dx.sites.describe(store)
    files = dict(description.files)
    if not {RECORD, "config.json", "tokenizer.json"} <= files.keys():
        raise ValueError(
            f"The run in {store} was not founded by demo-optax train. Give another store, or "
            "export its weights with python -m demo_optax.sites export."
        )
    try:
        stored = msgspec.json.decode(files.pop(RECORD), type=dict)
        record = msgspec.convert(upgrade.record_fields(stored), Record)
    except msgspec.DecodeError:
        record = None
    if record is None or record.format > FORMAT:
        raise ValueError(f"The run in {store} was founded by a later demo-optax. Upgrade this one.")
    return Run(files, record, store, description.id)


def _given(flags: RunConfig) -> dict[str, Any]:
    given = {name: x for name, x in vars(flags).items() if x is not None and x is not False}
    return {name: x for name, x in given.items() if name not in ("model", "chat_template")}


def _refuse_other(flags: RunConfig, run: Run) -> None:
    fix = "Leave it out to take the run's, or start a new run with another --store or --out."
    files = hub.small_files(flags.model) if flags.model else run.files
    for name in ("config.json", "tokenizer.json"):
        # A tokenizer has megabytes, so it is parsed only if the bytes differ.
        if files[name] != run.files[name] and json.loads(files[name]) != json.loads(
            run.files[name]
        ):
            raise ValueError(f"The {name} of --model is not that of the run in {run.store}. {fix}")
    if flags.chat_template and hub.chat_template(flags.chat_template) != hub.template_in(run.files):
        raise ValueError(f"--chat-template is not that of the run in {run.store}. {fix}")
    for name, ours in _given(flags).items():
        if ours != (theirs := getattr(run.record, name)):
            raise ValueError(
                f"{flag(name)} is {ours} here, and {theirs} in the run in {run.store}. {fix}"
            )


def _steps_in_a_round(flags: RunConfig) -> int:
    """A round sends 4% of the coefficients, so a run needs about 32 to send what it learns."""
    shortest = max((flags.steps or math.inf) / 32, flags.overlap or 0)
    return next((every for every in (4, 8) if every >= shortest), 16)


def _new(flags: RunConfig) -> Run:
    files = hub.small_files(flags.model) if flags.model else small.files()
    files = hub.with_chat_template(files, flags.chat_template)
    model = architecture.read(files["config.json"])
    values: dict[str, Any] = DEFAULTS | {"every": _steps_in_a_round(flags)} | _given(flags)
    if flags.from_scratch:
        rate = values.setdefault("learning_rate", _RATE_AT_WIDTH_1 / math.sqrt(model.width))
        decay = _TOTAL_DECAY / (rate * (flags.steps or 1)) if rate else 0.0
        values = {"embedding_gain": 1.0, "weight_decay": min(decay, _MOST_WEIGHT_DECAY)} | values
    values.setdefault("learning_rate", _PRETRAINED_RATE_AT_WIDTH_1 / math.sqrt(model.width))
    values = FOR_PRETRAINED_WEIGHTS | {"overlap": math.ceil(values["every"] / 4)} | values
    record = Record(**values)
    if record.overlap > record.every:
        raise ValueError(f"--overlap must be from 0 to --every, which is {record.every}.")
    if record.context > model.longest_context:
        raise ValueError(f"--context must be at most the model's {model.longest_context}.")
    return Run(files, record)


def find(config: TrainConfig) -> Run:
    """The store's run, if the flags agree with it, or else the one that they would found."""
    flags = config.run
    if config.site.store is None:
        return _new(flags)
    try:
        run = in_store(config.site.store)
    except dx.sites.NoRunError as error:
        if not (flags.model or flags.from_scratch) or not (flags.steps or config.plan.plan):
            raise ValueError(f"{error} To found a run, give --model and --steps.") from None
        return _new(flags)
    _refuse_other(flags, run)
    return run
