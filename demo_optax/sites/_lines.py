"""Schedules as lines through points, which a store can hold."""

import numpy as np

from demo_optax.sites._records import Line

# As shares of the schedule's peak: how closely a line follows it, and how far two may differ.
_FOLLOWS, _AGREES = 1e-5, 1e-4
# A run's settings hold a schedule's values at these steps, so a line keeps them exactly.
SAMPLED_STEPS = np.array([0, *(2**i for i in range(31))], np.int32)
_EVERY_STEP_UNTIL, _STEPS_AN_OCTAVE = 2**16, 256


def grid(steps: int) -> np.ndarray:
    """Each step of the run, and after it ever fewer, since the run may be made longer."""
    octaves = np.arange(16 * _STEPS_AN_OCTAVE, 30 * _STEPS_AN_OCTAVE + 1) / _STEPS_AN_OCTAVE
    return np.union1d(np.arange(max(steps, _EVERY_STEP_UNTIL) + 1), np.int64(2**octaves))


def at(line: Line, steps: float | np.ndarray) -> np.ndarray:
    places, values = zip(*line, strict=True)
    return np.interp(steps, places, values)


def _scale(values: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(values), np.abs(values[:_EVERY_STEP_UNTIL]).max())


def through(steps: np.ndarray, values: np.ndarray) -> Line:
    """Few points that follow the values, for as long as those are finite."""
    finite = np.logical_and.accumulate(np.isfinite(values))
    steps, values = steps[finite], values[finite].astype(np.float64)
    if not len(steps):
        return [(0, 0.0)]
    kept = np.union1d(np.flatnonzero(np.isin(steps, SAMPLED_STEPS)), [0, len(steps) - 1])
    allowed = _FOLLOWS * _scale(values)
    while True:
        wrong = np.abs(np.interp(steps, steps[kept], values[kept]) - values) > allowed
        if not wrong.any():
            return list(zip(steps[kept].tolist(), values[kept].tolist(), strict=True))
        ends = np.unique(np.searchsorted(kept, np.flatnonzero(wrong)))
        kept = np.union1d(kept, (kept[ends - 1] + kept[ends]) // 2)


def parting(line: Line, steps: np.ndarray, values: np.ndarray) -> int | None:
    """The position of the first value that is not on the line."""
    expected = at(line, steps)
    wrong = (np.abs(values - expected) > _AGREES * _scale(expected)) & (steps <= line[-1][0])
    return int(wrong.argmax()) if wrong.any() else None


def replaced(old: Line, new: Line, now: int) -> Line:
    """The old line until the new one begins, without the points that are past."""
    first = new[0][0]
    before = [point for point in old if point[0] < first - 1]
    if old and old[0][0] < first:
        before.append((first - 1, float(at(old, first - 1))))
    line = before + new
    return line[max(0, sum(step <= now for step, _ in line) - 1) :]


def amended(line: Line, step: float) -> float | None:
    """The value at a step, or None if the line has not begun by then."""
    return float(at(line, step)) if line and line[0][0] <= step else None
