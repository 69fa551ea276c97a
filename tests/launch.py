"""Real processes, joined over loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def environment():
    """As a user's shell has it: no device count, and no proxy between the processes."""
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    kept.pop("JAX_NUM_CPU_DEVICES", None)
    paths = [str(ROOT), str(ROOT / "examples"), kept.get("PYTHONPATH")]
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_together(commands, logs, seconds=300):
    """Each Python command's exit code and output. One that outlives `seconds` fails the test."""
    paths = [logs / f"rank{rank}.log" for rank in range(len(commands))]
    with contextlib.ExitStack() as stack:
        processes = []
        for command, path in zip(commands, paths, strict=True):
            log = stack.enter_context(path.open("w"))
            process = subprocess.Popen(
                [sys.executable, *map(str, command)], stdout=log, stderr=log, env=environment()
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        codes = [process.wait(seconds) for process in processes]
    return codes, [path.read_text() for path in paths]
