"""Writes a checkpoint of today's format: python -m tests.contract.keep_checkpoint FOLDER."""

import sys
from pathlib import Path

import jax

from tests.contract.cases import CASES, MIDDLE, WORKERS, standard_run
from tests.helpers import save

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", WORKERS)
    runs = {name: standard_run(name)[1][MIDDLE] for name in CASES}
    tree = {name: {"params": params, "state": state} for name, (params, state) in runs.items()}
    save(Path(sys.argv[1]).resolve(), tree)
    # Orbax writes the absolute path here.
    Path(sys.argv[1], "commit_success.txt").write_text("")
