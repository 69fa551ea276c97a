"""What holds under any interleaving, and what faults cost, on a simulated clock."""

import pytest

from tests.sites.simulation import EVERY, GRACE, STEP, Faults, Fork, World

ROUND = EVERY * STEP
both_delays = pytest.mark.parametrize("delay", [0, 1])


def three_sites(seed=0, faults=None, delay=0, rounds=30, quorum=1):
    world = World(seed, faults or Faults(), delay, rounds, quorum)
    for name in "abc":
        world.start(name)
    return world


def stormy(seed, **more):
    faults = Faults(lost=0.03, crash=0.002, pause=0.002, false_conflict=0.1, **more)
    return three_sites(seed, faults, delay=seed % 2, rounds=20, quorum=1 + seed % 3 // 2).run()


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(50, 2000, 50))]
)
def test_no_two_sites_ever_apply_different_rounds(first):
    for seed in range(first, first + 50):
        world = stormy(seed)
        end = world.history[world.rounds - world.delay]
        assert world.finished == dict.fromkeys("abc", end), seed


def test_the_simulation_finds_a_fork_where_there_is_one():
    with pytest.raises(Fork):
        for seed in range(60):
            stormy(seed, ignored_condition=1.0)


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
    assert world.run().finished == dict.fromkeys("bc", world.history[30 - delay])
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
