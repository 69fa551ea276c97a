"""Needs no Flax, so that it also runs on the newest JAX, whose host memory differs."""

import pytest

import demo_optax as dx
from tests.helpers import assert_equal
from tests.sites.helpers import local_demo, train


@pytest.mark.usefixtures("as_on_a_card")
def test_what_a_step_passed_on_in_the_hosts_memory_comes_back_for_a_round(tmp_path):
    with dx.sites.join(tmp_path, local_demo(), name="a", steps=4, donate=True) as site:
        params, state = train(site, 4)
    assert state.outer.trace["w"].sharding.memory_kind == "pinned_host"
    assert_equal(params, dx.sites.load(tmp_path))
