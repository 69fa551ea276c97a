"""A site whose payloads oppose the others', on a regression in which no site calls `take`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from demo_optax.sites.protocol import guard
from demo_optax.sites.store import records
from demo_optax.sites.store.records import LossHistory, SiteRecord
from tests.sites.simulation import World
from tests.support import site_processes, tiny_model
from tests.support.virtual_sites import VirtualRun, VirtualSite

SOLUTION = np.random.default_rng(0).standard_normal((64, 32), np.float32) / 8
ROUNDS = 40


@dataclasses.dataclass(frozen=True)
class Regression:
    """With a `sign` of -1, a healthy site has the opposite targets."""

    seed: int = 0
    sign: float = 1.0

    def params(self):
        return {"head": jnp.zeros(SOLUTION.shape)}

    def batch(self, indices, harm):
        rng = np.random.default_rng([self.seed, int(indices[0])])
        x = rng.standard_normal((32, 64), np.float32)
        y = self.sign * x @ SOLUTION + 0.1 * rng.standard_normal((32, 32), np.float32)
        return x, y, -1.0 if harm else 1.0

    def validate(self, params):
        return float(np.mean((params["head"] - SOLUTION) ** 2))


@pytest.fixture(scope="module")
def beside_three():
    """Trains three healthy sites, and those that it is given."""
    steps = ROUNDS * site_processes.ROUNDS["every"]
    recipe = tiny_model.recipe(0.01, steps, **site_processes.ROUNDS)
    run = VirtualRun(
        Regression(), recipe, steps, lambda p, x, y: jnp.mean((x @ p["head"] - y) ** 2)
    )

    def train(*others, **options):
        sites = [VirtualSite(name, task=Regression(i)) for i, name in enumerate("abc")]
        sites = [dataclasses.replace(x, takes=False, **options) for x in (*sites, *others)]
        return run.train(sites)

    return train


def guarded_rounds(outcome, name):
    return [x.round for x in outcome.manifests if x.sites[name].suspect]


@pytest.mark.slow
def test_a_site_that_flips_its_gradient_from_its_first_step_does_no_harm(beside_three):
    without = beside_three().loss
    for gives_its_loss in (True, False):
        flipped = VirtualSite("x", harm="flipped sign", task=Regression(3))
        outcome = beside_three(flipped, gives_its_loss=gives_its_loss)
        assert outcome.loss < 1.5 * without
        assert guarded_rounds(outcome, "x") == list(range(1, ROUNDS))
        assert not any(guarded_rounds(outcome, name) for name in "abc")


@pytest.mark.slow
def test_a_site_that_flips_later_stays_guarded_though_its_loss_falls_again(beside_three):
    outcome = beside_three(VirtualSite("x", harm="flipped sign", harm_from=12, task=Regression(3)))
    first, *_ = rounds = guarded_rounds(outcome, "x")
    assert rounds == list(range(first, ROUNDS))


@pytest.mark.slow
def test_a_healthy_site_with_the_opposite_targets_keeps_its_weight(beside_three):
    outcome = beside_three(VirtualSite("x", task=Regression(3, sign=-1.0)))
    assert outcome.manifests[-1].sites["x"].score < -0.1
    assert set(guarded_rounds(outcome, "x")) <= {1, 2, 3}


@pytest.mark.parametrize("has_the_sign", [True, False])
def test_a_run_keeps_the_guard_that_it_began_with(has_the_sign):
    def scored(score, climb):
        losses = LossHistory(1.0, 1.0, 1.0, good_rounds=0, usual_climb=climb)
        return SiteRecord(score=score, last_score=score, scored=1, losses=losses)

    run = records.replace(World().draft("a"), guards_opposed_sites=has_the_sign)
    sites = {"a": scored(0.3, -0.01), "b": scored(0.3, -0.01), "x": scored(-0.3, 0.01)}
    before = dict.fromkeys(sites, SiteRecord())
    after = guard.updated(run, before, sites, dict.fromkeys(sites, 1.0))
    assert [site.suspect for site in after.values()] == [False, False, has_the_sign]


def test_a_site_that_once_agreed_is_not_guarded_if_its_rounds_are_too_short_to_show_a_climb():
    healthy = SiteRecord(score=0.3, last_score=0.3, scored=30)
    risen = LossHistory(first=1.0, mean=2.0, lowest=1.0, good_rounds=0)
    other_data = SiteRecord(score=-0.3, last_score=-0.3, scored=30, opposed=9, losses=risen)
    sites = {"a": healthy, "b": healthy, "x": other_data}
    run = records.replace(World().draft("a"), guards_opposed_sites=True)
    assert not guard.updated(run, sites, sites, dict.fromkeys(sites, 1.0))["x"].suspect
