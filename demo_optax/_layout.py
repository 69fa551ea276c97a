"""A record, kept in a state, of how that state's arrays are laid out.

It is a dict with one entry. The key is a fingerprint of the layout: as part of the tree's
structure, it makes any restore into another layout fail. The value is the layout itself, as
JSON bytes, from which `resize_workers` converts.
"""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Record = dict[str, jax.Array]


def _encode(layout: Any) -> tuple[str, bytes]:
    text = json.dumps(layout, separators=(",", ":"), sort_keys=True, default=int).encode()
    return "layout_" + hashlib.sha256(text).hexdigest()[:12], text


def record(layout: Any) -> Record:
    key, text = _encode(layout)
    return {key: jnp.asarray(np.frombuffer(text, np.uint8))}


def read(text: Any) -> Any:
    return json.loads(np.asarray(text, np.uint8).tobytes())


def check(saved: Record, layout: Any, causes: str) -> None:
    if _encode(layout)[0] not in saved:
        raise ValueError(
            f"The optimizer state was made for other parameter shapes, or for another {causes}. "
            "For the same model, convert it with demo_optax.resize_workers(state, tx.init(params))."
        )
