"""The sites' own protocol code on a fake store, with a seeded clock in place of threads."""

import dataclasses
import hashlib
import heapq
import itertools
import random
import types

import greenlet
from obstore import exceptions

from demo_optax.sites import _format
from demo_optax.sites._ledger import Ledger, Terms
from demo_optax.sites._member import Member
from demo_optax.sites._presence import Lease
from demo_optax.sites._store import Stopped, Store

EVERY, STEP, GRACE, LATENCY = 8, 0.25, 3.0, 0.01
TERMS = Terms(EVERY, _format.HEADER_BYTES + 16, 16, norm=lambda payload: 1.0)


class Killed(BaseException):
    pass


class Fork(AssertionError):
    pass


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
        self.time, self.queue, self.order, self.away_until = 0.0, [], itertools.count(), 0.0
        self.objects, self.history, self.finished, self.lives = {}, {}, {}, {}
        self.delivered = []

    def at(self, time, fn):
        heapq.heappush(self.queue, (time, next(self.order), fn))

    def start(self, name, time=0.0, step=STEP, checkpoint=None):
        def begin():
            self.lives[name] = life = Life(self, name, step, checkpoint)
            life.spawn(life.main)

        self.at(time, begin)

    def run(self):
        self.scheduler = greenlet.getcurrent()
        while self.queue:
            self.time, _, fn = heapq.heappop(self.queue)
            assert self.time < 3000, "the run is stuck"
            fn()
        return self

    def witness(self, applied, shared):
        if self.history.setdefault(applied, shared) != shared:
            raise Fork(f"two sites differ after {applied} rounds")

    def manifest(self, number):
        return _format.read(_format.Manifest, self.objects[f"c/{number}"], "")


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

    def __init__(self, world, name, step, checkpoint):
        self.world, self.name, self.step, self.checkpoint = world, name, step, checkpoint
        self.ended, self.paused_until, self.operations = None, 0.0, 0
        self.ends = {}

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

    def main(self):
        world, member = self.world, None
        try:
            store = Store(self, self)
            lease = Lease(store, self.name, GRACE)
            ledger = Ledger(store, lease.sender, TERMS, world.quorum, GRACE)
            member = Member(self.name, ledger, TERMS, world.delay, True, lambda fn: fn())
            replica = dataclasses.replace(
                self.checkpoint or Chain(world, world.random.randbytes(16))
            )
            member.enter(replica, {}, lambda run: None)
            while replica.round < world.rounds:
                self.sleep(self.step * max(0, member.planned - replica.steps))
                replica.steps, member.pace = max(replica.steps, member.planned), self.step
                member.finish_round(replica)
                self.ends[replica.round] = self.now()
                if world.random.random() < 0.3:
                    self.checkpoint = dataclasses.replace(replica)
            world.finished[self.name] = replica.shared
            self.sleep(2 * GRACE)
        except (Killed, OSError):  # a site that cannot reach the store on joining gives up
            if world.faults.crash:
                kept = self.checkpoint if world.random.random() < 0.5 else None
                world.start(self.name, self.now() + world.random.uniform(0, 4), self.step, kept)
        self.kill()

    def _travel(self):
        faults, chance = self.world.faults, self.world.random.random
        if chance() < faults.crash:
            self.kill()
        if chance() < faults.pause:
            self.paused_until = self.now() + 40 * chance() ** 3
        self.sleep(LATENCY * (1 + faults.jitter * chance() ** 8))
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

        self._operate(effect)

    def get(self, key):
        data = self._operate(lambda objects: objects.get(key))
        if data is None:
            raise FileNotFoundError(key)
        return types.SimpleNamespace(meta={"size": len(data)}, bytes=lambda: data)

    head = get

    def list(self, folder):
        def effect(objects):
            found = (item for item in objects.items() if item[0].startswith(f"{folder}/"))
            return [{"path": key, "size": len(data)} for key, data in found]

        return types.SimpleNamespace(collect=lambda: self._operate(effect))

    def delete(self, key):
        self._operate(lambda objects: objects.pop(key, None))


@dataclasses.dataclass
class Chain:
    """A replica whose shared weights are a hash of all that it has applied."""

    world: World
    shared: bytes
    run: int = 0
    round: int = 0
    applied: int = 0
    steps: int = 0
    outbox: bytes | None = None

    def check(self):
        return 1.0, float(self.shared[0]), float(self.shared[1])

    def encode(self):
        return self.world.random.randbytes(16)

    def apply(self, payloads, weights, own):
        self.world.witness(self.applied, self.shared)
        assert own == (self.outbox in payloads)
        self.shared = hashlib.sha256(self.shared + b"".join(payloads) + bytes(weights)).digest()[
            :16
        ]
        self.world.witness(self.applied + 1, self.shared)

    def forget(self, everything):
        assert not everything

    def shared_leaves(self):
        return [self.shared]

    def load(self, read):
        self.shared = read(0, self.shared) or self.shared
