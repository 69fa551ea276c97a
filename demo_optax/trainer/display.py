"""What a user sees: lines of news, and one line of progress for all sites on this machine."""

import logging
import sys
import time
from typing import NamedTuple, Protocol

from tqdm import tqdm

# Where there is no terminal, progress is a line of its own this often at most.
_SECONDS_A_LINE = 10.0


class Figures(NamedTuple):
    """A site's, since it started.

    Attributes:
        loss: The mean over its last round, which ended at `step`.
        held_out_loss: That of the shared weights of `held_out_step`.
        gradient_bytes: What its steps' gradients would have taken in bfloat16.
    """

    step: int
    steps: int | None
    loss: float | None
    held_out_loss: float | None
    held_out_step: int
    tokens_a_second: float
    uploaded: int
    gradient_bytes: int
    members: tuple[str, ...]


class Display(Protocol):
    def say(self, line: str) -> None: ...

    def show(self, name: str, figures: Figures) -> None: ...

    def wait_for_the_others(self) -> None:
        """Called once a site has joined, and before its first step."""


class Terminal(Display):
    """A bar on a terminal, and plain lines in a log."""

    def __init__(self) -> None:
        self.figures: dict[str, Figures] = {}
        self._bar: tqdm | None = None
        self._shown_at = -_SECONDS_A_LINE

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()

    def show(self, name: str, figures: Figures) -> None:
        self.figures[name] = figures
        latest = max(self.figures.values(), key=lambda own: own.step)
        if latest.loss is None:
            return
        counting = [self.figures[x] for x in latest.members if x in self.figures] or [figures]
        speed = sum(own.tokens_a_second for own in counting)
        uploaded = sum(own.uploaded for own in self.figures.values())
        words = (
            f"loss {latest.loss:.3f}, {speed:,.0f} tokens/s, up {uploaded / 1e6:,.1f} MB, "
            f"last round: {', '.join(latest.members) or 'none yet'}"
        )
        if sys.stdout.isatty():
            self._move_the_bar(latest, words)
        elif time.monotonic() > self._shown_at + _SECONDS_A_LINE:
            self._shown_at = time.monotonic()
            self.say(f"Step {latest.step:,}: {words}")

    def wait_for_the_others(self) -> None:
        """A site that has the terminal to itself starts alone."""

    def _move_the_bar(self, figures: Figures, words: str) -> None:
        total = max(figures.steps or 0, figures.step)
        if self._bar is None:
            layout = "{n_fmt}/{total_fmt} {bar} {remaining} left{postfix}"
            self._bar = tqdm(
                total=total, initial=figures.step, bar_format=layout, file=sys.stdout, leave=False
            )
        self._bar.total = total
        self._bar.set_postfix_str(words, refresh=False)
        self._bar.update(figures.step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def sum_up(self) -> None:
        self.close()
        latest = max(self.figures.values(), key=lambda own: own.held_out_step)
        self.say(
            f"The run has ended at step {latest.held_out_step:,}. The held-out loss is "
            f"{latest.held_out_loss:.4f}."
        )
        uploaded = sum(own.uploaded for own in self.figures.values())
        gradients = sum(own.gradient_bytes for own in self.figures.values())
        if gradients:
            self.say(
                f"Uploaded {uploaded / 1e6:,.1f} MB, snapshots included. The gradients would have "
                f"been {gradients / 1e6:,.1f} MB, which is {gradients / uploaded:,.1f}× as much."
            )


class _Handler(logging.Handler):
    def __init__(self, display: Display) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display.say(record.getMessage())


def send_the_log_to(display: Display, level: int = logging.INFO) -> None:
    for name in ("demo_optax.sites", "demo_optax.trainer"):
        logger = logging.getLogger(name)
        logger.handlers = [_Handler(display)]
        logger.propagate = False
        logger.setLevel(level)
