"""The commands for a GPU, at a tiny size on the CPU."""

import json
import math
import sys

import numpy as np
import pytest

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import checks, llama, training


def test_each_check_can_fail():
    same = np.ones((2, 100), np.float32)
    last_bit = same.copy()
    last_bit[1, 0] = np.nextafter(same[1, 0], 2, dtype=np.float32)

    def failed(*runs):
        return [name for name, value in checks.compare(*runs, 0.03).items() if value == "NO"]

    assert failed(same, same, same) == []
    assert failed(1.1 * same, same, same) == failed(same * np.nan, same, same) == ["like the CPU"]
    assert failed(same, same, last_bit) == ["repeats bit for bit"]
    assert failed(same, last_bit, last_bit) == ["workers agree"]


@pytest.mark.slow
def test_the_checks_and_timings_give_one_record(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--tiny", "--out", str(tmp_path / "record.json")])
    command.main()
    record = json.loads((tmp_path / "record.json").read_text())
    assert [row["optimizer"] for row in record["Checks"]] == list(checks.OPTIMIZERS)
    times = {row["update"]: row["ms"] for row in record["Update and apply"]}
    assert list(times) == list(command.TIMED)
    for row in record["Targets for an H100"]:
        assert row["ratio"] == pytest.approx(times[row["update"]] / times[row["against"]], rel=0.02)
    assert [row["update"] for row in record["Targets for an H100"]] == list(command.TARGETS)
    assert [row["optimizer"] for row in record["A site"]] == list(llama.OPTIMIZERS)


def test_a_card_gets_the_largest_llama_that_it_holds_and_each_target_can_fail():
    assert [llama.largest_that_fits(gb * 1e9) for gb in (16, 60, 140)] == ["135M", "1.1B", "3B"]

    def met(step, sync):
        site = {"optimizer": "site", "step, s": step, "a round's sync, s": sync}
        rows = [row | {"model": "1.1B"} for row in (site, {"optimizer": "AdamW", "step, s": 2.0})]
        return [row["met"] for row in llama.verdicts(rows)]

    assert met(2.05, 1.5) == ["yes", "no"] and met(2.2, 0.5) == ["no", "yes"]


@pytest.mark.slow
def test_the_training_resumes_to_the_same_loss(tmp_path, monkeypatch):
    def runs(folder):
        training.main(["--tiny", "--out", str(tmp_path / folder)])
        return json.loads((tmp_path / folder / "training.json").read_text())["Runs"]

    whole, batch, seen = runs("whole"), training.text.batch, []
    assert len(whole) == 3 and all(float(row["loss"]) < math.log(256) for row in whole)

    def batch_or_stop(*args):
        seen.append(args[-1])
        if len(seen) == 12:
            raise KeyboardInterrupt
        return batch(*args)

    monkeypatch.setattr(training.text, "batch", batch_or_stop)
    monkeypatch.setattr(training, "GUESSES", {"local_demo": training.GUESSES["local_demo"]})
    with pytest.raises(KeyboardInterrupt):
        runs("stopped")
    assert runs("stopped") == runs("stopped") == whole[:1]
    assert seen == [*range(12), *range(8, 16)]
