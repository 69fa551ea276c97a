"""Numbers to log about an optimizer's state and the parameters' replicas."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from demo_optax import _trees
from demo_optax.exchange import onebit
from demo_optax.optimizers.demo import ScaleByDemoState
from demo_optax.optimizers.onebit_adam import ScaleByOneBitAdamState
from demo_optax.optimizers.onebit_lamb import OneBitLambState
from demo_optax.optimizers.zero_one_adam import ZeroOneAdamState
from demo_optax.workers.wrappers import ApplyIfAllFiniteState

Metrics = dict[str, jax.Array]


def _energy(tree: Any) -> jax.Array:
    return sum((jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree)), jnp.float32(0))


def _demo(state: ScaleByDemoState) -> Metrics:
    residual = _energy(state.residual)
    kept, left = jnp.sum(state.energy[..., 0]), jnp.sum(state.energy[..., 1])
    before = residual - left + kept
    return {
        "demo/energy_sent": kept / jnp.where(before > 0, before, 1),
        "demo/residual_norm": jnp.sqrt(residual / state.energy[..., 0].size),
    }


def _errors(errors: onebit.OneBitErrors) -> Metrics:
    worker = jax.tree.map(onebit.worker_error, errors.worker, errors.scales)
    server = jax.tree.map(onebit.server_error, errors.server, errors.scales)
    return {
        "onebit/worker_error_norm": jnp.sqrt(_energy(worker) / errors.position.size),
        "onebit/server_error_norm": jnp.sqrt(_energy(server)),
    }


def _phase(state: Any) -> Metrics:
    return {"onebit/phase": state.phase}


def _lamb(state: OneBitLambState) -> Metrics:
    names = ["/".join(_trees.param_name(path)) for path, _ in jax.tree.leaves_with_path(state.mu)]
    return {
        f"lamb/coefficient/{name}": state.layers.coefficient[..., i] for i, name in enumerate(names)
    }


def _zero_one(state: ZeroOneAdamState) -> Metrics:
    return {
        "zero_one/exchange_interval": state.exchange_interval.steps,
        "zero_one/variance_interval": state.variance_interval.steps,
        "zero_one/local_drift": jnp.sqrt(_energy(state.offset) / state.errors.position.size),
    }


def _skips(state: ApplyIfAllFiniteState) -> Metrics:
    return {"finite/skipped": state.skipped, "finite/skipped_in_a_row": state.skipped_in_a_row}


_READERS: dict[Any, Callable[[Any], Metrics]] = {
    ScaleByDemoState: _demo,
    (ScaleByOneBitAdamState, OneBitLambState, ZeroOneAdamState): _phase,
    onebit.OneBitErrors: _errors,
    OneBitLambState: _lamb,
    ZeroOneAdamState: _zero_one,
    ApplyIfAllFiniteState: _skips,
}


@jax.jit
def metrics(opt_state: optax.OptState) -> Metrics:
    """A flat dict of scalars to log, from every state of this library inside `opt_state`.

    Only scalars cross the network. Norms of private buffers are root mean squares over the workers.
    If a chain holds two states of a kind, their keys start with their paths.

    | Key | Meaning |
    |---|---|
    | `demo/energy_sent` | The share of the momentum's squared norm in the coefficients last kept |
    | `demo/residual_norm` | The norm of the momentum that stayed behind |
    | `onebit/phase` | The last step was dense (0), compressed (1) or local (2) |
    | `onebit/worker_error_norm`, `onebit/server_error_norm` | The norms of the two errors |
    | `lamb/coefficient/<path>` | What multiplied that leaf's learning rate |
    | `zero_one/exchange_interval`, `zero_one/variance_interval` | The current intervals, in steps |
    | `zero_one/local_drift` | The distance of a worker's weights from the shared ones |
    | `finite/skipped`, `finite/skipped_in_a_row` | Steps that `apply_if_all_finite` skipped |

    Args:
        opt_state: Any optimizer state.

    Returns:
        A dict from names to arrays.
    """
    result: Metrics = {}
    for kind, read in _READERS.items():
        found = _trees.find(opt_state, kind)
        for path, state in found:
            prefix = "/".join(_trees.names(path)) + "/" if len(found) > 1 else ""
            result |= {prefix + key: value for key, value in read(state).items()}
    return result
