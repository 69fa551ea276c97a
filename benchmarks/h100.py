"""Compiling for H100s or A100s on a machine that has none. docs/domino.md says what to install."""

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
# It is on by default for H100s.
A100_FLAGS = {"xla_gpu_enable_latency_hiding_scheduler": True}


def missing_packages() -> list[str]:
    return [name for name in PACKAGES if not list(importlib.metadata.distributions(name=name))]


@functools.cache
def devices(card: str = "h100", hosts: int = 2, count: int = 8) -> list[Any]:
    """GPUs that can be compiled for but not run on."""
    figures = Path(__file__).with_name(f"{card}.txtpb").read_text()
    return topologies.get_topology_desc(
        card, platform="cuda", target_config=figures, topology=f"1x{hosts}x{count // hosts}"
    ).devices


def mesh(card: str = "h100", hosts: int = 2, **sizes: int) -> jax.sharding.Mesh:
    count = math.prod(sizes.values())
    available = devices(card, hosts) if count <= 8 else devices(card, count // 8, count)
    used = np.array(available[:count])
    return jax.sharding.Mesh(used.reshape(*sizes.values()), tuple(sizes))


def compile_step(
    step: Callable[..., Any], *args: Any, flags: dict[str, Any] | None = None, **jit_options: Any
) -> jax.stages.Compiled:
    """The arguments are `ShapeDtypeStruct`s on a `mesh`."""
    return compile_jitted(jax.jit(step, **jit_options), *args, flags=flags)


def compile_jitted(
    jitted: jax.stages.Wrapped, *args: Any, flags: dict[str, Any] | None = None
) -> jax.stages.Compiled:
    nvcc = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
    flags = {"xla_gpu_cuda_data_dir": nvcc, **(flags or {})}
    return jitted.lower(*args).compile(flags)
