import json

import jax
import pytest
import train_lm
from lm import options


@pytest.fixture
def tiny():
    return [
        *("--width", "16", "--heads", "2", "--layers", "1", "--context", "16"),
        *("--batch", "16", "--steps", "30", "--save-every", "10"),
    ]


@pytest.fixture
def train(tiny):
    """Runs the example in this process, whose eight devices its mesh must use."""

    def run(out, *flags):
        with jax.set_mesh(None):
            train_lm.main(options.parse([*tiny, "--out", str(out), *map(str, flags)]))
        return json.loads((out / "log.json").read_text())

    return run
