"""The tokens and metrics that a trainer gives `sync`. None is read until the round ends."""

import collections
import math
import numbers
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from demo_optax._base import _host
from demo_optax.sites import _format
from demo_optax.sites._records import MOST_METRICS, Metrics

_MOST_TOKENS = 2**50


def _is_scalar(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray):
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        return real and not value.shape and not isinstance(value, jax.core.Tracer)
    return isinstance(value, numbers.Real)


def _refuse_tokens(tokens: object) -> ValueError:
    return ValueError(
        f"tokens must be one number of at least 0, those since the last sync, got {tokens!r}."
    )


class Meter:
    def __init__(self) -> None:
        self._tokens: list[jax.typing.ArrayLike] = []
        self._metrics: dict[str, list[jax.typing.ArrayLike]] = collections.defaultdict(list)

    def add(
        self,
        tokens: jax.typing.ArrayLike | None,
        metrics: Mapping[str, jax.typing.ArrayLike] | None,
    ) -> None:
        if tokens is not None and not _is_scalar(tokens):
            raise _refuse_tokens(tokens)
        if isinstance(tokens, numbers.Real) and not 0 <= float(tokens) < _MOST_TOKENS:
            raise _refuse_tokens(tokens)
        if metrics is not None:
            self._check_metrics(metrics)
        self._tokens += [] if tokens is None else [tokens]
        for name, value in (metrics or {}).items():
            self._metrics[name].append(value)

    def _check_metrics(self, metrics: object) -> None:
        if not isinstance(metrics, Mapping) or len(metrics.keys() | self._metrics) > MOST_METRICS:
            raise ValueError(f"metrics must be a dict, with at most {MOST_METRICS} names a round.")
        for name, value in metrics.items():
            if not _format.is_name(name) or not _is_scalar(value):
                raise ValueError(
                    f"metrics[{name!r:.80}] must be one number, under a name that is printable "
                    f"text of at most {_format.LONGEST_NAME} bytes. Take the mean of an array."
                )

    def read(self) -> tuple[int, Metrics]:
        """The sum of the tokens and the means of the metrics, since it was last read."""

        def total(values: list[jax.typing.ArrayLike]) -> float:
            return sum(float(_host.fetch(value)) for value in values)

        tokens, means = (
            total(self._tokens),
            {k: total(x) / len(x) for k, x in self._metrics.items()},
        )
        self.clear()
        if not 0 <= tokens < _MOST_TOKENS:
            raise _refuse_tokens(tokens)
        return round(tokens), {
            name: float(f"{mean:.6g}") if math.isfinite(mean) else None
            for name, mean in means.items()
        }

    def clear(self) -> None:
        self._tokens.clear()
        self._metrics.clear()
