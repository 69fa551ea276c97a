"""Saving with Orbax, and resuming on the same mesh or another."""

import copy
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

import demo_optax as dx

Log = dict[str, Any]

# Settings that decide what the saved arrays mean.
FIXED = ("optimizer", "update_rule", "width", "heads", "layers", "context", "domino", "delay")
MESH = ("workers", "fsdp", "tensor")


def manager(out: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    handlers = dict.fromkeys(("params", "opt_state"), ocp.StandardCheckpointHandler())
    handlers["log"] = ocp.JsonCheckpointHandler()
    return ocp.CheckpointManager(out / "checkpoints", options=options, item_handlers=handlers)


def save(checkpoints: ocp.CheckpointManager, params: Any, opt_state: Any, log: Log) -> None:
    items = ocp.args.Composite(
        params=ocp.args.StandardSave(params),
        opt_state=ocp.args.StandardSave(opt_state),
        log=ocp.args.JsonSave(copy.deepcopy(log)),  # it is written while training goes on
    )
    checkpoints.save(len(log["train_loss"]), args=items)


def saved_log(checkpoints: ocp.CheckpointManager, settings: dict[str, Any]) -> Log | None:
    """The log of the last whole checkpoint, if there is one. It must be of the same model."""
    if checkpoints.latest_step() is None:
        return None
    items = ocp.args.Composite(log=ocp.args.JsonRestore())
    log = checkpoints.restore(checkpoints.latest_step(), args=items).log
    if other := changes(log["settings"], {name: settings[name] for name in FIXED}):
        raise ValueError(
            f"{checkpoints.directory} holds a run of another model ({other}). Repeat its settings "
            "to resume it, or choose another --out."
        )
    return log


def changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{k} was {old.get(k)} and is {v}" for k, v in new.items() if old.get(k) != v)


def same_layout(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether the state's arrays keep their shapes. With a delay it holds a payload."""
    return all(old[name] == new[name] for name in MESH + ("every", "top_k") * bool(new["delay"]))


def restore(
    checkpoints: ocp.CheckpointManager, params: Any, fresh_state: Any, same_layout: bool
) -> tuple[Any, Any]:
    """The last weights and optimizer state, sharded like the given ones."""
    step, target = checkpoints.latest_step(), fresh_state
    if not same_layout:
        shapes = checkpoints.item_metadata(step).opt_state.tree
        target = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    items = ocp.args.Composite(
        params=ocp.args.StandardRestore(params), opt_state=ocp.args.StandardRestore(target)
    )
    saved = checkpoints.restore(step, args=items)
    opt_state = saved.opt_state if same_layout else dx.resize_workers(saved.opt_state, fresh_state)
    return saved.params, opt_state
