"""The sites' own protocol code on a fake store, with a seeded clock in place of threads."""

import contextlib
import dataclasses
import hashlib
import itertools

from benchmarks.sites.virtual import Clock, Killed, Link, Universe, Wire
from demo_optax.rounds.timing import Timing
from demo_optax.sites import _amendments, _format, _founding, _history, _records
from demo_optax.sites._dealer import Dealer
from demo_optax.sites._member import Member, Wishes
from demo_optax.sites._presence import Lease
from demo_optax.sites._proposal import Terms
from demo_optax.sites._records import Offer, Run, Snapshot
from demo_optax.sites._runtime import Stopped
from demo_optax.sites._store import Store
from tests.sites import auditors

EVERY, STEP, GRACE = 8, 0.25, 3.0
LOCAL_DEMO = _records.LocalDemo(1.0, 0.0, 0, 32, 0.0, 0.0, 1.0, 0.3, 1.0, "float32", False)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One site, in all its lives.

    Attributes:
        step: The seconds of a step.
        batch: Its tokens a step, which are also its examples, or 0 if it gives none.
        evaluates: Its seconds of evaluation, in every tenth round.
    """

    name: str
    step: float = STEP
    link: Link = Link()
    batch: int = 0
    evaluates: float = 0.0
    takes: bool = False


@dataclasses.dataclass
class World(Universe):
    """Sites train for `rounds`, which with `has_length` the run knows as its `steps`."""

    overlap: int = 0
    rounds: int = 30
    quorum: int = 1
    every: int = EVERY
    grace: float = GRACE
    has_length: bool = False
    keep_every: int = 0
    format: int = 2
    shared_bytes: int = 16
    patience: float = 3000

    def __post_init__(self):
        super().__post_init__()
        self.timing = Timing(self.every, self.overlap)
        self.terms = Terms(
            self.timing, self.size_at, self.shared_bytes, lambda *_: 1.0, numbers=lambda step: {}
        )
        self.finished, self.lives, self.history = {}, {}, []
        self.restarts, self.errors = self.faults.crash > 0, {}
        self.agreement, self.conservation = auditors.Agreement(), auditors.Conservation(self)

    def size_at(self, top_k):
        return self.payload_bytes * (top_k or 32) // 32

    def draft(self, founder):
        steps = int(self.rounds * self.every * self.has_length)
        own = {"steps": steps, "keep_every": self.keep_every, "local_demo": LOCAL_DEMO}
        return Run(self.format, 0, self.every, {}, Snapshot([]), founder, **own)

    def start(self, plan, time=0.0, checkpoint=None):
        def begin():
            life = Life(self, Plan(plan) if isinstance(plan, str) else plan, checkpoint)
            self.lives[life.name] = life
            self.history.append(life)
            life.start(life.main)

        self.at(time, begin)

    def amend(self, time, **changes):
        """An operator's attempt, which may be refused or cut off."""

        def post():
            with contextlib.suppress(ValueError, OSError, Killed):
                store = Store(Wire(operator, Link()), operator)
                run = _history.require_run(store)
                _amendments.post(store, run, _records.Amendment(**changes))

        operator = Clock(self)
        self.at(time, lambda: operator.start(post))

    def run(self):
        self.run_until(self.patience)
        assert all(life.is_over for life in self.history), "the run is stuck"
        return self

    def manifest(self, number):
        data = self.objects.get(f"c/{number}")
        return data and _records.read(_records.Manifest, data, "")

    def manifests(self, first=0):
        return list(itertools.takewhile(bool, map(self.manifest, itertools.count(first))))


