"""Everything lowers for TPUs. Nothing here is compiled for one, or runs on one."""

import jax
import pytest

from benchmarks.domino_model import Workload
from tests.accelerator_steps import OPTIMIZERS, classic, matmul, training_step
from tests.helpers import make_mesh


def exported(fn, *args):
    return jax.export.export(jax.jit(fn), platforms=["tpu"])(*args).mlir_module()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_training_step(name):
    _, step, args = training_step(OPTIMIZERS[name], make_mesh(dp=2, fsdp=4))
    assert exported(step, *args).count("stablehlo.all_gather") == 1 + (name == "zero_one_adam")


def fences(*step):
    return exported(*step).count("stablehlo.optimization_barrier")


@pytest.mark.parametrize(
    "name, backward, expected", [("row", False, [0, 2, 6]), ("column", True, [0, 4, 8])]
)
def test_each_further_tile_has_a_fence_on_both_sides(name, backward, expected):
    """Backwards, the gradient of the weights is one more tile."""
    mesh = make_mesh(tp=4)
    assert [fences(*matmul(name, mesh, backward, row_tiles=n)) for n in (1, 2, 4)] == expected


@pytest.mark.parametrize("name, each_hop", [("gather", 1), ("scatter", 2)])
def test_each_hop_of_a_ring_is_fenced(name, each_hop):
    counts = [fences(*matmul(name, make_mesh(tp=n))) for n in (2, 4)]
    assert counts == [each_hop, 3 * each_hop]


def test_each_sublayer_of_each_tile_is_fenced_forwards_and_backwards():
    counts = [fences(*classic(layers=n).step(2, make_mesh(tp=4))) for n in (1, 2)]
    assert counts[1] - counts[0] == 2 * 2 * 2


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.slow
def test_a_deep_llama_is_the_program_of_a_shallow_one(sequence_parallel):
    def lines(layers):
        workload = Workload(layers=layers, sequence_parallel=sequence_parallel, remat=True)
        return exported(*workload.step(2, make_mesh(tp=8))).count("stablehlo.")

    assert lines(32) == lines(4) > 100
