"""A site's losses: on its held-out rows, and on their way to the run, the user and TensorBoard."""

import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

import demo_optax as dx
from demo_optax.trainer.board import Board
from demo_optax.trainer.data.mixture import Loader, Mixture
from demo_optax.trainer.data.shards import log
from demo_optax.trainer.display import Display, Figures
from demo_optax.trainer.model import network
from demo_optax.trainer.planning import SitePlan

HELD_OUT = "held-out loss"
# An evaluation has 16 metrics of each kind, so only so many sources get one of their own.
_MOST_NUMBERED = 15


class HeldOutLoss(NamedTuple):
    """That of the shared weights of one step.

    Attributes:
        mixed: Over this site's mixture.
        by_digest: That of each source.
    """

    step: int
    mixed: float
    by_digest: dict[str, float]

    def __str__(self) -> str:
        return f"The held-out loss is {self.mixed:.4f} at step {self.step:,}."


def _metric_name(kind: str, number: int) -> str:
    """A store numbers the sources, and names none."""
    return f"{HELD_OUT}, {kind} {number}"


def first_held_out_losses(store: str, mixture: Mixture, vocabulary: int) -> dict[str, float]:
    """Each source's on the run's first weights, by digest, or a ceiling where no site has said."""
    first = next((x for x in dx.sites.status(store).evaluations if x.step == 0), None)
    shared = {} if first is None else first.metrics
    everything = [] if first is None else [shared, *first.own.values()]
    # A uniform guess has a loss of log(vocabulary).
    ceiling = max([math.log(vocabulary), *(x or 0 for own in everything for x in own.values())])
    found = {source.corpus.digest: ceiling for source in mixture.sources}
    for number, source in enumerate(mixture.shared, start=1):
        loss = shared.get(_metric_name("shared", number))
        if loss is None and len(mixture.shared) == 1:
            loss = shared.get(HELD_OUT)
        found[source.corpus.digest] = ceiling if loss is None else loss
    return found


class Monitor:
    """All processes of a site make the same calls.

    Attributes:
        loss: The mean training loss of the steps before the last `report`.
    """

    def __init__(self, site: dx.sites.Site, plan: SitePlan, display: Display, board: Board) -> None:
        self.loss: float | None = None
        self._site = site
        self._display = display
        self._gradient_bytes = plan.traffic.dense_upload
        self._board = board
        self._sums = jax.jit(lambda params, rows: _sums(plan.network, params, rows))
        self._held_out_rows: list[list[network.Rows[jax.Array]]] = []
        self._held_out_loss: HeldOutLoss | None = None
        self._steps_taken = 0
        self._unread: list[tuple[jax.Array, jax.Array]] = []
        self._since = time.monotonic()
        self._speed = 0.0

    def load(self, mixture: Mixture, loader: Loader, rows: int) -> None:
        """Reads that many held-out rows of each source."""
        self._mixture = mixture
        self._held_out_rows = [loader.held_out(source, rows) for source in mixture.sources]

    def validate(self, opt_state: Any) -> HeldOutLoss:
        """Measures the shared weights, unless it has already, and tells the run."""
        step = self._site.shared_step
        if self._held_out_loss is not None and self._held_out_loss.step == step:
            return self._held_out_loss
        began = time.monotonic()
        params = self._site.shared_params(opt_state)
        losses = []
        for batches in self._held_out_rows:
            total, tokens = np.sum([jax.device_get(self._sums(params, x)) for x in batches], axis=0)
            losses.append(float(total / max(tokens, 1)))
        mixed = float(np.dot(self._mixture.token_shares(), losses))
        self._publish(step, mixed, losses)
        digests = [source.corpus.digest for source in self._mixture.sources]
        self._held_out_loss = HeldOutLoss(step, mixed, dict(zip(digests, losses, strict=True)))
        self._since += time.monotonic() - began
        return self._held_out_loss

    def _publish(self, step: int, mixed: float, losses: list[float]) -> None:
        """A loss that has any of this site's own text in it is never averaged with another's."""
        mixture = self._mixture
        metrics: dict[str, dict[str, float]] = {"shared": {}, "own": {}}
        metrics["own" if mixture.own else "shared"][HELD_OUT] = mixed
        scalars = {HELD_OUT: mixed}
        if len(losses) > 1:
            places = [("shared", i + 1) for i in range(len(mixture.shared))]
            places += [("own", i + 1) for i in range(len(mixture.own))]
            for (kind, number), source, loss in zip(places, mixture.sources, losses, strict=True):
                log.info(
                    "%s", f"The held-out loss on {source.label} is {loss:.4f} at step {step:,}."
                )
                scalars[_metric_name(kind, number)] = loss
                if number <= _MOST_NUMBERED:
                    metrics[kind][_metric_name(kind, number)] = loss
        self._site.log_evaluation(metrics["shared"], own=metrics["own"])
        self._board.plot(step, scalars)

    def start_anew(self) -> None:
        """Forgets the steps that it has not reported, and starts the clock."""
        self.loss = None
        self._unread = []
        self._since = time.monotonic()

    def note(self, loss: jax.Array, tokens: jax.Array) -> None:
        """Keeps a step's figures, which are read later."""
        self._steps_taken += 1
        self._unread.append((loss, tokens))

    def report(self) -> None:
        """Shows and plots the mean loss since the last call. Blocks on the device."""
        site = self._site
        if self._unread:
            losses, tokens = np.array(jax.device_get(self._unread)).T
            self._unread = []
            self.loss = float(losses.mean())
            self._speed = float(tokens.sum()) / (time.monotonic() - self._since)
            self._since = time.monotonic()
            sizes = {"uploaded MB": site.uploaded / 1e6, "downloaded MB": site.downloaded / 1e6}
            self._board.plot(
                site.step, {"loss": self.loss, "tokens a second": self._speed, **sizes}
            )
        held_out = self._held_out_loss
        figures = Figures(
            step=site.step,
            steps=site.steps,
            loss=self.loss,
            held_out_loss=None if held_out is None else held_out.mixed,
            held_out_step=0 if held_out is None else held_out.step,
            tokens_a_second=self._speed,
            uploaded=site.uploaded,
            gradient_bytes=self._steps_taken * self._gradient_bytes,
            members=tuple(site.members),
        )
        self._display.show(site.name, figures)


def _sums(
    net: network.Network, params: network.Params, batch: network.Rows[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    rows = jax.tree.map(lambda x: x[0], batch)
    return net.losses(params, rows).sum(), network.tokens_with_a_loss(rows)
