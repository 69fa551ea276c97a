"""The sites' own protocol code on a fake store, with a seeded clock in place of threads."""

import dataclasses
import hashlib
import heapq
import itertools
import math
import random
import types

import greenlet
from obstore import exceptions

from demo_optax.rounds.timing import Timing
from demo_optax.sites import _format
from demo_optax.sites._ledger import Ledger, Terms
from demo_optax.sites._member import Member
from demo_optax.sites._presence import Lease
from demo_optax.sites._store import Stopped, Store
from tests.sites import auditors

EVERY, STEP, GRACE = 8, 0.25, 3.0
PAYLOAD_BYTES = _format.HEADER_BYTES + 16
# Transfers that share a link take turns of this many seconds.
TURN = 0.25


class Killed(BaseException):
    pass


@dataclasses.dataclass(frozen=True)
class Link:
    """A site's way to the store. Its speeds are in payloads a second."""

    latency: float = 0.01
    up: float = math.inf
    down: float = math.inf


@dataclasses.dataclass
class Faults:
    """Chances in each operation on the store."""

    lost: float = 0.0
    crash: float = 0.0
    pause: float = 0.0
    false_conflict: float = 0.0
    ignored_condition: float = 0.0
    jitter: float = 30.0


class World:
    def __init__(self, seed, faults, delay, rounds, quorum=1):
        self.random, self.faults = random.Random(seed), faults
        self.delay, self.rounds, self.quorum = delay, rounds, quorum
        self.terms = Terms(Timing(EVERY, delay * EVERY), PAYLOAD_BYTES, 16, lambda payload: 1.0)
        self.time, self.queue, self.order, self.away_until = 0.0, [], itertools.count(), 0.0
        self.objects, self.finished, self.lives = {}, {}, {}
        self.restarts = faults.crash > 0
        self.agreement, self.conservation = auditors.Agreement(), auditors.Conservation(self)

    def at(self, time, fn):
        heapq.heappush(self.queue, (time, next(self.order), fn))

    def start(self, name, time=0.0, step=STEP, checkpoint=None, link=Link()):  # noqa: B008
        def begin():
            self.lives[name] = life = Life(self, name, step, checkpoint, link)
            life.spawn(life.main)

        self.at(time, begin)

    def run(self):
        self.scheduler = greenlet.getcurrent()
        while self.queue:
            self.time, _, fn = heapq.heappop(self.queue)
            assert self.time < 3000, "the run is stuck"
            fn()
        return self

    def manifest(self, number):
        data = self.objects.get(f"c/{number}")
        return data and _format.read(_format.Manifest, data, "")


class Task:
    def __init__(self, life, fn, args):
        self.life, self.outcome, self.waiting = life, None, []

        def run():
            try:
                self.outcome = fn(*args), None
            except (Killed, Exception) as error:
                if isinstance(error, AssertionError) or fn == life.main:
                    raise
                self.outcome = None, error
            for waiter in self.waiting:
                life.world.at(life.world.time, waiter.switch)

        life.world.at(life.world.time, greenlet.greenlet(run, life.world.scheduler).switch)

    def done(self):
        return self.outcome is not None

    def result(self):
        if not self.done():
            self.waiting.append(greenlet.getcurrent())
            self.life.world.scheduler.switch()
        value, error = self.outcome
        if error:
            raise error
        return value


