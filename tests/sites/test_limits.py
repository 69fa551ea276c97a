"""A run that is full, a site that may not delete, and what a killed site leaves behind."""

import pytest

import demo_optax as dx
from demo_optax.sites.store import records
from demo_optax.sites.store.heartbeats import NameLease
from demo_optax.sites.store.store import Store
from tests.sites.helpers import diloco, train
from tests.sites.simulation import Plan, World
from tests.support.virtual_clock import Clock, Link, Universe, Wire


def test_a_site_beyond_the_most_is_refused_until_one_has_left_or_died(monkeypatch):
    monkeypatch.setattr(records, "MOST_SITES", 4)
    world, leases, refusals = Universe(), {}, {}

    def join(time, name):
        clock = Clock(world)

        def claim():
            try:
                leases[name] = NameLease(Store(Wire(clock, Link()), clock), name, grace=4.0)
            except ValueError as error:
                refusals[name] = str(error)

        world.at(time, lambda: clock.start(claim))

    for name in "fedcb":  # At the same moment.
        join(0, name)
    join(10, "a")
    world.at(20, lambda: leases["b"].store.runtime.start(leases["b"].release))
    join(21, "after a farewell")
    world.at(30, lambda: leases["c"].store.runtime.kill())
    join(31, "after a death")
    world.at(40, lambda: leases["d"].store.runtime.kill())
    join(41, "d")
    join(50, "one more")
    world.run_until(60)
    assert refusals.keys() == {"f", "a", "one more"} and leases["d"].sender.incarnation == 1
    assert "has 4 sites running, which is the most" in refusals["a"]


@pytest.mark.parametrize("others", ["", "b"])
def test_a_site_that_may_not_delete_leaves_the_cleaning_to_others(others, monkeypatch, caplog):
    delete = Wire.delete

    def refuse_one_site(wire, key):
        if wire.clock.name == "a":
            raise PermissionError("AccessDenied")
        delete(wire, key)

    monkeypatch.setattr(Wire, "delete", refuse_one_site)
    world = World(rounds=80, has_length=True)
    world.start("a")  # It has the faster uplink, so it writes the first snapshots.
    for name in others:
        world.start(Plan(name, link=Link(up=20)))
    assert world.run().finished.keys() == {"a", *others}
    assert caplog.text.count("leaves it to others to delete") == 1
    oldest = min(int(key.split("/")[1]) for key in world.objects.below["p"])
    assert oldest > 50 if others else oldest == 0


def test_the_next_site_to_join_removes_half_written_files_and_no_others(tmp_path):
    with dx.sites.join(tmp_path, diloco(), name="a") as site:
        train(site, 2)
    half_written = [tmp_path / name for name in ("c/1#123", "n/61/0#4", "run.json#5")]
    users = [tmp_path / name for name in ("notes#1", "c/notes#2")]
    for path in half_written + users:
        path.write_bytes(b"x")
    dx.sites.join(tmp_path, diloco(), name="a").close()
    assert [path for path in half_written + users if path.exists()] == users
