"""What a step sends, and how the optimizer is doing."""

from demo_optax.analysis import _watch

_watch.start()
