"""How a state class joins `metrics`, `local_params`, `worker_grads` and `resize_workers`.

Those functions walk an optimizer's state, and call these `functools.singledispatch` functions on
each node. Register an implementation beside your class. A state from `distribute` has a leading
worker axis on every array that differs between workers, except inside the step itself.
"""

import functools
from typing import Any

import jax

__all__ = ["metrics", "offset", "resize"]


@functools.singledispatch
def metrics(state: Any) -> dict[str, jax.Array]:
    """The scalars that `demo_optax.metrics` reports for a state. It is called under `jit`.

    Examples:
        >>> from typing import NamedTuple
        >>> import jax, demo_optax as dx
        >>> class Calls(NamedTuple):
        ...     count: jax.Array
        >>> @dx.hooks.metrics.register(Calls)
        ... def _(state: Calls):
        ...     return {"calls": state.count}
        >>> int(dx.metrics([Calls(3)])["calls"])
        3
    """
    return {}


@functools.singledispatch
def offset(state: Any) -> Any:
    """What a worker adds to the parameters before it differentiates, as a tree like them.

    The offsets of several states add up.
    """
    return None


@functools.singledispatch
def resize(fresh: Any, old: Any) -> Any:
    """Converts a saved state for another mesh, where averaging over the workers is not enough.

    Args:
        fresh: The new optimizer's state. Under `restore`, its leaves may be shapes alone.
        old: The same class, holding the saved NumPy arrays at their saved shapes.

    Returns:
        The same class. Each array has the shape of its fresh twin, except that it may still have
        the old worker axis, over which `resize_workers` then averages it.

    Raises:
        ValueError: If `old` is for another model. Start the message with the field's name.
    """
    return old
