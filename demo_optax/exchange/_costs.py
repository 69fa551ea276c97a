"""What each leaf costs under an exchange, for `plan`."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from demo_optax import _notes, _shards
from demo_optax._shards import Layout
from demo_optax.exchange.protocol import Exchange, Round


def _upload(exchange: Exchange, layout: Layout) -> int:
    def payloads() -> list[Any]:
        leaves = [jnp.zeros(split.shard_shape, jnp.float32) for split in layout.splits]
        round = Round(jnp.zeros((), jnp.int32), jnp.ones(layout.workers, jnp.float32))
        payload, state = exchange.send(leaves, exchange.init(leaves, layout), layout, round)
        sent = [payload]
        for i, move in enumerate(exchange.moves[:-1]):
            senders = (layout.workers,) * (move == "gather")
            inbox = jax.tree.map(functools.partial(jax.lax.broadcast, sizes=senders), payload)
            payload, state = exchange.relay(i, inbox, state, layout, round)
            sent.append(payload)
        return sent

    _, shapes = jax.make_jaxpr(payloads, axis_env=layout.inner_axes, return_shape=True)()
    devices = math.prod(size for _, size in layout.inner_axes)
    return devices * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def note(exchange: Exchange, params: Any, layout: Layout) -> None:
    """Each leaf is sent as if it were alone. Ours have `_for_leaf` and `_tile` where they apply."""
    known: dict[Any, dict[str, Any]] = {}

    def facts(i: int) -> dict[str, Any]:
        alone, split = getattr(exchange, "_for_leaf", lambda _: exchange)(i), layout.splits[i]
        key = (split, repr(alone))
        if key not in known:
            known[key] = {
                "exchange": type(exchange).__name__,
                "tile": getattr(alone, "_tile", lambda _: None)(split),
                "upload": _upload(alone, dataclasses.replace(layout, splits=(split,))),
            }
        return known[key]

    _notes.add(params, lambda: map(facts, range(len(layout.splits))))


def note_dense(params: Any, axis_name: str | None) -> None:
    def facts() -> Iterator[dict[str, Any]]:
        layout = _shards.layout(params, axis_name)
        devices = math.prod(size for _, size in layout.inner_axes)
        for leaf, split in zip(jax.tree.leaves(params), layout.splits, strict=True):
            size = math.prod(split.shard_shape) * leaf.dtype.itemsize
            yield {"exchange": "Dense", "upload": devices * size}

    _notes.add(params, facts)
