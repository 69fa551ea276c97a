"""One auditor for each thing that must hold in a simulated run, whatever happens in it."""

import itertools
from typing import NamedTuple

from demo_optax.sites import _format


class Violation(AssertionError):
    pass


def require(condition, problem):
    if not condition:
        raise Violation(problem)


class Agreement:
    """All sites have the same shared weights after the same number of rounds."""

    def __init__(self):
        self.history = {}

    def witness(self, applied, shared):
        first = self.history.setdefault(applied, shared)
        require(first == shared, f"two sites differ after {applied} rounds")


class Sent(NamedTuple):
    progress: frozenset
    weight: int


class Conservation:
    """Each step's progress lands at most once, and is dropped only where docs/sites.md says.

    A step is a number. A payload is a token for the steps that its sender held.
    """

    def __init__(self, world):
        self.world, self.new_step = world, itertools.count().__next__
        self.sent, self.rounds, self.landed, self.dropped = {}, {}, {}, set()

    def encode(self, learner):
        token = len(self.sent).to_bytes(16)
        self.sent[token] = Sent(learner.progress, learner.steps)
        return token

    def _find(self, payload):
        return self.sent[payload[_format.HEADER_BYTES :]]

    def land(self, learner, payloads, weights):
        number, sent = learner.applied, list(map(self._find, payloads))
        require(weights == [x.weight for x in sent], f"round {number} is not weighted by its steps")
        if number in self.rounds:
            return
        self.rounds[number] = payloads
        for step in itertools.chain(*(x.progress for x in sent)):
            require(step not in self.landed, f"a step lands again in round {number}")
            self.landed[step] = number

    def settle(self, learner, payload):
        """The steps that leave a sender's progress."""
        counted = payload in self.rounds[learner.applied]
        require(counted, f"a payload that did not count in round {learner.applied} is subtracted")
        return self._find(payload).progress

    def drop(self, learner):
        skipped_rounds = learner.applied > learner.known
        excused = skipped_rounds or self._an_earlier_life_counted(learner)
        require(excused or not learner.progress, f"{learner.life.name} drops its progress")
        self.dropped |= learner.progress

    def _an_earlier_life_counted(self, learner):
        """Since the checkpoint, with a payload that the checkpoint does not know."""
        if not (saved := learner.restored):
            return False
        manifests = itertools.takewhile(
            bool, map(self.world.manifest, itertools.count(saved.applied))
        )
        return any(
            entry.name == learner.life.name
            and entry.incarnation < learner.life.incarnation
            and entry.sha256 != _format.digest(saved.outbox or b"")
            for manifest in manifests
            for entry in manifest.entries
        )


def check_liveness(world):
    """At the end of a calm spell, all sites count, and none holds progress from earlier rounds."""
    last = world.manifest(world.rounds - 2)
    require(sorted(last.names) == sorted(world.lives), f"only {last.names} count in the end")
    audit = world.conservation
    for name, life in world.lives.items():
        waiting = set(life.steps) - audit.landed.keys() - audit.dropped
        require(waiting == life.learner.progress, f"{name} has lost steps")
        require(len(waiting) <= world.terms.timing.overlap, f"{name} still holds old steps")
