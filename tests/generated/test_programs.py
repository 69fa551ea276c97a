"""Generated losses on generated meshes: no abort, no wrong value, and nothing between workers."""

import pytest

from tests.generated.programs import PASSED, XLAS_FAULT
from tests.launch import run_together

# Left to XLA, these end the process or get a wrong gradient. So do 9, 18 and 27.
HARD = [96, 132, 199, 217]


def check(seeds, folder):
    codes, (log,) = run_together([["-m", "tests.generated.programs", *seeds]], folder, 380)
    assert codes == [0], log[-5000:]
    assert log.count(PASSED) + log.count(XLAS_FAULT) == len(seeds)
    return log.count(XLAS_FAULT)


@pytest.mark.long
def test_a_few_dozen(tmp_path):
    assert check([*range(32), *HARD], tmp_path) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_a_thousand(first, tmp_path):
    assert check(range(first, first + 100), tmp_path) <= 2
