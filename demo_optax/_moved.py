"""The modules that released objects were pickled from, at the paths that those pickles import."""

import sys

from demo_optax._layout import _specs
from demo_optax.analysis.plan import _leaves, _link
from demo_optax.rounds import courier

sys.modules["demo_optax._specs"] = _specs
sys.modules["demo_optax.analysis.leaves"] = _leaves
sys.modules["demo_optax.analysis.link"] = _link
sys.modules["demo_optax.exchange._rounds"] = courier
