"""Compiling for H100s on a machine that has none. docs/domino.md says what to install."""

import functools
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

PACKAGES = ("jax-cuda12-pjrt", "jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12")


def missing_packages() -> list[str]:
    return [name for name in PACKAGES if not list(importlib.metadata.distributions(name=name))]


@functools.cache
def devices() -> list[Any]:
    """Two hosts of four H100s, which can be compiled for but not run on."""
    figures = Path(__file__).with_suffix(".txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", platform="cuda", target_config=figures, topology="1x2x4"
    ).devices


def mesh(**sizes: int) -> jax.sharding.Mesh:
    used = np.array(devices()[: math.prod(sizes.values())])
    return jax.sharding.Mesh(used.reshape(*sizes.values()), tuple(sizes))


def compile_step(step: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Compiled:
    """Compiles with default flags. The arguments are `ShapeDtypeStruct`s on a `mesh`."""
    nvcc = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    return jax.jit(step, **jit_options).lower(*args).compile({"xla_gpu_cuda_data_dir": nvcc})
