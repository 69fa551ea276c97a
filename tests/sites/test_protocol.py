"""What holds under any interleaving, and what faults cost, on a simulated clock."""

import dataclasses

import pytest

from demo_optax.sites._store import Stopped
from tests.sites import auditors
from tests.sites.simulation import EVERY, GRACE, STEP, Faults, Link, World

ROUND = EVERY * STEP
both_delays = pytest.mark.parametrize("delay", [0, 1])


def three_sites(seed=0, faults=None, delay=0, rounds=30, quorum=1):
    world = World(seed, faults or Faults(), delay, rounds, quorum)
    for name in "abc":
        world.start(name)
    return world


def stormy(seed, **more):
    """Sites on unequal links, through a storm and then a calm."""
    faults = Faults(lost=0.03, crash=0.002, pause=0.002, false_conflict=0.1, **more)
    world = World(seed, faults, delay=seed % 2, rounds=40, quorum=1 + seed % 3 // 2)
    for name, link in zip("abc", (Link(), Link(0.02, 4, 20), Link(0.005, 10, 8)), strict=True):
        world.start(name, link=link)

    def calm_down():
        if world.manifest(13):
            world.faults = Faults(jitter=0)
        else:
            world.at(world.time + 1, calm_down)

    world.at(0, calm_down)
    return world.run()


@pytest.mark.parametrize(
    "seeds",
    [range(16), pytest.param(range(16, 100), marks=pytest.mark.slow)]
    + [pytest.param(range(n, n + 100), marks=pytest.mark.sweep) for n in range(100, 2000, 100)],
    ids=str,
)
def test_in_any_storm_sites_agree_and_each_step_lands_at_most_once(seeds):
    for seed in seeds:
        world = stormy(seed)
        end = world.agreement.history[world.rounds - world.delay]
        assert world.finished == dict.fromkeys("abc", end), seed
        auditors.check_liveness(world)


def test_the_simulation_finds_a_fork_where_there_is_one():
    with pytest.raises(auditors.Violation):
        for seed in range(60):
            stormy(seed, ignored_condition=1.0)


@both_delays
def test_a_checkpoints_progress_is_not_sent_again_once_an_earlier_life_has_sent_it(delay):
    """Site a dies with its payload in the store, and is back before the round is sealed."""
    world = three_sites(0, Faults(jitter=0), delay, rounds=8, quorum=3)

    def hold_up_b():
        world.lives["b"].paused_until = 40

    def restart_a():
        world.lives["a"].kill()
        world.start("a", world.time, step=10 * STEP, checkpoint=saved[0])

    saved = []
    world.at(4.8, hold_up_b)
    world.at(5.2, lambda: saved.append(dataclasses.replace(world.lives["a"].learner)))
    world.at(30, restart_a)
    dropped = world.run().conservation.dropped
    assert saved[0].progress & dropped and saved[0].progress <= world.conservation.landed.keys()


def kill(world):
    world.lives["a"].kill()


def pause(world):
    world.lives["a"].paused_until = world.time + 5 * GRACE


def restart(world):
    kill(world)
    world.start("a", world.time + 1)


def join(world):
    world.start("d", world.time)


@both_delays
@pytest.mark.parametrize("time", [20.1, 20.8, 21.5])
@pytest.mark.parametrize("event", [kill, pause, restart, join])
def test_an_event_costs_the_others_one_grace_at_most(event, time, delay):
    calm, world = (three_sites(0, Faults(jitter=0), delay) for _ in range(2))
    calm.run()
    world.at(time, lambda: event(world))
    # The sites also take turns to seal, and poll.
    assert world.run().lives["b"].ends[30] - calm.lives["b"].ends[30] < GRACE + ROUND / 2
    everyone = {kill: "bc", join: "abcd"}.get(event, "abc")
    assert [(e.name, e.steps) for e in world.manifest(28).entries] == [(n, EVERY) for n in everyone]


@both_delays
def test_a_late_site_keeps_its_progress_and_sends_it_later(delay):
    world = three_sites(0, Faults(jitter=0), delay)
    world.at(20.8, lambda: pause(world))
    audit = world.run().conservation
    assert any("a" not in world.manifest(number).names for number in range(28))
    assert not audit.dropped and audit.landed.keys() >= set(world.lives["a"].steps[: -2 * EVERY])


@both_delays
def test_no_one_waits_for_a_site_that_has_left(delay):
    calm, world = (three_sites(0, Faults(jitter=0), delay) for _ in range(2))
    world.at(1, lambda: setattr(world.lives["a"], "last_round", 10))
    assert world.run().lives["b"].ends[30] < calm.run().lives["b"].ends[30] + GRACE / 4
    assert world.manifest(10).names == ["b", "c"]


def test_a_site_whose_name_was_taken_while_it_slept_stops():
    world, first_life = three_sites(0, Faults(jitter=0)), []
    world.at(20, lambda: (first_life.append(world.lives["a"]), pause(world)))
    world.start("a", 21)
    world.run()
    assert isinstance(first_life[0].ended, Stopped) and max(first_life[0].ends.values()) < 21
    assert [entry.incarnation for entry in world.manifest(29).entries] == [1, 0, 0]


def test_a_round_waits_for_its_links_unless_it_has_a_delay():
    def seconds_a_round(delay):
        world = World(0, Faults(jitter=0), delay, 30)
        for name in "abc":
            world.start(name, link=Link(latency=0.02, up=2, down=4))
        ends = world.run().lives["a"].ends
        auditors.check_liveness(world)
        return (ends[30] - ends[10]) / 20

    # Half a second up, and half a second for the others' two payloads.
    assert ROUND + 1 < seconds_a_round(0) < ROUND + 2
    assert seconds_a_round(1) == pytest.approx(ROUND, rel=0.05)


@both_delays
def test_a_site_at_half_speed_takes_half_the_steps(delay):
    calm, world = three_sites(delay=delay).run(), World(0, Faults(), delay, 30)
    for name, step in zip("abc", (STEP, STEP, 2 * STEP), strict=True):
        world.start(name, step=step)
    assert world.run().lives["a"].ends[30] < 1.1 * calm.lives["a"].ends[30]
    for number in range(2, 29):
        assert [entry.steps for entry in world.manifest(number).entries] == [8, 8, 4]


@both_delays
def test_the_run_outlives_its_store_and_all_its_sites(delay, caplog):
    world = three_sites(delay=delay, quorum=2)
    world.at(10, lambda: setattr(world, "away_until", 70))
    world.at(90, lambda: [life.kill() for life in world.lives.values()])
    world.start("c", 100)
    world.start("b", 130)
    assert world.run().finished == dict.fromkeys("bc", world.agreement.history[30 - delay])
    assert "Waiting for the store, which is away: no reply" in caplog.text
    assert "has c, and needs a quorum of 2. Waiting for a, b." in caplog.text


@both_delays
def test_an_old_run_costs_and_stores_no_more_than_a_young_one(delay):
    def costs(rounds):
        world = three_sites(delay=delay, rounds=rounds).run()
        kept = [key for key in world.objects if key[0] in "psw"]
        return world.lives["a"].operations / rounds, len(kept)

    (young, kept_young), (old, kept_old) = costs(44), costs(444)
    assert old < 1.1 * young and kept_old == kept_young < 60
