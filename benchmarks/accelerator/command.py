"""Runs `demo-optax train` to its end, through a checkpoint, a SIGTERM and a resume."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import demo_optax as dx
from benchmarks import measure
from benchmarks.trainer import speed

_SAVE_EVERY = 8
# So many that the run is far from its end when its first checkpoint has been written.
_STEPS = 128
_MOST_SECONDS = 300


def row(size: str) -> measure.Row:
    """Returns whether each stage held. What the command prints goes to the terminal too."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        speed.write_inputs(folder, speed.SIZES[size])
        flags = {"store": folder / "store", "name": "a", "out": folder / "out", "model": folder}
        flags |= {"cache": folder / "cache", "data": folder / "data.jsonl", "inner": "muon"}
        flags |= {"context": 256, "held-out": 8, "steps": _STEPS, "save-every": _SAVE_EVERY}
        arguments = ["--from-scratch", *(f"--{name}={value}" for name, value in flags.items())]
        first = _train(arguments, stop_at="Saved step")
        second = _train(arguments)
        verdicts = {
            "saves a checkpoint": "Saved step" in first,
            "stops at SIGTERM": "Ended by SIGTERM" in first,
            "resumes": "Restored its own state" in second,
            "ends": "Memory peaked" in second and dx.sites.status(folder / "store").ended,
        }
    held = {name: "yes" if passed else "NO" for name, passed in verdicts.items()}
    return held | {"seconds": time.monotonic() - start}


def _train(arguments: list[str], stop_at: str | None = None) -> str:
    """Returns what the command printed. It gets a SIGTERM when it first prints `stop_at`."""
    # A command that hangs must not use up the time on the GPU.
    limit = ["timeout", "--kill-after=30", "--foreground", str(_MOST_SECONDS)]
    command = [*limit, sys.executable, "-u", "-m", "demo_optax", "train", *arguments]
    printed = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            printed.append(line)
            if stop_at and stop_at in line:
                process.send_signal(signal.SIGTERM)
                stop_at = None
    return "".join(printed)
