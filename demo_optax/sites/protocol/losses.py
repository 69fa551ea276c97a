"""Each site's loss against its own past, which compares even where the sites' data does not."""

from demo_optax.sites.store import records
from demo_optax.sites.store.records import LossHistory, Offer, SiteRecord

# The rounds that the running means remember.
_MEMORY = 2
_MEMORY_OF_THE_CLIMB = 4
_MEMORY_OF_THE_NOISE = 16
_MEMORY_OF_THE_USUAL_CLIMB = 16
# A rise is measured by a margin, the largest of these three: a share of the lowest loss, a
# share of all that it had fallen, and a multiple of its noise.
_SHARE_OF_THE_LOWEST = 0.25
_SHARE_OF_THE_FALL = 0.1
_TIMES_THE_NOISE = 8
# From this share of that margin on, a rise is worth an alarm.
NOTICEABLE = 0.5
# Up to this share of that margin, a round counts as a good one to go back to.
_GOOD = 0.25
# A loss climbs if it grows by this share of that margin within a round.
_CLIMB = 0.25


def _margin(history: LossHistory) -> float:
    return max(
        _SHARE_OF_THE_LOWEST * abs(history.lowest),
        _SHARE_OF_THE_FALL * (history.first - history.lowest),
        _TIMES_THE_NOISE * history.noise,
    )


def rise(history: LossHistory | None) -> float:
    """How far the loss is above its lowest. A rise of 1 is the whole margin."""
    if history is None or not _margin(history):
        return 0.0
    return (history.mean - history.lowest) / _margin(history)


def has_risen(history: LossHistory | None) -> bool:
    """Whether the loss has risen by more than a run on fixed data ever shows."""
    return history is not None and history.has_risen


def climb(history: LossHistory | None) -> float:
    """How much the site's own steps raise its loss. From 1 on, no healthy optimizer would."""
    if history is None or not _margin(history):
        return 0.0
    return history.climb / (_CLIMB * _margin(history))


def with_offer(site: SiteRecord, offer: Offer, rounds: int) -> LossHistory | None:
    """A site's history after a payload that was made on the weights of that many rounds."""
    history = site.losses
    loss = offer.metrics.get("loss")
    if loss is None:
        return history
    if history is None:
        usual_climb = _short(offer.climb / _MEMORY_OF_THE_USUAL_CLIMB)
        return LossHistory(loss, loss, loss, good_rounds=rounds, usual_climb=usual_climb)
    usual_climb = history.usual_climb
    usual_climb += (offer.climb - usual_climb) / _MEMORY_OF_THE_USUAL_CLIMB
    mean = history.mean + (loss - history.mean) / _MEMORY
    noise = history.noise
    if rise(history) < _GOOD:
        # Only a move upwards counts, since a falling loss is no noise. One jump counts little.
        upwards = min(max(0.0, loss - history.mean), _margin(history) / 2)
        noise += (2 * upwards - noise) / _MEMORY_OF_THE_NOISE
    history = records.replace(
        history,
        mean=_short(mean),
        lowest=_short(min(mean, history.lowest)),
        noise=_short(noise),
        climb=_short(history.climb + (offer.climb - history.climb) / _MEMORY_OF_THE_CLIMB),
        usual_climb=_short(usual_climb),
    )
    if rise(history) >= _GOOD:
        is_noticeable = _rise_since_it_was_good(history) >= NOTICEABLE
        return records.replace(history, has_risen=history.has_risen or is_noticeable)
    history = records.replace(history, good_score=site.score)
    if history.has_risen and _rise_since_it_was_good(history) >= _GOOD:
        return history
    return records.replace(history, good_rounds=rounds, good_loss=loss, has_risen=False)


def _rise_since_it_was_good(history: LossHistory) -> float:
    """Like `rise`. The mean lags behind a falling loss, and would hide a jump from there."""
    if history.good_loss is None or not _margin(history):
        return rise(history)
    return max(rise(history), (history.mean - history.good_loss) / _margin(history))


def _short(number: float) -> float:
    return float(f"{number:.5g}")
