"""The example on two real processes, of which one dies."""

import json
import signal

import pytest

from tests.helpers import assert_equal, restore_on_host
from tests.launch import ROOT, free_address, run_together

EXAMPLE = [ROOT / "examples" / "train_lm.py"]


@pytest.mark.slow
def test_killed_processes_resume_to_the_result_of_one_process(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    out = tmp_path / "two"
    flags = ["--workers", 2, "--update-rule", "sign"]

    def launch(second):
        cluster = ["--coordinator", free_address(), "--processes", 2, "--timeout", 10]
        shared = [*tiny, *flags, *cluster, "--out", out]
        commands = [[*start, *shared, "--rank", i] for i, start in enumerate((EXAMPLE, second))]
        return run_together(commands, tmp_path, seconds=150)

    def whole_checkpoints():
        return sorted(path.name for path in out.glob("checkpoints/*") if path.name.isdecimal())

    for during, step in (("step", 15), ("save", 20)):
        (survivor, victim), logs = launch(["-m", "tests.example.dying", during, step])
        assert (survivor != 0, victim) == (True, -signal.SIGKILL), logs
        assert whole_checkpoints() == ["10"]
    assert any(out.glob("checkpoints/20*"))

    codes, logs = launch(EXAMPLE)
    assert codes == [0, 0], logs
    assert "Resuming after step 10" in logs[0]
    codes, logs = run_together([[*EXAMPLE, *tiny, *flags, "--out", tmp_path / "one"]], tmp_path)
    assert codes == [0], logs
    one, two = (json.loads((tmp_path / n / "log.json").read_text()) for n in ("one", "two"))
    assert one["train_loss"] == two["train_loss"]
    for item in ("params", "opt_state"):
        assert_equal(
            *(restore_on_host(tmp_path / n / "checkpoints/30" / item) for n in ("one", "two"))
        )
