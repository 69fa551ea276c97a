"""Records each family's tensors, and the class of the module that has each.

python -m tests.architectures.record_pytorch  # it needs torch and transformers
"""

import json
import re

from tests.launch import ROOT

RECORD = ROOT / "tests/data/architectures/pytorch.jsonl"
FAMILIES = (
    "t5 gpt2 vit llama qwen3 gemma2 bert bart whisper wav2vec2 resnet convnext clip dinov2 swin "
    "gpt_neox mixtral mamba falcon bloom opt videomae"
)


def tensors(family):
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))

    def kind(module):
        classes = (
            torch.nn.Embedding,
            torch.nn.Linear,
            torch.nn.Conv1d,
            torch.nn.Conv2d,
            torch.nn.Conv3d,
        )
        return next((x for x in classes if isinstance(module, x)), type(module)).__name__

    return {
        name: [list(tensor.shape), kind(model.get_submodule(name.rpartition(".")[0]))]
        for name, tensor in model.named_parameters()
        if not re.search(
            r"\.[1-9]\d*\.(?!layer_norm|Dense)", name
        )  # the first layer stands for all
    }


if __name__ == "__main__":
    lines = (json.dumps([x, tensors(x)], separators=(",", ":")) for x in FAMILIES.split())
    RECORD.write_text("\n".join(lines) + "\n", encoding="utf-8")
