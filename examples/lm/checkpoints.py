"""Saving with Orbax, and resuming on the same mesh or another."""

import copy
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

import demo_optax as dx
from lm import safety

Log = dict[str, Any]

# Settings that decide what the saved arrays mean.
FIXED = ("optimizer", "update_rule", "width", "heads", "layers", "context", "domino", "delay")
MESH = ("workers", "fsdp", "tensor")


def manager(out: epath.Path) -> ocp.CheckpointManager:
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
    checkpoints.save(len(log["train_loss"]), args=items, force=True)


def saved_log(folder: epath.Path, settings: dict[str, Any]) -> Log:
    """The log in a checkpoint, which must be of the same model."""
    with safety.reading():
        log = ocp.JsonCheckpointHandler().restore(folder / "log")
    if other := changes(log["settings"], {name: settings[name] for name in FIXED}):
        raise ValueError(
            f"{folder.parent} holds a run of another model ({other}). Repeat its settings to "
            "resume it, or choose another --out."
        )
    return log


def changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(f"{k} was {old.get(k)} and is {v}" for k, v in new.items() if old.get(k) != v)


def same_layout(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether the state's arrays keep their shapes. With a delay it holds a payload."""
    return all(old[name] == new[name] for name in MESH + ("every", "top_k") * bool(new["delay"]))


def restore(folder: epath.Path, params: Any, fresh: Any) -> tuple[Any, Any]:
    """A checkpoint's weights and optimizer state, on the mesh of the given ones."""
    with safety.reading():
        return dx.restore(folder / "params", params), dx.restore(folder / "opt_state", fresh)
