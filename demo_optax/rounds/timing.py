"""When a round's payload is sent, and when it lands."""

import dataclasses
from typing import TypeVar

import jax

Count = TypeVar("Count", int, jax.Array)


@dataclasses.dataclass(frozen=True)
class Timing:
    """Steps and rounds both count from 0.

    Attributes:
        every: The steps of a round. Its payload is sent in the last of them.
        overlap: The steps from then until it lands, from 0 to `every`.
    """

    every: int
    overlap: int

    @property
    def delay(self) -> int:
        """How many rounds are on their way when a round begins."""
        return 1 if self.overlap else 0

    @property
    def lands_in_mid_round(self) -> bool:
        return 0 < self.overlap < self.every

    def step(self, number: Count, phase: Count) -> Count:
        """The run's step, after `phase` steps of a round."""
        return number * self.every + phase

    def place(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Undoes `step`."""
        return step // self.every, step % self.every

    def sends(self, phase: jax.Array) -> jax.Array:
        return phase == self.every - 1

    def lands(self, phase: jax.Array) -> jax.Array:
        return phase == (self.overlap - 1) % self.every

    def landing_step(self, number: Count) -> Count:
        """The step in which a round's mean moves the shared weights."""
        return (number + 1) * self.every - 1 + self.overlap

    def landings(self, steps: Count) -> Count:
        """How many of a run's first steps are ones in which a round lands."""
        phase = (self.overlap - 1) % self.every
        return (steps - phase - 1) // self.every + 1

    def transfers(self, steps: Count) -> Count:
        """How many of them send on a mesh. With a whole round's overlap, each sends a part."""
        return steps if self.overlap == self.every else self.landings(steps)

    def overlap_in(self, steps: int) -> int:
        """A round that is cut to `steps` has its overlap cut in proportion."""
        return -(-self.overlap * steps // self.every)

    def rounds_to(self, step: int) -> int:
        """How many rounds it takes to reach a step."""
        return -(-step // self.every)
