"""A tiny model is trained, exported, and asked through transformers' own `generate`."""

import json

import pytest
import tokenizers
import transformers

from demo_optax.trainer.model import small
from tests.trainer.helpers import as_lines, command, saved
from tests.trainer.test_chats import PLAIN

pytestmark = pytest.mark.pretrained
FACTS = {"Poland": "Warsaw", "Peru": "Lima", "Japan": "Tokyo"}


def base_model(folder):
    """Its only end of a sequence is the end of a text, and it has no template."""
    files = small.files()
    tokenizer = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 64, "intermediate_size": 128}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | sizes).encode()
    files["tokenizer.json"] = tokenizer.to_str().encode()
    for name, content in files.items():
        saved(folder, name, content)
    return folder


def test_it_says_what_it_was_taught_and_stops(tmp_path):
    pytest.importorskip("torch")
    texts = [{"text": f"{country} has {city}."} for country, city in FACTS.items()]
    chats = [{"instruction": f"{country}?", "output": city} for country, city in FACTS.items()]
    chats.append({"prompt": "Peru?", "completion": "Quito", "label": False})
    # Whole documents are held out with their copies, so each is given a number as well.
    records = [
        {
            key: f"{i} {x}" if key in ("text", "instruction", "prompt") else x
            for key, x in fact.items()
        }
        for i in range(100)
        for fact in texts + chats
    ]
    store = tmp_path / "store"
    flags = ["--store", store, "--name", "a", "--out", tmp_path, "--cache", tmp_path / "cache"]
    flags += ["--model", base_model(tmp_path / "base"), "--from-scratch", "--inner", "muon"]
    flags += ["--chat-template", saved(tmp_path, "chat.jinja", PLAIN.encode())]
    flags += ["--data", saved(tmp_path, "data.jsonl", as_lines(records)), "--context", 64]
    command("train", *flags, "--steps", 128, "--top-k", 2048, "--micro-batch", 1, "--batch", 8)
    command("export", store, tmp_path / "export")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")

    def reply(inputs):
        tokens = model.generate(inputs["input_ids"], max_new_tokens=40)
        return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])

    for country, city in FACTS.items():
        assert (
            reply(tokenizer(f"42 {country}", return_tensors="pt")) == f" has {city}.<|endoftext|>"
        )
        question = [{"role": "user", "content": f"42 {country}?"}]
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        assert reply(tokenizer.apply_chat_template(question, **options)) == f"{city}<|im_end|>"
