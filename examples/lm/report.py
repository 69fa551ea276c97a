"""What a run prints, logs and plots."""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import demo_optax as dx


def settings(args: argparse.Namespace, mesh: Any, tokens: np.ndarray) -> dict[str, Any]:
    """Whatever decides the losses."""
    skipped = ("text", "out", "save_every", "coordinator", "processes", "rank", "timeout")
    given = {name: value for name, value in vars(args).items() if name not in skipped}
    text = f"{len(tokens)} bytes with CRC {zlib.crc32(tokens):08x}"
    return given | {"workers": mesh.shape["dp"], "domino": bool(args.tensor), "text": text}


def upload(
    compiled: jax.stages.Compiled, params: Any, mesh: Any, args: argparse.Namespace
) -> dict[str, int]:
    """The bytes that a worker puts on the slow link, in each kind of step."""
    traffic, devices = dx.traffic(compiled), mesh.size // mesh.shape["dp"]
    ours = {
        f"{branch or 'each'} step": devices * traffic.select(axis="dp", branch=branch).bytes
        for branch in traffic.branches or [None]
    }
    if args.every:
        ours["mean step"] = (
            (args.every - 1) * ours["local step"] + ours["sync step"]
        ) // args.every
    dense = dx.plan(dx.dense_mean("dp"), params, "dp", 2)
    return ours | {"dense AdamW": dense.upload}


def describe(upload: dict[str, int]) -> str:
    dense = upload["dense AdamW"]
    lines = ["Bytes that a worker uploads, read from the compiled step:"]
    for name, size in upload.items():
        saving = f"  {dense / size:,.0f}× less" if 0 < size < dense / 2 else ""
        lines.append(f"  {name:<12}{size:>12,}{saving}")
    return "\n".join(lines)


def write(out: Path, log: dict[str, Any]) -> None:
    (out / "log.json").write_text(json.dumps(log, indent=1))
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(log["train_loss"]) + 1), log["train_loss"], lw=0.8, label="training")
    steps, losses = zip(*((row["step"], row["loss"]) for row in log["validation"]), strict=True)
    axes.plot(steps, losses, "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss (nats a byte)", title=log["settings"]["optimizer"])
    axes.legend()
    figure.savefig(out / "loss.png", dpi=120)
