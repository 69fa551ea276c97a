"""What a model's config.json asks for. A key that matters is used, or refused by name."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

# Each family's defaults in transformers, where they are not Llama's.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
}
# Any other value is refused.
_SERVED = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """`stack` has the arguments of `demo_optax.nn.Llama`."""

    stack: dict[str, Any]
    vocabulary: int
    tied: bool
    longest_context: float
    end_token: int | None


def _refuse(key: str, value: object, served: object) -> None:
    raise ValueError(
        f"The model's config.json has {key}={value!r}, and only {served} is served. Give a plain "
        "Llama, Qwen2 or Qwen3."
    )


def _rope(given: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Since version 5, transformers keeps all of this under `rope_parameters`."""
    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = given.get(key) or {}
    theta = rope.get("rope_theta", given.get("rope_theta", 10_000.0))
    kind, pairs = rope.get("rope_type", rope.get("type", "default")), head_size // 2
    if rope.get("partial_rotary_factor", 1) != 1:
        _refuse(f"{key}.partial_rotary_factor", rope["partial_rotary_factor"], 1)
    if kind == "default":
        return {"rope_theta": theta}
    if kind not in ("linear", "llama3"):
        _refuse(f"{key}.rope_type", kind, "default, linear or llama3")
    kept = np.zeros(pairs)
    if kind == "llama3":
        # A wave that turned often in the original context is kept, and a long one is stretched.
        turns = (
            rope["original_max_position_embeddings"]
            / math.tau
            / theta ** (np.arange(pairs) / pairs)
        )
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return {"rope_theta": theta, "rope_scales": tuple(kept + (1 - kept) / rope["factor"])}


def _read(given: dict[str, Any]) -> Config:
    if (family := given["model_type"]) not in FAMILIES:
        _refuse("model_type", family, " or ".join(FAMILIES))
    given = FAMILIES[family] | given
    for key, served in _SERVED.items():
        if given.get(key) not in (None, *served):
            _refuse(key, given[key], repr(served[0]) if served else "a model without it")
    if kinds := set(given.get("layer_types") or ()) - {"full_attention"}:
        _refuse("layer_types", kinds.pop(), "'full_attention'")
    head_size = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
    stack = {
        "features": given["hidden_size"],
        "hidden_features": given["intermediate_size"],
        "num_heads": given["num_attention_heads"],
        "num_layers": given["num_hidden_layers"],
        "num_kv_heads": given.get("num_key_value_heads"),
        "head_size": head_size,
        "norm_eps": given.get("rms_norm_eps", 1e-6),
        "qkv_bias": family == "qwen2",
        "qk_norm": family == "qwen3",
    }
    ends = given.get("eos_token_id")
    return Config(
        stack=stack | _rope(given, head_size),
        vocabulary=given["vocab_size"],
        tied=bool(given.get("tie_word_embeddings")),
        longest_context=given.get("max_position_embeddings", math.inf),
        end_token=min(ends, default=None) if isinstance(ends, list) else ends,
    )


def read(text: bytes) -> Config:
    try:
        return _read(json.loads(text))
    except KeyError as error:
        raise ValueError(f"The model's config.json lacks {error}. Give its original.") from None
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError) as error:
        raise ValueError(
            f"The model's config.json is broken: {error}. Give its original."
        ) from None
