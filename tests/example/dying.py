"""train_lm.py with a signal: python -m tests.example.dying {step,save,term} STEP FLAGS..."""

import os
import signal
import sys

import train_lm
from lm import checkpoints, options, text

if __name__ == "__main__":
    during, fatal_step, args = sys.argv[1], int(sys.argv[2]), options.parse(sys.argv[3:])
    batch, save, managers = text.batch, checkpoints.save, []

    def batch_or_die(*inputs):
        if during == "step" and inputs[-1] == fatal_step:
            managers[-1].wait_until_finished()
            os.kill(os.getpid(), signal.SIGKILL)
        if during == "term" and inputs[-1] == fatal_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return batch(*inputs)

    def save_or_die(manager, params, opt_state, log):
        save(manager, params, opt_state, log)
        managers.append(manager)
        while during == "save" and len(log["train_loss"]) == fatal_step:
            if any(manager.directory.glob(f"{fatal_step}*")):
                os.kill(os.getpid(), signal.SIGKILL)

    text.batch, checkpoints.save = batch_or_die, save_or_die
    train_lm.main(args)
