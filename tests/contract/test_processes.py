"""Every optimizer resumes in new processes, over gloo, and ends where one process does."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import demo_optax as dx
from tests.contract.cases import CASES, GRADS, PARAMS, PHASES, loop_on
from tests.helpers import assert_equal, at, save
from tests.launch import free_address, run_together


@pytest.mark.slow
def test_two_processes_resume_bit_exactly_in_every_phase(tmp_path):
    saved, expected = {}, {}
    for name in CASES:
        loop = loop_on(name, dp=2, fsdp=2)
        history = loop.run(*loop.start(PARAMS), at(GRADS, np.s_[:, :2]))
        saved[name] = [history[step - 1] for step in PHASES]
        expected[name] = [history[-1]] * len(PHASES)
    save(tmp_path / "saved", saved)
    for path in shutil.copytree(tmp_path / "saved", tmp_path / "damaged").glob("**/d/*"):
        path.write_bytes(b"")

    command = ["-m", "tests.contract.resume_in_process", free_address()]
    codes, logs = run_together([[*command, rank, tmp_path] for rank in range(2)], tmp_path)
    assert codes == [0, 0], logs
    assert_equal(ocp.StandardCheckpointer().restore(tmp_path / "ends", expected), expected)
    resized = {name: [loop_on(name, dp=4).start(PARAMS)] * len(PHASES) for name in CASES}
    assert_equal(dx.restore(tmp_path / "resized", resized), dx.resize_workers(saved, resized))