class Life:
    """One process: its runtime, and its view of the store."""

    def __init__(self, world, name, step, checkpoint, link):
        self.world, self.name, self.step, self.checkpoint = world, name, step, checkpoint
        self.link, self.busy_until = link, {"up": 0.0, "down": 0.0}
        self.ended, self.paused_until, self.operations = None, 0.0, 0
        self.last_round, self.ends, self.steps = world.rounds, {}, []

    def now(self):
        return self.world.time

    def sleep(self, seconds):
        until = self.now() + seconds
        while not self.ended and self.now() < (until := max(until, self.paused_until)):
            self.world.at(until, greenlet.getcurrent().switch)
            self.world.scheduler.switch()
        if self.ended:
            raise self.ended

    def stop(self, reason):
        self.ended = Stopped(reason)

    def kill(self):
        self.ended = Killed()

    def spawn(self, fn, *args):
        return Task(self, fn, args)

    def wait(self, tasks, seconds):
        tasks, deadline = list(tasks), self.now() + seconds
        while self.now() < deadline and not all(task.done() for task in tasks):
            self.sleep(0.05)

    def main(self):
        world = self.world
        try:
            self._train()
        except Stopped:
            return
        except (Killed, OSError):  # a site that cannot reach the store on joining gives up
            if world.restarts:
                kept = self.checkpoint if world.random.random() < 0.7 else None
                later = self.now() + world.random.uniform(0, 4)
                world.start(self.name, later, self.step, kept, self.link)
        self.kill()

    def _train(self):
        world, store = self.world, Store(self, self)
        lease = Lease(store, self.name, GRACE)
        self.incarnation = lease.sender.incarnation
        ledger = Ledger(store, lease.sender, world.terms, world.quorum, GRACE)
        member = Member(self.name, ledger, world.terms, True, lambda fn: fn())
        learner = Chain(self, world.random.randbytes(16))
        if self.checkpoint:
            learner = dataclasses.replace(self.checkpoint, life=self, restored=self.checkpoint)
        self.learner = learner
        member.enter(learner, {}, lambda run: None)
        while learner.round < self.last_round:
            while learner.steps < member.planned:
                self.sleep(self.step)
                learner.take_step()
                if world.random.random() < 0.05:
                    self.checkpoint = dataclasses.replace(learner)
            member.pace = self.step
            member.finish_round(learner)
            self.ends[learner.round] = self.now()
        world.finished[self.name] = learner.shared
        member.leave(learner.round, 2 * GRACE)
        lease.release()

    def _transfer(self, direction, key, size):
        """Only payloads and snapshots are large enough to matter."""
        left = size / PAYLOAD_BYTES / getattr(self.link, direction) if key[0] in "pw" else 0
        while left > 0:
            end = max(self.now(), self.busy_until[direction]) + min(left, TURN)
            self.busy_until[direction], left = end, left - TURN
            self.sleep(end - self.now())

    def _travel(self):
        faults, chance = self.world.faults, self.world.random.random
        if chance() < faults.crash:
            self.kill()
        if chance() < faults.pause:
            self.paused_until = self.now() + 40 * chance() ** 3
        self.sleep(self.link.latency * (1 + faults.jitter * chance() ** 8))
        if chance() < faults.lost or self.now() < self.world.away_until:
            raise exceptions.GenericError("no reply")

    def _operate(self, effect):
        self.operations += 1
        self._travel()
        try:
            return effect(self.world.objects)
        finally:
            self._travel()

    def put(self, key, data, mode):
        def effect(objects):
            faults, chance = self.world.faults, self.world.random.random
            honoured = not key.startswith("c/") or chance() >= faults.ignored_condition
            if (
                mode == "create"
                and honoured
                and (key in objects or chance() < faults.false_conflict)
            ):
                raise exceptions.AlreadyExistsError(key)
            objects[key] = data

        self._transfer("up", key, len(data))
        self._operate(effect)

    def get(self, key):
        found = self.head(key)
        self._transfer("down", key, found.meta["size"])
        return found

    def head(self, key):
        data = self._operate(lambda objects: objects.get(key))
        if data is None:
            raise FileNotFoundError(key)
        return types.SimpleNamespace(meta={"size": len(data)}, bytes=lambda: data)

    def list(self, folder):
        def effect(objects):
            found = (item for item in objects.items() if item[0].startswith(f"{folder}/"))
            return [{"path": key, "size": len(data)} for key, data in found]

        return types.SimpleNamespace(collect=lambda: self._operate(effect))

    def delete(self, key):
        self._operate(lambda objects: objects.pop(key, None))


@dataclasses.dataclass
class Chain:
    """A learner whose shared weights are a hash of all rounds, and whose progress is its steps.

    Attributes:
        restored: The checkpoint that this life began from.
        known: How many rounds it has seen. With a snapshot it has applied more than that.
    """

    life: Life
    shared: bytes
    run: int = 0
    round: int = 0
    applied: int = 0
    steps: int = 0
    outbox: bytes | None = None
    progress: frozenset = frozenset()
    restored: "Chain | None" = None
    known: int = 0

    @property
    def audit(self):
        return self.life.world.conservation

    def take_step(self):
        self.life.steps.append(step := self.audit.new_step())
        self.steps, self.progress = self.steps + 1, self.progress | {step}

    def check(self):
        return 1.0, float(self.shared[0]), float(self.shared[1])

    def encode(self):
        return self.audit.encode(self)

    def land(self, payloads, weights):
        agreement = self.life.world.agreement
        agreement.witness(self.applied, self.shared)
        self.audit.land(self, payloads, weights)
        self.shared = hashlib.sha256(self.shared + b"".join(payloads)).digest()[:16]
        agreement.witness(self.applied + 1, self.shared)
        if self.applied == self.known:
            self.known += 1

    def settle(self, payload):
        self.progress -= self.audit.settle(self, payload)

    def forget(self, everything):
        assert not everything
        self.audit.drop(self)
        self.progress, self.known = frozenset(), self.applied

    def shared_leaves(self):
        return [memoryview(self.shared)]

    def load(self, mend):
        mend(0, memoryview(leaf := bytearray(self.shared)))
        self.shared = bytes(leaf)
