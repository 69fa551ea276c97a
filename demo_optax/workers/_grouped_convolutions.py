"""Grouped convolutions that XLA can partition inside a worker.

Its partitioner aborts on one whose groups the devices do not divide, and computes a wrong gradient
for some that are split along the image. So only the examples, and whole groups, may be split.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from demo_optax._base import _compat
from demo_optax._base._types import Leaves


def needs_care(equation: core.JaxprEqn) -> bool:
    """Returns whether this is a grouped convolution that XLA could split."""
    is_convolution = equation.primitive.name == "conv_general_dilated"
    return is_convolution and _groups(equation) > 1 and _compat.count_auto_devices() > 1


def _groups(equation: core.JaxprEqn) -> int:
    return equation.params["feature_group_count"] * equation.params["batch_group_count"]


def bind(equation: core.JaxprEqn, operation: Callable[..., jax.Array], inputs: Leaves) -> jax.Array:
    """Returns `operation(*inputs)`, which is the equation's convolution."""
    examples: Any = jax.P.UNCONSTRAINED
    groups: Any = jax.P.UNCONSTRAINED
    if _groups(equation) % _compat.count_auto_devices():
        # All devices take examples, since XLA would split the groups over any that were left.
        examples, groups = tuple(jax.sharding.get_abstract_mesh().auto_axes), None
    # The first two dimensions of the input, the kernel and the result, in the order of their specs.
    if equation.params["feature_group_count"] > 1:
        entries = ((examples, groups), (groups, None), (examples, groups))
    else:  # The kernel's gradient, which sums over the examples.
        entries = ((groups, examples), (groups, examples), (None, groups))

    def constrain(x: jax.Array, position: int) -> jax.Array:
        dims = equation.params["dimension_numbers"][position]
        by_dim = dict(zip(dims, entries[position], strict=False))
        return lax.with_sharding_constraint(x, jax.P(*map(by_dim.get, range(len(dims)))))

    return constrain(operation(constrain(inputs[0], 0), constrain(inputs[1], 1)), 2)
