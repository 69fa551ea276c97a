"""The modules that a state which 0.3 pickled names, and where their classes are now."""

import sys

from demo_optax import exchange
from demo_optax.optimizers.onebit import _moments, adam, lamb, zero_one

sys.modules |= {
    "demo_optax.exchange.sparse": exchange,
    "demo_optax.optimizers._adam": _moments,
    "demo_optax.optimizers.onebit_adam": adam,
    "demo_optax.optimizers.onebit_lamb": lamb,
    "demo_optax.optimizers.zero_one_adam": zero_one,
}
