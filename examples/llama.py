"""Loads a Llama from Hugging Face into `demo_optax.nn.Llama`, and predicts a prompt's next token.

python examples/llama.py --prompt "The capital of France is"
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.flax
import tokenizers
from flax import nnx

from demo_optax import nn

MODEL = "HuggingFaceTB/SmolLM2-135M"
NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def download(name: str) -> Path:
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


class LanguageModel(nnx.Module):
    """The weights in `folder`, sharded over the mesh axis "tp". `options` go to `nn.Llama`."""

    def __init__(self, folder: Path, **options: Any) -> None:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        unknown = [key for key in ("rope_scaling", "attention_bias", "mlp_bias") if config.get(key)]
        if unknown or config["model_type"] != "llama":
            raise ValueError(f"--model has {unknown or config['model_type']}. Give a plain Llama.")
        stored: dict[str, jax.Array] = {}
        for path in folder.glob("*.safetensors"):
            stored |= safetensors.flax.load_file(path)
        layers, width = config["num_hidden_layers"], config["hidden_size"]

        def tensor(name: str) -> np.ndarray:
            return np.asarray(stored[f"{name}.weight"], np.float32)

        def stack() -> nn.Llama:
            return nn.Llama(
                width,
                config["intermediate_size"],
                config["num_attention_heads"],
                layers,
                num_kv_heads=config.get("num_key_value_heads"),
                head_size=config.get("head_dim"),
                rope_theta=config["rope_theta"],
                norm_eps=config["rms_norm_eps"],
                axis_name="tp",
                rngs=nnx.Rngs(0),
                **options,
            )

        self.stack = nnx.eval_shape(stack)
        for ours, theirs in NAMES.items():
            # PyTorch's kernels are (outputs, inputs).
            value = np.stack([tensor(f"model.layers.{i}.{theirs}").T for i in range(layers)])
            weight = getattr(self.stack, ours)
            weight.set_value(jax.device_put(value, jax.P(*weight.out_sharding)))
        self.embedding = nnx.Param(jnp.asarray(tensor("model.embed_tokens")))
        tied = config["tie_word_embeddings"]
        self.head = self.embedding if tied else nnx.Param(jnp.asarray(tensor("lm_head")))
        self.norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=nnx.Rngs(0))
        self.norm.scale[...] = jnp.asarray(tensor("model.norm"))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.norm(self.stack(self.embedding[...][tokens])) @ self.head[...].T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="its name on the hub (%(default)s)")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--devices", type=int, default=3, help="that share it (%(default)s)")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    jax.set_mesh(jax.sharding.Mesh(jax.devices()[: args.devices], ("tp",)))

    folder = download(args.model)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (tokens := tokenizer.encode(args.prompt).ids):
        raise ValueError("--prompt has no tokens. Give some text.")
    # Domino's two tiles need two sequences.
    logits = nnx.jit(LanguageModel.__call__)(LanguageModel(folder), np.array([tokens] * 2))
    chances = np.asarray(jax.nn.softmax(logits[0, -1]))
    for token in np.argsort(-chances)[:5]:
        print(f"{chances[token]:.3f} {tokenizer.decode([token])!r}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
