"""A site of examples/train_sites.py whose steps take a set time, and which starts on a cue."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
import train_sites
from lm import options, text

if __name__ == "__main__":
    seconds, args = float(sys.argv[1]), options.parse_for_sites(sys.argv[2:])
    batch = text.batch

    def paced_batch(*inputs: Any) -> np.ndarray:
        time.sleep(seconds)
        return batch(*inputs)

    text.batch = paced_batch
    print("Ready", flush=True)
    input()
    weights, loss = train_sites.train(args)
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(weights)])
    print("Result", json.dumps({"loss": loss, "weights": flat.tolist()}), flush=True)
