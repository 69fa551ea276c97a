"""The programs that the benchmarks compare all compute the same model."""

import jax
import numpy as np
import pytest

from benchmarks.domino_model import Workload
from tests.helpers import assert_close, make_mesh


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"sequence_parallel": True, "remat": True}], ids=str)
def test_the_baseline_has_dominos_loss_and_gradients(options):
    sizes = {"width": 16, "hidden": 8, "heads": 2, "layers": 2, "batch": 2, "tokens": 4}
    workload, mesh = Workload(**sizes, dtype="float32", **options), make_mesh(tp=2)

    def results(tiles):
        rng = np.random.default_rng(0)
        step, *inputs = workload.step(tiles, mesh)

        def filled(x):
            return jax.device_put(rng.normal(0, 0.5, x.shape).astype(x.dtype), x.sharding)

        return jax.tree.leaves(jax.jit(step)(*jax.tree.map(filled, inputs)))

    assert_close(results(None), results(2), atol=1e-4)
