"""Programs and checkpoints of every release still work."""

import functools
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.contract.cases import PARAMS
from tests.helpers import assert_close, assert_equal, restore_on_host
from tests.launch import environment
from tests.release import pins, programs

RELEASES = sorted((Path(__file__).parents[1] / "data" / "releases").iterdir())
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def accepts_the_same_calls(old, new):
    def by_position(parameters):
        return [p for p in parameters if p[1] != "KEYWORD_ONLY"]

    # A parameter that was required may gain a default.
    required = {name for name, _, default in old if default is None}
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    added = [p for p in new if p not in old]
    return (
        all(p in new for p in old)
        and by_position(new)[: len(by_position(old))] == by_position(old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@every_release
def test_signatures_and_defaults(release):
    now = pins.signatures()
    for name, old in read(release, "signatures").items():
        assert accepts_the_same_calls(old, now[name]), name


@pytest.mark.parametrize(
    "new, accepted",
    [
        (lambda a, b=1, d=0, *, c=2, e=3: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, e: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_the_signature_check_tells_a_break_from_an_addition(new, accepted):
    old = pins.parameters(lambda a, b=1, *, c=2: None)
    assert accepts_the_same_calls(old, pins.parameters(new)) == accepted


@every_release
def test_the_examples_flags_and_defaults(release):
    for optimizer, old in read(release, "flags").items():
        now = pins.flags(optimizer)
        assert {name: now[name] for name in old} == old


@every_release
def test_state_classes_keep_their_paths_and_fields(release):
    for path, fields in read(release, "state_classes").items():
        assert list(pkgutil.resolve_name(path)._fields) == fields


@pytest.mark.parametrize(
    "release, name",
    [pytest.param(r, name, id=f"{r.name}-{name}") for r in RELEASES for name in programs.of(r)],
)
@pytest.mark.long
def test_programs_give_what_they_gave(release, name):
    now, recorded = programs.run(release, name), programs.recorded(release, name)
    assert recorded and now.keys() >= recorded.keys()
    for key, value in recorded.items():
        # Other machine code may round a coefficient to the next bfloat16.
        np.testing.assert_allclose(now[key], value, rtol=1e-5, atol=2e-4, err_msg=key)


def kept_cases():
    for release in RELEASES:
        tree = ocp.StandardCheckpointer().metadata(release / "checkpoints").item_metadata.tree
        yield from (pytest.param(release, case, id=f"{release.name}-{case}") for case in tree)


@pytest.mark.parametrize("release, case", list(kept_cases()))
@pytest.mark.long
def test_checkpoints_open_plainly_and_go_on_to_the_same_weights(release, case):
    loop, path = pins.loop(case), release / "checkpoints"
    params, state = loop.start(PARAMS)
    raw = restore_on_host(path)
    target = raw | {case: {"params": params, "state": state, "end": params}}
    saved = ocp.StandardCheckpointer().restore(path, target)[case]
    assert_equal(saved["params"], raw[case]["params"])
    end, _ = loop.run(saved["params"], saved["state"], pins.gradients(case)[1])[-1]
    assert_close(end, saved["end"])


@functools.cache
def temporary_bytes():
    # In a process of its own, since the flags that speed the tests up change XLA's copies.
    code = "from tests.release import pins; import json; print(json.dumps(pins.temporary_bytes()))"
    command, variables = [sys.executable, "-c", code], environment() | {"XLA_FLAGS": ""}
    return json.loads(subprocess.check_output(command, env=variables))


@pytest.mark.slow
@every_release
def test_temporary_memory_has_not_grown(release):
    if not (release / f"temporary_bytes_jax_{pins.JAX}.json").exists():
        pytest.skip(f"{release.name} was not measured on JAX {pins.JAX}")
    now, pinned = temporary_bytes(), read(release, f"temporary_bytes_jax_{pins.JAX}")
    assert {name: now[name] for name in pinned if now[name] > 1.02 * pinned[name]} == {}
