"""What `demo_optax.gpus` does without the GPU compiler. tests/test_h100.py has the rest."""

import importlib.metadata
import types

import jaxlib
import pytest

from demo_optax import gpus


@pytest.mark.parametrize("installed", [[], [types.SimpleNamespace(version="0.1")]])
def test_an_absent_or_outdated_compiler_gets_the_pip_command(installed, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: installed)
    version = jaxlib.__version__
    command = f"pip install --no-deps jax-cuda12-pjrt=={version} jax-cuda12-plugin=={version}"
    command += "`" if installed else " nvidia-cuda-nvcc-cu12`"
    with pytest.raises(ImportError, match=command):
        gpus.mesh(tp=2)
    with pytest.raises(ImportError, match=command):
        gpus.compile(abs, 1.0)


def test_a_bad_mesh_is_refused():
    with pytest.raises(ValueError, match="gpu must be one of .*'t4'.*got 'b200'"):
        gpus.mesh("b200", tp=2)
    with pytest.raises(ValueError, match="size of each mesh axis"):
        gpus.mesh("h100")
    with pytest.raises(ValueError, match="tp must be"):
        gpus.mesh(tp=0)
