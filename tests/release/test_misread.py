"""Stores and states that began with an old reading of their model go on."""

import shutil

import jax
import numpy as np
import pytest

import demo_optax as dx
from tests.helpers import Loop, assert_close, assert_equal, make_mesh, restore_on_host
from tests.launch import ROOT
from tests.release import misread


@pytest.fixture
def kept(tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/releases/092c424/misread.zip", tmp_path)
    return tmp_path


@pytest.mark.long
def test_a_store_keeps_its_reading_and_its_site_resumes_to_the_same_weights(kept):
    today = {x.path: x.matrices for x in dx.plan(misread.recipe(), misread.PARAMS).leaves}
    assert today["conv.weight"] == (1, 16, 24) and today["A_log"] == (1, 1, 32)
    loaded = dx.sites.load(kept / "store", misread.recipe(), misread.PARAMS)
    assert_close(loaded, dict(np.load(kept / "loaded.npz")))
    assert_close(misread.run_site(kept, misread.END).shared, dict(np.load(kept / "end.npz")))


@pytest.mark.long
@pytest.mark.parametrize("name, field", [("local_demo", "progress"), ("demo", "residual")])
def test_a_meshs_state_is_carried_over_with_all_that_was_not_sent(name, field, kept):
    def unsent(state):
        leaves = jax.tree.leaves_with_path(state)
        return [x for path, x in leaves if field in jax.tree_util.keystr(path)]

    loop, old = Loop(misread.ON_A_MESH[name](), make_mesh(dp=2)), restore_on_host(kept / name)
    params, fresh = loop.start(misread.PARAMS)
    state = dx.restore(kept / name, fresh)
    assert_equal(dx.resize_workers(old, fresh), state)
    assert len(unsent(old)) == len(misread.SHAPES)
    assert_equal(unsent(state), unsent(old))
    moved, _ = loop.run(params, state, {key: x[:4] for key, x in misread.GRADS.items()})[-1]
    assert all(0 < np.abs(moved[key] - params[key]).max() < 10 for key in params)
