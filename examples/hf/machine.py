"""What this site's devices can hold, and how they should compute."""

import argparse
import os
import resource
import sys

import jax
import optax

import demo_optax as dx
from hf.model import Params

# The layers are cast to bfloat16 and have a gradient there, and accumulating adds a float32 one.
_TRAINERS_BYTES = 8
_FIRST_CARD_WITH_BFLOAT16, _WIDEST_CUDNN_HEAD = 8.0, 128


def _memory() -> float:
    """The devices of a CPU share the host's."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit", host / jax.device_count())


def peak_gigabytes() -> float:
    """Of the first device. For a CPU, that is all that this process has held."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident) / 1e9


def show_plan(
    args: argparse.Namespace, recipe: optax.GradientTransformation, shapes: Params
) -> None:
    """Refuses a model that cannot fit."""
    link = {"round_trip": args.round_trip, "step_time": args.step_time} if args.bandwidth else {}
    link |= {"bandwidth": args.bandwidth * 1e6} if link else {}
    memory = args.memory * 1e9 if args.memory else _memory()
    plan = dx.plan(recipe, shapes, workers=args.sites, memory=memory, donate=True, **link)
    more = _TRAINERS_BYTES * plan.parameters / jax.device_count()
    print(
        f"{plan}\nThis trainer's casts and accumulation take {more / 1e9:,.1f} GB more.", flush=True
    )
    if more > plan.room.left:
        raise ValueError(
            f"The model needs {(plan.peak + more) / 1e9:,.1f} GB on each of this site's "
            f"{jax.device_count()} devices before any activations, and they have "
            f"{memory / 1e9:,.1f}. Use more devices, or a smaller model."
        )


def arithmetic(args: argparse.Namespace, head_size: int) -> dict[str, str]:
    """The model's `dtype` and `attention`. A CPU gains nothing from bfloat16."""
    device = jax.devices()[0]
    dtype = args.dtype or ("float32" if device.platform == "cpu" else "bfloat16")
    is_nvidia = device.device_kind.startswith("NVIDIA")
    has_cudnn = is_nvidia and float(device.compute_capability) >= _FIRST_CARD_WITH_BFLOAT16
    suits_cudnn = dtype == "bfloat16" and head_size % 8 == 0 and head_size <= _WIDEST_CUDNN_HEAD
    return {
        "dtype": dtype,
        "attention": args.attention or ("cudnn" if has_cudnn and suits_cudnn else "xla"),
    }
