"""When a round's payload is sent, when it lands, and how old it is by then."""

import dataclasses
from typing import TypeVar

import jax

Count = TypeVar("Count", int, jax.Array)


@dataclasses.dataclass(frozen=True)
class Timing:
    """Steps and rounds both count from 0.

    Attributes:
        every: The steps of a round. Its payload is sent in the last of them.
        overlap: The steps from then until it lands: 0, or `every`.
    """

    every: int
    overlap: int

    @property
    def delay(self) -> int:
        """How many rounds are on their way when a round begins."""
        return 1 if self.overlap else 0

    def step(self, number: Count, phase: Count) -> Count:
        """The run's step, after `phase` steps of a round."""
        return number * self.every + phase

    def place(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Undoes `step`."""
        return step // self.every, step % self.every

    def sends(self, phase: jax.Array) -> jax.Array:
        return phase == self.every - 1

    def landing_step(self, number: jax.Array) -> jax.Array:
        """The step in which a round's mean moves the shared weights."""
        return (number + 1) * self.every - 1 + self.overlap

    def age(self, steps: int) -> int:
        """How often a payload has decayed, if it lands after `steps` steps of the current round."""
        return steps if self.overlap else 0
