"""How many steps a site takes in a round."""

from demo_optax.rounds.timing import Timing
from demo_optax.sites import _rules
from demo_optax.sites._format import Name
from demo_optax.sites._records import Manifest

# A site shortens its rounds if it is this much slower than the leaders, and this many seconds late.
_SLOWER, _SLOWER_WITH_TOKENS, _LATE = 1.1, 1.02, 0.05
# One that enters a round half way aims well before its seal.
_SAFE_SHARE = 0.75
_CATCHING_UP = 1 / 8


class Pacing:
    """`pace` is the site's usual seconds a step, which its owner keeps current."""

    def __init__(self, name: Name, timing: Timing, keep_pace: bool) -> None:
        self.name, self.timing, self.keep_pace = name, timing, keep_pace
        self.pace = self._remainder = 0.0

    def _leading_pace(self, last: Manifest) -> float:
        return min((v for k, v in _rules.leaders(last).items() if k != self.name), default=0.0)

    def in_time(self, last: Manifest, full: int) -> int:
        """The steps that it can take while the leaders take `full`."""
        leading, tokens = self._leading_pace(last), _rules.uses_tokens(last.sites)
        slow = self.pace > (_SLOWER_WITH_TOKENS if tokens else _SLOWER) * leading > 0
        if not (slow and self.keep_pace and full * (self.pace - leading) > _LATE):
            return full
        # Where tokens are the weights, the rounds may differ, so that no time is lost to rounding.
        steps, self._remainder = divmod(full * leading / self.pace + self._remainder * tokens, 1)
        return max(1, int(steps))

    def after_a_miss(self, steps: int, upload_seconds: float) -> int:
        """A site that is late though its uplink is quick lags, and makes that up bit by bit."""
        lags = self.keep_pace and upload_seconds < _CATCHING_UP * steps * self.pace
        return max(1, int((1 - _CATCHING_UP) * steps)) if lags else steps

    def in_what_is_left(self, last: Manifest, full: int, elapsed: float) -> int:
        """For a round that began that many seconds ago. One step is enough to get into it."""
        if not (self.keep_pace and self.pace):
            return 1
        length = (self._leading_pace(last) or self.pace) * (full - self.timing.overlap_in(full))
        return max(1, min(full, int((_SAFE_SHARE * length - elapsed) / self.pace)))
