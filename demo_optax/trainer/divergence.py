"""Stopping a run that has diverged, before it ends and can no longer be rewound.

A held-out loss that rises alone is overfitting, and a training loss that rises alone is one site's
fault, which the run guards against. So both must be far above the lowest held-out loss.
"""

import math
from collections.abc import Mapping

import msgspec

# A loss is far above another by this many nats, which is 2.7 times the perplexity.
_FAR = 1.0
# A spike may pass, so the training loss must stay high for this many rounds.
PATIENCE = 4


class Baseline(msgspec.Struct, frozen=True):
    """What a site remembers of its losses since the run's last rewind.

    Attributes:
        lowest: The lowest held-out loss of each source, by its digest.
        good_step: The last step at which the held-out loss was not far above that.
        bad_rounds: For how many rounds in a row the training loss has been.
        rewound_at: The step of that rewind.
    """

    lowest: dict[str, float] = {}
    good_step: int = 0
    bad_rounds: int = 0
    rewound_at: int | None = None


class DivergenceCheck:
    """It holds one site's losses against its `baseline`. `shares` has each source's, by digest."""

    def __init__(self, baseline: Baseline, shares: Mapping[str, float]) -> None:
        self.baseline = baseline
        self._shares = shares
        self._held_out_loss = math.nan
        self._held_out_step = 0
        self._training_loss = 0.0

    def _mixed(self, losses: Mapping[str, float]) -> float:
        shares = self._shares.items()
        return sum(share * losses.get(digest, math.inf) for digest, share in shares if share)

    def _is_high(self, loss: float) -> bool:
        return not math.isfinite(loss) or loss > self._mixed(self.baseline.lowest) + _FAR

    def note_held_out_losses(self, step: int, losses: Mapping[str, float]) -> None:
        """Those of each source, by its digest, on the shared weights of that step."""
        lowest = dict(self.baseline.lowest)
        for digest, loss in losses.items():
            if loss < lowest.get(digest, math.inf):
                lowest[digest] = loss
        self.baseline = msgspec.structs.replace(self.baseline, lowest=lowest)
        self._held_out_loss = self._mixed(losses)
        self._held_out_step = step
        if not self._is_high(self._held_out_loss):
            self.baseline = msgspec.structs.replace(self.baseline, good_step=step)

    def note_a_round(self, training_loss: float) -> None:
        self._training_loss = training_loss
        bad_rounds = self.baseline.bad_rounds + 1 if self._is_high(training_loss) else 0
        self.baseline = msgspec.structs.replace(self.baseline, bad_rounds=bad_rounds)

    def symptom(self, patience: int) -> str | None:
        """What shows that the run has diverged, if the last that many rounds were bad."""
        loss = self._held_out_loss
        held_out = f"the held-out loss is {loss:,.4f} at step {self._held_out_step:,}"
        if not math.isfinite(loss):
            return held_out
        if self.baseline.bad_rounds < patience:
            return None
        if self._is_high(loss):
            return f"{held_out}, and was {self._mixed(self.baseline.lowest):,.4f}"
        if not math.isfinite(self._training_loss):
            return f"this site's training loss is {self._training_loss}"
        return None
