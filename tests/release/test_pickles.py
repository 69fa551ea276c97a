"""States that a release pickled still load, and go on."""

import pickle
import zlib
from pathlib import Path

import jax
import pytest
from flax import linen

from tests.helpers import assert_equal
from tests.release import pickles

FILE = Path(__file__).parents[1] / "data" / "releases" / "534fd55" / "pickles.zlib"


@pytest.mark.parametrize("name", pickles.OPTIMIZERS)
def test_a_pickled_state_loads_and_goes_on(name):
    pickled, leaves = pickle.loads(zlib.decompress(FILE.read_bytes()))[name]
    state = pickle.loads(pickled)
    assert_equal(jax.tree.leaves(state), leaves)
    tx, params, grads = pickles.start(name)
    specs = [linen.get_partition_spec(x) for x in (state, jax.eval_shape(tx.init, params))]
    assert jax.tree.leaves(specs[0]) == jax.tree.leaves(specs[1])
    _, after = jax.eval_shape(tx.update, grads, state, params)
    assert jax.tree.structure(after) == jax.tree.structure(state)