class Life(Clock):
    """One process of a site, with the loop that a user would write.

    Attributes:
        ends: When it began each round.
        steps: Each step that it took, with the time at its end.
    """

    def __init__(self, world, plan, checkpoint):
        super().__init__(world)
        self.plan, self.name, self.checkpoint = plan, plan.name, checkpoint
        self.wire, self.last_step = Wire(self, plan.link), world.rounds * world.every
        self.ends, self.steps, self.rates, self._tokens = {}, {}, {}, 0
        self.learner = self.member = None

    def main(self):
        world = self.world
        try:
            self._train()
        except (Killed, OSError):  # a site that cannot reach the store on joining gives up
            if world.restarts:
                kept = self.checkpoint if world.random.random() < 0.7 else None
                world.start(self.plan, self.now() + world.random.uniform(0, 4), kept)
        except RuntimeError as error:
            if not isinstance(error, Stopped) and "cannot catch up" not in str(error):
                raise
            world.errors[self.name] = error
        self.kill()

    def _report(self):
        tokens, self._tokens = self._tokens, 0
        return Offer(tokens=tokens, place=self.dealer.place)

    def _join(self):
        world, store = self.world, Store(self.wire, self)
        store.may_vanish = world.restarts
        self.lease = Lease(store, self.name, world.grace)
        self.learner = learner = Chain(self, world.random.randbytes(16))
        if self.checkpoint:
            self.learner = dataclasses.replace(self.checkpoint, life=self, restored=self.checkpoint)
        run = _history.read_run(store) or _founding.found(
            store, call, learner, world.draft(self.name), {}
        )
        # The library founds no run of format 1, which has no prefix for milestones.
        for key in list(world.objects.below["m"]) * (world.format == 1):
            world.objects.store(key.removeprefix("m/"), world.objects[key])
        wishes = Wishes(self.name, world.quorum, world.grace, keep_pace=True)
        self.member = Member(run, world.terms, wishes, self.lease, call, self._report)
        self.dealer = Dealer(store, self.name, call)
        self.member.enter(self.learner)

    def _train(self):
        self._join()
        world, member, learner = self.world, self.member, self.learner
        while True:
            if learner.steps >= member.due:
                member.advance(learner)
                self.ends.setdefault(learner.round, self.now())
            step = world.timing.step(learner.round, learner.steps)
            if member.ended or (step >= self.last_step and not world.has_length):
                break
            self._take_step(learner)
            member.pacing.pace = self.plan.step
        world.finished[self.name] = learner.shared
        member.leave(learner.round, 2 * world.grace, finished=True)
        self.lease.release()

    def _take_step(self, learner):
        plan, audit = self.plan, self.world.conservation
        examples = self.dealer.take(plan.batch) if plan.takes else ()
        evaluates = learner.round % 10 == 9 and not learner.steps
        self.sleep(plan.step + plan.evaluates * evaluates)
        step = audit.new_step(plan, examples)
        self.steps[step], self._tokens = self.now(), self._tokens + plan.batch
        learner.steps, learner.progress = learner.steps + 1, learner.progress | {step}
        self.dealer.trained(None)
        if self.world.random.random() < 0.05:
            self.checkpoint = dataclasses.replace(learner)


def call(fn):
    return fn()


@dataclasses.dataclass
class Chain:
    """A learner whose shared weights are a hash of all rounds, and whose progress is its steps.

    Attributes:
        restored: The checkpoint that this life began from.
        skipped: Whether it has loaded a snapshot since it last dropped its progress.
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
    skipped: bool = False

    @property
    def world(self):
        return self.life.world

    def check(self):
        return 1.0, float(self.shared[0]), float(self.shared[1])

    def encode(self, top_k):
        size = self.world.size_at(top_k) - _format.HEADER_BYTES
        return self.world.conservation.encode(self).ljust(size, b"\0"), 1.0

    def scores(self, sealed):
        return [0.08] * len(sealed.parcels)

    def land(self, sealed):
        manifest = sealed.manifest
        self.world.agreement.witness(self.applied, self.shared)
        self.world.conservation.land(sealed)
        digests = repr([(e.sha256, e.share) for e in manifest.entries] + [manifest.numbers])
        self.shared = hashlib.sha256(self.shared + digests.encode()).digest()[:16]
        self.world.agreement.witness(self.applied + 1, self.shared)

    def settle(self, payload, top_k, age):
        self.progress -= self.world.conservation.settle(self, payload, age)

    def forget(self, everything):
        self.world.conservation.drop(self, everything)
        self.progress, self.skipped = frozenset(), False

    def read_outbox(self):
        return self.outbox

    def write_outbox(self, payload):
        fits = self.world.overlap and len(payload or b"") <= self.world.payload_bytes
        self.outbox = payload if fits else None

    def follow(self, rate):
        self.life.rates[self.round] = rate

    def jump(self):
        pass

    def shared_leaves(self):
        filling = hashlib.shake_128(self.shared).digest(self.world.shared_bytes - 16)
        return [memoryview(self.shared + filling)]

    def load(self, mend):
        mend(0, memoryview(leaf := bytearray(self.shared_leaves()[0])))
        self.shared, self.skipped = bytes(leaf[:16]), True
