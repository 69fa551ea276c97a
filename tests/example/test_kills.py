"""The example on two real processes, of which one dies."""

import json
import signal

import pytest

from tests.helpers import assert_equal, restore_on_host
from tests.launch import ROOT, free_address, run_together

EXAMPLE = [ROOT / "examples" / "train_lm.py"]


@pytest.mark.slow
def test_killed_processes_resume_to_the_result_of_one_process(tiny, tmp_path):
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


def two_ranks(tmp_path, shared, second=EXAMPLE, own=()):
    address = free_address()
    # As behind NAT, rank 0 listens on another address than the one that is dialled.
    cluster = ["--coordinator", address.replace("127.0.0.1", "localhost"), "--bind", address]
    shared = [
        *shared,
        *cluster,
        "--processes",
        2,
        "--startup-timeout",
        100,
        "--out",
        tmp_path / "o",
    ]
    return run_together([[*EXAMPLE, *shared], [*second, *shared, "--rank", 1, *own]], tmp_path, 150)


@pytest.mark.slow
def test_ranks_with_other_flags_are_refused_at_the_start(tiny, tmp_path):
    own = [
        "--learning-rate",
        0.5,
        "--seed",
        1,
        "--top-k",
        3,
        "--steps",
        9,
        "--text",
        ROOT / "LICENSE",
    ]
    codes, logs = two_ranks(tmp_path, tiny, own=own)
    assert codes == [1, 1] and not (tmp_path / "o").exists()
    for log in logs:
        assert "--seed is 0 on rank 0 and 1 on rank 1" in log
        assert all(f"{flag} is " in log for flag in own[::2])


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_and_ends_both(tiny, tmp_path):
    flags = [*tiny, "--workers", 2, "--optimizer", "adamw", "--steps", 99999, "--save-every", 99999]
    codes, logs = two_ranks(tmp_path, flags, ["-m", "tests.example.dying", "term", 5])
    assert codes == [1, 1], logs
    steps = len(json.loads((tmp_path / "o/log.json").read_text())["train_loss"])
    assert steps > 5 and (tmp_path / f"o/checkpoints/{steps}").is_dir()
    assert all(f"SIGTERM, and saved step {steps}." in log for log in logs)
