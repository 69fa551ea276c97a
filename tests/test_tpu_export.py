"""Everything lowers for TPUs. Nothing here is compiled for one, or runs on one."""

import jax
import pytest

from benchmarks.domino_model import Workload
from tests.accelerator_steps import MATMULS, OPTIMIZERS, matmul, training_step
from tests.helpers import make_mesh


def exported(fn, *args):
    return jax.export.export(jax.jit(fn), platforms=["tpu"])(*args).mlir_module()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_step(name):
    _, step, args = training_step(OPTIMIZERS[name], make_mesh(dp=2, fsdp=4))
    assert exported(step, *args).count("stablehlo.all_gather") == 1 + (name == "zero_one_adam")


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls_keep_their_fences(name):
    assert "optimization_barrier" in exported(*matmul(name, make_mesh(tp=4), backward=True))


def test_transformer_keeps_its_fences():
    assert "optimization_barrier" in exported(*Workload(layers=1).step(2, make_mesh(tp=4)))
