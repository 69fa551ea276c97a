"""Generated losses on generated meshes: no abort, no wrong value, and nothing between workers."""

import pytest

from tests.generated.programs import PASSED, XLAS_FAULT
from tests.launch import run_together

# Each of these once ended the process, or gave a wrong gradient.
ONCE_FAILED = [27, 38, 59, 65, 84, 114, 293, 305]


def check(seeds, folder):
    codes, (log,) = run_together([["-m", "tests.generated.programs", *seeds]], folder, 380)
    assert codes == [0], log[-5000:]
    assert log.count(PASSED) + log.count(XLAS_FAULT) == len(seeds)
    return log.count(XLAS_FAULT)


@pytest.mark.long
def test_a_few_dozen(tmp_path):
    assert check([*range(26), 28, 30, 33, 72, 73, 80, *ONCE_FAILED], tmp_path) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_a_thousand(first, tmp_path):
    assert check(range(first, first + 100), tmp_path) <= 2
