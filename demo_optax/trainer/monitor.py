"""A site's losses: on its held-out rows, and on their way to the run, the user and TensorBoard."""

import math
import time
from typing import Any

import jax
import numpy as np
import tensorboardX

import demo_optax as dx
from demo_optax.trainer.data.mixture import Loader, Mixture
from demo_optax.trainer.data.shards import log
from demo_optax.trainer.display import Display, Figures
from demo_optax.trainer.model import network
from demo_optax.trainer.planning import SitePlan
from demo_optax.trainer.run import Record

HELD_OUT = "held-out loss"
# `sync` takes 16 metrics, so only so many shared and own sources get one of their own.
_MOST_NUMBERED = 7


class Monitor:
    """All processes of a site make the same calls.

    Attributes:
        metrics: The latest held-out losses, for the store. They number the sources, and name none.
    """

    def __init__(
        self, site: dx.sites.Site, plan: SitePlan, record: Record, display: Display, folder: str
    ) -> None:
        self.metrics: dict[str, float] = {}
        self._site = site
        self._record = record
        self._display = display
        self._gradient_bytes = plan.traffic.dense_upload
        self._board = tensorboardX.SummaryWriter(folder, write_to_disk=jax.process_index() == 0)
        self._sums = jax.jit(lambda params, rows: _sums(plan.network, params, rows))
        self._held_out: list[list[network.Rows[jax.Array]]] = []
        self._steps_taken = 0
        self._unread: list[tuple[jax.Array, jax.Array]] = []
        self._since = time.monotonic()
        self._loss: float | None = None
        self._speed = 0.0

    def load(self, mixture: Mixture, loader: Loader) -> None:
        self._mixture = mixture
        self._held_out = [loader.held_out(x, self._record.held_out) for x in mixture.sources]

    def validate(self, opt_state: Any) -> float:
        """The shared weights' held-out loss, over this site's mixture."""
        began = time.monotonic()
        params = self._site.shared_params(opt_state)
        losses = []
        for batches in self._held_out:
            total, tokens = np.sum([jax.device_get(self._sums(params, x)) for x in batches], axis=0)
            losses.append(float(total / max(tokens, 1)))
        mixture = self._mixture
        self.metrics = {HELD_OUT: float(np.dot(mixture.token_shares(), losses))}
        scalars = dict(self.metrics)
        if len(losses) > 1:
            places = [("shared", i + 1) for i in range(len(mixture.shared))]
            places += [("own", i + 1) for i in range(len(mixture.own))]
            for (kind, number), source, loss in zip(places, mixture.sources, losses, strict=True):
                log.info("The held-out loss on %s is %.4f.", source.label, loss)
                scalars[name := f"{HELD_OUT}, {kind} {number}"] = loss
                if number <= _MOST_NUMBERED:
                    self.metrics[name] = loss
        self._plot(scalars)
        self._since += time.monotonic() - began
        return self.metrics[HELD_OUT]

    def start_the_clock(self) -> None:
        self._since = time.monotonic()

    def note(self, loss: jax.Array, tokens: jax.Array) -> None:
        """A step's, which are read later."""
        self._steps_taken += 1
        self._unread.append((loss, tokens))

    def report(self) -> None:
        """It waits for the device."""
        site = self._site
        if self._unread:
            losses, tokens = np.array(jax.device_get(self._unread)).T
            self._unread = []
            self._loss = float(losses.mean())
            self._speed = float(tokens.sum()) / (time.monotonic() - self._since)
            self._since = time.monotonic()
            sizes = {"uploaded MB": site.uploaded / 1e6, "downloaded MB": site.downloaded / 1e6}
            self._plot({"loss": self._loss, "tokens a second": self._speed, **sizes})
        figures = Figures(
            step=site.step,
            steps=self._record.steps,
            loss=self._loss,
            held_out_loss=self.metrics.get(HELD_OUT),
            tokens_a_second=self._speed,
            uploaded=site.uploaded,
            gradient_bytes=self._steps_taken * self._gradient_bytes,
            members=tuple(site.members),
        )
        self._display.show(site.name, figures)

    def _plot(self, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            if math.isfinite(value):
                tag = name.replace(", ", "/").replace(" ", "_")
                self._board.add_scalar(tag, value, self._site.step)

    def close(self) -> None:
        self._board.close()


def _sums(
    net: network.Network, params: network.Params, batch: network.Rows[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    rows = jax.tree.map(lambda x: x[0], batch)
    return net.losses(params, rows).sum(), network.tokens_with_a_loss(rows)
