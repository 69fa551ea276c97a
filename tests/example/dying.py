"""train_lm.py with a signal: python -m tests.example.dying {step,save,term} STEP FLAGS..."""

import os
import signal
import sys
import time

import orbax.checkpoint as ocp
import train_lm
from lm import checkpoints, options, text


class FatalWrite:
    """A part of a save that never ends, so that the other process cannot complete the save."""

    def __init__(self, folder, step):
        self.folder, self.step = folder, step

    def result(self, timeout=None):
        while not any(self.folder.glob(f"{self.step}*")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    during, fatal_step, args = sys.argv[1], int(sys.argv[2]), options.parse(sys.argv[3:])
    batch, save, managers, fatal_writes = text.batch, checkpoints.save, [], []
    async_save = ocp.StandardCheckpointHandler.async_save

    def batch_or_die(*inputs):
        if during == "step" and inputs[-1] == fatal_step:
            managers[-1].wait_until_finished()
            os.kill(os.getpid(), signal.SIGKILL)
        if during == "term" and inputs[-1] == fatal_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return batch(*inputs)

    def save_or_die(manager, params, opt_state, log):
        managers.append(manager)
        if during == "save" and len(log["train_loss"]) == fatal_step:
            fatal_writes.append(FatalWrite(manager.directory, fatal_step))
        save(manager, params, opt_state, log)

    async def start_writes(*inputs, **named):
        return [*await async_save(*inputs, **named), *fatal_writes]

    text.batch, checkpoints.save = batch_or_die, save_or_die
    ocp.StandardCheckpointHandler.async_save = start_writes
    train_lm.main(args)
