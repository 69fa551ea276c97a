"""The optimizer states of every release go on, and the updates need no more memory."""

import functools
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

import demo_optax as dx
from tests.contract.cases import PARAMS
from tests.helpers import assert_close, assert_equal, restore_on_host
from tests.launch import environment
from tests.release import states

RELEASES = sorted((Path(__file__).parents[1] / "data" / "releases").iterdir())
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def kept_cases():
    for release in [x for x in RELEASES if (x / "checkpoints").exists()]:
        tree = ocp.StandardCheckpointer().metadata(release / "checkpoints").item_metadata.tree
        yield from (pytest.param(release, case, id=f"{release.name}-{case}") for case in tree)


@pytest.mark.parametrize("release, case", list(kept_cases()))
@pytest.mark.long
def test_checkpoints_open_plainly_and_go_on_to_the_same_weights(release, case):
    loop, path = states.loop(case), release / "checkpoints"
    params, state = loop.start(PARAMS)
    raw = restore_on_host(path)
    target = raw | {case: {"params": params, "state": state, "end": params}}
    saved = ocp.StandardCheckpointer().restore(path, target)[case]
    assert_equal(dx.restore(path, target)[case], saved)
    assert_equal(saved["params"], raw[case]["params"])
    end, _ = loop.run(saved["params"], saved["state"], states.gradients(case)[1])[-1]
    assert_close(end, saved["end"])


def kept_runs():
    for release in [x for x in RELEASES if (x / "states.zip").exists()]:
        with zipfile.ZipFile(release / "states.zip") as archive:
            names = sorted({name.split("/")[0] for name in archive.namelist()})
        yield from (pytest.param(release, name, id=f"{release.name}-{name}") for name in names)


@pytest.mark.parametrize("release, name", list(kept_runs()))
@pytest.mark.long
def test_the_state_of_every_phase_opens_plainly_and_ends_as_the_unbroken_run(
    release, name, tmp_path
):
    with zipfile.ZipFile(release / "states.zip") as archive:
        archive.extractall(tmp_path, [x for x in archive.namelist() if x.startswith(f"{name}/")])
    run = states.RUNS[name]
    loop, params, state = run.start()
    target = {phase: {"params": params, "state": state} for phase in run.stops} | {"end": params}
    saved = ocp.StandardCheckpointer().restore(tmp_path / name, target)
    assert_equal(dx.restore(tmp_path / name, target), saved)
    ends = {
        phase: loop.run(**saved[phase], grads=run.gradients(after=step))[-1][0]
        for phase, step in run.stops.items()
    }
    assert_close(ends, dict.fromkeys(ends, saved["end"]))


@functools.cache
def temporary_bytes():
    # In a process of its own, since the flags that speed the tests up change XLA's copies.
    code = "import json; from tests.release import states; "
    code += "print(json.dumps(states.temporary_bytes()))"
    command, variables = [sys.executable, "-c", code], environment() | {"XLA_FLAGS": ""}
    return json.loads(subprocess.check_output(command, env=variables))


@pytest.mark.slow
@every_release
def test_temporary_memory_has_not_grown(release):
    if not (release / f"temporary_bytes_jax_{states.JAX}.json").exists():
        pytest.skip(f"{release.name} was not measured on JAX {states.JAX}")
    now, pinned = temporary_bytes(), read(release, f"temporary_bytes_jax_{states.JAX}")
    assert {name: now[name] for name in pinned if now[name] > 1.02 * pinned[name]} == {}
