"""This site's processes and devices, and how they should compute."""

import contextlib
import ctypes
import os
import platform
import re
import resource
import signal
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from demo_optax.trainer.config import HostsConfig, SiteConfig, flag

_FIRST_CARD_WITH_BFLOAT16 = 8.0
_WIDEST_CUDNN_HEAD = 128
# glibc's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD: one heap, with blocks of up to 1 GB.
_MALLOC = {-8: 1, -3: 2**30, -1: 2**31 - 1}


def use_most_of_a_card(variables: MutableMapping[str, str]) -> None:
    """JAX takes only three quarters by default. A share that the user has set stays."""
    # jaxlib refuses to start a card if both names are set.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & variables.keys():
        variables["XLA_CLIENT_MEM_FRACTION"] = "0.92"


def keep_compiled_programs(site: SiteConfig) -> None:
    """So that a second start compiles nothing. A folder that the user has set stays."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(site.cache.resolve() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def reuse_freed_memory() -> None:
    """On a CPU, each step's temporaries would be new pages, whose faults take a sixth of it."""
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC.items():
            ctypes.CDLL(None).mallopt(parameter, value)


@contextlib.contextmanager
def ctrl_c_as_sigterm() -> Iterator[None]:
    """The first Ctrl-C lets a site save and leave, as SIGTERM does. A second interrupts that."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def connect(hosts: HostsConfig) -> None:
    """Joins the site's other processes, if it has any."""
    if hosts.processes == 1:
        return
    for name, address in {"coordinator": hosts.coordinator, "bind": hosts.bind}.items():
        if address is not None and not re.fullmatch(r"\S+:\d{1,5}", address):
            raise ValueError(f"{flag(name)} must be HOST:PORT, got {address!r}.")
    jax.distributed.initialize(
        hosts.coordinator,
        hosts.processes,
        hosts.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=hosts.bind or hosts.coordinator,
    )


def from_all_processes(value: Any) -> np.ndarray:
    """Each one's value. All must call it."""
    if jax.process_count() == 1:
        return np.asarray([value])
    with jax.set_mesh(None):
        return np.asarray(multihost_utils.process_allgather(np.asarray(value)))


def memory() -> float:
    """A device's bytes. Those of a CPU share the host's."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    stats = jax.local_devices()[0].memory_stats() or {}
    own = stats.get("bytes_limit", host / jax.local_device_count())
    return 1e6 * float(from_all_processes(np.float32(own / 1e6)).min())


def peak_gigabytes() -> float:
    """Of the first device. For a CPU, that is all that this process has held."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident) / 1e9


def _cuda_capability(device: Any) -> float | None:
    """None unless the card is NVIDIA's. Their names vary, and AMD's capabilities are words."""
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return float(capability) if re.fullmatch(r"\d+\.\d+", capability) else None


def arithmetic(site: SiteConfig, head_size: int, device: Any) -> dict[str, Any]:
    """The network's `dtype` and `attention`. A CPU gains nothing from bfloat16."""
    capability = _cuda_capability(device)
    is_old_card = capability is not None and capability < _FIRST_CARD_WITH_BFLOAT16
    if is_old_card and site.dtype == "bfloat16":
        raise ValueError(f"A {device.device_kind} has no bfloat16. Leave --dtype out.")
    dtype = site.dtype or ("float32" if device.platform == "cpu" or is_old_card else "bfloat16")
    suits_cudnn = capability is not None and dtype == "bfloat16" and head_size % 8 == 0
    if site.attention == "cudnn" and not suits_cudnn:
        raise ValueError(
            "cuDNN's attention needs an NVIDIA card, bfloat16, and heads whose size is a multiple "
            "of 8. Leave --attention out."
        )
    is_default = suits_cudnn and head_size <= _WIDEST_CUDNN_HEAD
    return {"dtype": dtype, "attention": site.attention or ("cudnn" if is_default else "xla")}
