"""Running a 1-bit optimizer's step on each device of a worker, with the small leaves joined."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from demo_optax._base import _axis, _notes, _trees, _uploads
from demo_optax._base._notes import Function
from demo_optax._base._types import Leaves, PyTree
from demo_optax._layout import _counts, _joined, _shards
from demo_optax._layout._joined import Joined
from demo_optax.exchange import OneBit, OneBitErrors, _buffers, _costs, _driver, dense
from demo_optax.exchange._onebit_errors import JoinedErrors
from demo_optax.optimizers.onebit._moments import Adam

# An optimizer's state. During a step, its trees like the parameters are `Joined`, and its errors
# are `JoinedErrors`.
State = TypeVar("State", bound=Any)

_LIKE_THE_PARAMETERS = {
    *("mu", "nu", "fresh_nu", "offset", "mu_offset"),
    *("worker", "server", "scales"),
}


class Phase(enum.IntEnum):
    """The kind of communication in a step, as `metrics` reports it."""

    DENSE = 0
    ONEBIT = 1
    LOCAL = 2

    @property
    def array(self) -> jax.Array:
        return jnp.int32(self.value)


def init_errors(params: optax.Params, exchange: OneBit, axis_name: _axis.AxisName) -> OneBitErrors:
    """Returns the exchange's errors before the first step."""
    return _driver.start(exchange, params, axis_name)


def with_upload(
    state: State, params: optax.Params, exchange: OneBit, adam: Adam, *schedule: int
) -> State:
    """Returns a fresh state that knows the bytes of a dense step and of a compressed one."""
    if _counts.sends_nothing(params, adam.axis_name):
        return state
    layout = _shards.layout(params, adam.axis_name)
    upload = _costs.upload(exchange, layout)._replace(
        dense=_counts.devices(layout) * dense.mean_bytes(layout, adam.warmup_dtype),
        timing=_uploads.timing(*schedule),
    )
    return _uploads.attach(state, upload)


def sent(state: State, upload: _uploads.Upload, steps_that_sent: jax.Array) -> list[_uploads.Term]:
    """Returns the dense steps, which are those that updated the variance, and the others."""
    dense_steps = _uploads.shared(state.variance.count)
    return [(upload.dense, dense_steps), (upload.exchange, steps_that_sent - dense_steps)]


def in_warmup(freeze_step: int) -> Callable[[Function], Function]:
    """Tells `plan` that a branch is taken in steps 1 to `freeze_step`."""
    return _notes.taken(min, freeze_step)


def after_warmup(freeze_step: int) -> Callable[[Function], Function]:
    """Tells `plan` that a branch is taken in all later steps."""
    return _notes.taken(lambda warmup, steps: max(0, steps - warmup), freeze_step)


def run(
    step: Callable[..., tuple[Joined, State]],
    settings: PyTree,
    state: State,
    *trees: optax.Updates,
    exchange: OneBit,
    axis_name: _axis.AxisName,
) -> tuple[optax.Updates, State]:
    """Returns `step(settings, state, *trees)`, computed in float32 on each device's shards.

    Args:
        step: A function of joined trees. It must not close over any array.
        settings: A tree of the numbers and arrays that are the same on all devices.
        state: The optimizer's state, with a field `errors`.
        *trees: This worker's gradients, and then any other trees like the parameters.
        exchange: The exchange that made the errors.
        axis_name: The axis of the workers.
    """
    grads = trees[0]
    _axis.require_local(grads, axis_name)
    layout = _shards.layout(grads, axis_name)
    _driver.check_fits(state.errors.layout, exchange.record(layout))
    buffers = _buffers.of(layout, exchange.fused)

    def join(leaves: Leaves) -> Joined:
        return _joined.join(leaves, buffers.whole)

    def on_device(
        own: tuple[State, tuple[Leaves, ...]], shared: tuple[PyTree, jax.Array]
    ) -> tuple[Leaves, State]:
        state, trees = own
        settings, position = shared
        errors = JoinedErrors.of(state.errors, buffers, position)
        joined = _map_trees(join, state._replace(errors=None))._replace(errors=errors)
        result, joined = step(settings, joined, *map(join, trees))
        errors = joined.errors.stored(state.errors)
        new_state = _map_trees(Joined.leaves, joined._replace(errors=None))
        return result.leaves(), new_state._replace(errors=errors)

    state_lists = _map_trees(jax.tree.leaves, state)
    tree_lists = tuple(jax.tree.leaves(_trees.float32(tree)) for tree in trees)
    result, new_state = _driver.per_shard(
        on_device,
        layout,
        own=(state_lists, tree_lists),
        shared=(settings, _axis.index(axis_name)),
        like=(tree_lists[0], state_lists),
    )
    return _trees.refill(grads, result), _trees.refill(state, jax.tree.leaves(new_state))


def _map_trees(fn: Callable[[PyTree], PyTree], state: State) -> State:
    """Maps those fields of a state, at any depth, that are trees like the parameters."""
    changes = {}
    for name, value in state._asdict().items():
        if name in _LIKE_THE_PARAMETERS:
            changes[name] = fn(value)
        elif hasattr(value, "_fields"):
            changes[name] = _map_trees(fn, value)
    return state._replace(**changes)
