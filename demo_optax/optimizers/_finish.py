"""The last links of every optimizer's chain."""

from typing import Any

import optax

from demo_optax import _checks, _trees


def descend(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    weight_decay_mask: Any,
) -> optax.GradientTransformation:
    """Turns a direction u into -η(u + λx), in the parameters' dtype."""
    _checks.rate("learning_rate", learning_rate)
    _checks.rate("weight_decay", weight_decay)
    return optax.chain(
        optax.add_decayed_weights(weight_decay, weight_decay_mask),
        optax.scale_by_learning_rate(learning_rate),
        optax.stateless(lambda updates, params: _trees.cast_like(updates, params, updates)),
    )
