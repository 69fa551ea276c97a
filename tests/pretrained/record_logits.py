"""Records Hugging Face's logits: python -m tests.pretrained.record_logits

It needs torch and transformers, which the tests do not.
"""

import numpy as np

from tests.launch import ROOT

RECORD = ROOT / "tests/data/smollm2_logits.npz"
TOKENS = np.random.default_rng(0).integers(20_000, size=(2, 24))
STRIDE = 97


def logits():
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model(torch.tensor(TOKENS)).logits.detach().numpy()


if __name__ == "__main__":
    np.savez(RECORD, tokens=TOKENS, logits=logits()[..., ::STRIDE])
