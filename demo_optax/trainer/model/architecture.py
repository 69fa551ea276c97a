"""What a model's config.json asks for. A key that matters is used, or refused by name."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np
import transformers

_PRE_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_POST_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_FUSED = dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj")
_FUSED |= dict.fromkeys(("gate", "up"), "mlp.gate_up_proj")


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family differs from Llama, beyond what its configuration says.

    Attributes:
        norms: A layer's norms, each with its module in transformers.
        fused: The kernels that transformers keeps in another module, in their order there.
        qkv_bias: Whether queries, keys and values have biases.
        qk_norm: Whether queries and keys are normed, by each head or over all heads.
        norm_offset: What a norm adds to its stored scale.
        scales_embedding: Whether the embedding is multiplied by the root of the width.
    """

    norms: Mapping[str, str] = dataclasses.field(default_factory=_PRE_NORMS.copy)
    fused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    qkv_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    norm_offset: int = 0
    scales_embedding: bool = False


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "smollm3": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm="each head"),
    "olmo2": Family(norms=_POST_NORMS, qk_norm="all heads"),
    "phi3": Family(fused=_FUSED),
    "gemma3_text": Family(
        norms=_PRE_NORMS | _POST_NORMS | {"mlp_norm": "pre_feedforward_layernorm"},
        qk_norm="each head",
        norm_offset=1,
        scales_embedding=True,
    ),
}
# Of these, only the language model is trained and exported.
WITH_IMAGES = {"gemma3": "Gemma3ForCausalLM"}
# Any other value is refused.
_SERVED = {
    "hidden_act": ("silu", "swish", "gelu_pytorch_tanh"),
    "hidden_activation": ("silu", "swish", "gelu_pytorch_tanh"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_bidirectional_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "quantization_config": (),
}
_ROPE_TYPES = ("default", "linear", "llama3", "longrope")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that the arithmetic depends on.

    Attributes:
        frequencies: Each layer's rotary frequencies. Entries of a head beyond them do not turn.
        rotary_gain: A factor on the entries that turn.
        windows: How many tokens one sees in each layer, or None if it sees all in every layer.
        attention_scale: The factor on the scores.
        first_spread: The standard deviation of weights that are drawn anew.
    """

    family: Family
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    is_tied: bool
    has_gelu: bool
    norm_eps: float
    frequencies: tuple[tuple[float, ...], ...]
    rotary_gain: float
    windows: tuple[int, ...] | None
    attention_scale: float
    first_spread: float
    longest_context: int


def _refuse(key: str, value: object, served: str) -> NoReturn:
    raise ValueError(
        f"The model's config.json has {key}={value!r}, and only {served} is served. Give another "
        "--model."
    )


def _frequencies(rope: Mapping[str, Any], head_size: int) -> np.ndarray:
    kind = rope["rope_type"]
    if kind not in _ROPE_TYPES:
        _refuse("rope_type", kind, " or ".join(_ROPE_TYPES))
    pairs = int(head_size * rope.get("partial_rotary_factor", 1)) // 2
    plain = float(rope["rope_theta"]) ** -(np.arange(pairs) / pairs)
    if kind == "linear":
        return plain / rope["factor"]
    if kind == "longrope":
        return plain / np.array(rope["short_factor"])
    if kind == "llama3":
        # A wave that turned often in the original context is kept, and a long one is stretched.
        turns = rope["original_max_position_embeddings"] * plain / math.tau
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return plain * (kept + (1 - kept) / rope["factor"])
    return plain


def _from_keys(given: Mapping[str, Any]) -> Architecture:
    """`given` has all of its family's keys, in today's spelling."""
    layers = given["num_hidden_layers"]
    head_size = given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"]
    window = given.get("sliding_window") or 0
    kinds = (
        given.get("layer_types") or ["sliding_attention" if window else "full_attention"] * layers
    )
    for kind in set(kinds) - {"full_attention", "sliding_attention"}:
        _refuse("layer_types", kind, "full_attention or sliding_attention")
    rope = given["rope_parameters"]
    turns = given.get("no_rope_layers") or [1] * layers
    frequencies = [
        turns[i] * _frequencies(rope.get(kinds[i], rope), head_size) for i in range(layers)
    ]
    longest = given["max_position_embeddings"]
    windows = tuple(window if kind == "sliding_attention" else longest for kind in kinds)
    rotary_gain = 1.0
    if rope.get("rope_type") == "longrope":
        # Beyond its original context, transformers changes to other frequencies.
        original = rope["original_max_position_embeddings"]
        stretch = max(1, rope.get("factor") or longest / original)
        rotary_gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original))
        longest = original
    return Architecture(
        family=FAMILIES[given["model_type"]],
        vocabulary=given["vocab_size"],
        width=given["hidden_size"],
        mlp_width=given["intermediate_size"],
        layers=layers,
        heads=given["num_attention_heads"],
        kv_heads=given["num_key_value_heads"],
        head_size=head_size,
        is_tied=given["tie_word_embeddings"],
        has_gelu="gelu" in (given.get("hidden_activation") or given["hidden_act"]),
        norm_eps=given["rms_norm_eps"],
        frequencies=tuple(tuple(own.tolist()) for own in frequencies),
        rotary_gain=rotary_gain,
        windows=windows if min(windows) < longest else None,
        attention_scale=given.get("query_pre_attn_scalar", head_size) ** -0.5,
        first_spread=given["initializer_range"],
        longest_context=longest,
    )


def text_config(text: bytes) -> transformers.PreTrainedConfig:
    """That of the language model, as transformers reads it."""
    try:
        given = json.loads(text)
        family = given.pop("model_type")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"The model's config.json is broken, or has no model_type ({error}). Give its original."
        ) from None
    if family not in (*FAMILIES, *WITH_IMAGES):
        _refuse("model_type", family, " or ".join([*FAMILIES, *WITH_IMAGES]))
    for keys in (given, given.get("text_config") or {}):
        for key, served in _SERVED.items():
            if keys.get(key) not in (None, *served):
                _refuse(key, keys[key], " or ".join(map(repr, served)) or "a model without it")
    try:
        config = transformers.AutoConfig.for_model(family, **given).get_text_config()
    except Exception as error:  # Its validators raise several kinds.
        raise ValueError(f"transformers refuses the model's config.json: {error}") from None
    if family in WITH_IMAGES:
        config.architectures = [WITH_IMAGES[family]]
    return config


def read(text: bytes) -> Architecture:
    return _from_keys(text_config(text).to_dict())
