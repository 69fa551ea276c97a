"""One of two processes, each a worker of two devices, that resume every optimizer's checkpoints."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import demo_optax as dx
from tests.contract.cases import CASES, GRADS, PARAMS, PHASES, loop_on
from tests.helpers import at, save


def main(address, rank, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    loops = {name: loop_on(name, dp=2, fsdp=2) for name in CASES}
    fresh = {name: [loop.start(PARAMS)] * len(PHASES) for name, loop in loops.items()}
    saved = dx.restore(folder / "saved", fresh)
    ends = {
        name: [
            loop.run(*resumed, at(GRADS, np.s_[step:, :2]))[-1]
            for step, resumed in zip(PHASES, saved[name], strict=True)
        ]
        for name, loop in loops.items()
    }
    save(folder / "ends", ends)

    # Only the second process finds no checkpoint, and then a damaged one.
    for other, cause in [("missing", "does not exist"), ("damaged", "is damaged")]:
        with pytest.raises(OSError, match=cause if rank else "Process 1 could not restore"):
            dx.restore(folder / (other if rank else "saved"), fresh)
    resized = {name: [loop_on(name, dp=4).start(PARAMS)] * len(PHASES) for name in CASES}
    save(folder / "resized", dx.restore(folder / "saved", resized))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
