"""Independent JAX jobs that train one model through a folder or a bucket. It needs `obstore`."""

import importlib.util

if not importlib.util.find_spec("obstore"):
    raise ModuleNotFoundError("demo_optax.sites needs obstore. Install the extra `sites`.")

from demo_optax.sites._site import Site, join, load
from demo_optax.sites._tx import SiteState

__all__ = ["join", "Site", "load", "SiteState"]
