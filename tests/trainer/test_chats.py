"""A chat's tokens and mask, against those of transformers."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers

from demo_optax.trainer.data.chats import ChatEncoder
from demo_optax.trainer.data.records import Chat
from demo_optax.trainer.data.tokenizer import Tokenizer
from demo_optax.trainer.model import hub
from tests.trainer.helpers import FILES, as_lines, corpus_of, saved

TURNS = {"system": "Be brief.", "user": "Why?", "assistant": "It is the Work."}
CHAT = [{"role": role, "content": TURNS[role]} for role in ["system", *["user", "assistant"] * 2]]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<s>", "</s>"]


def template(answer="{{ m.content }}<|im_end|>\n", prompt="assistant"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>" + prompt + "\n{% endif %}"
    )


def marked(answer):
    return "{% generation %}" + answer + "{% endgeneration %}"


def with_template(text):
    backend = tokenizers.Tokenizer.from_buffer(FILES["tokenizer.json"])
    backend.add_special_tokens(SPECIAL)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    files |= {"config.json": '{"model_type": "llama"}', "chat_template.jinja": text}
    return Tokenizer({name: text.encode() for name, text in files.items() if text})


def ours(tokenizer, chat=CHAT):
    return [x.tolist() for x in ChatEncoder(tokenizer).encode(Chat(chat, None, "line 1"))]


def theirs(tokenizer, text, chat=CHAT):
    options = {"chat_template": text, "return_dict": True, "return_assistant_tokens_mask": True}
    found = tokenizer.auto.apply_chat_template(chat, **options)
    assert 0 < sum(found["assistant_masks"]) < len(found["input_ids"])
    return [found["input_ids"], list(map(bool, found["assistant_masks"]))]


@pytest.mark.parametrize("start", ["", "{% if loop.last %}Hm. {% endif %}"])
def test_a_template_with_no_marks_gives_what_the_marked_one_does(start):
    answer = start + "{{ m.content }}<|im_end|>\n"
    with_marks = template(marked(answer))
    expected = theirs(with_template(with_marks), with_marks)
    assert ours(with_template(template(answer))) == ours(with_template(with_marks)) == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "has no chat template"),
        (template(prompt="bot"), "does not show the assistant's part.*before message 3"),
        ("{{ raise_exception('No system role') }}", r"template refuses \(No system role\)"),
        ("{{ ''.__class__.__mro__ }}", "template refuses.*unsafe"),
    ],
)
def test_a_template_that_cannot_serve_is_named(text, message):
    with pytest.raises(ValueError, match=f"line 1, is a chat.*{message}"):
        ours(with_template(text))


def test_a_row_holds_whole_chats_and_only_the_answers_count(tmp_path):
    tokenizer = with_template(template())
    chats = [[CHAT[1], {"role": "assistant", "content": "yes " * i}] for i in range(1, 21)]
    records = [{"messages": chat} for chat in [*chats, CHAT[:2]]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    paths = [tmp_path / "a.parquet", saved(tmp_path, "a.jsonl", as_lines(records))]
    corpus, same = (corpus_of(path, tokenizer=tokenizer, context=128) for path in paths)
    rows = [corpus.row(i) for i in range(corpus.rows)]
    assert sum(row.has_loss[1:].sum() for row in rows) == corpus.index.tokens_with_a_loss
    rows += map(corpus.held_out_row, corpus.held_out_places(9))
    found = [
        [row.tokens[is_own].tolist(), row.has_loss[is_own].tolist()]
        for row in rows
        for number in np.unique(row.documents[row.has_loss])
        for is_own in [row.documents == number]
    ]
    assert sorted(found) == sorted(ours(tokenizer, chat) for chat in chats)
    assert corpus.digest == same.digest


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name",
    ["smollm2", "smollm3", "llama3", "llama3_2", "qwen2_5", "qwen3", "gemma3", "phi3", "mistral"],
)
def test_real_templates_give_the_masks_of_their_marked_versions(name):
    """TRL keeps each published template, and a copy in which it has marked the assistant's part."""
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("trl is absent")
    folder = Path(trl.origin).with_name("chat_templates")
    published, with_marks = ((folder / f"{name}{x}.jinja").read_text() for x in ("", "_training"))
    tokenizer = with_template(published)
    if "endgeneration" in published:
        with_marks = published
    chat = CHAT[1:3] if name == "qwen3" else CHAT[1:]  # The copy writes earlier turns differently.
    assert ours(tokenizer, chat) == theirs(tokenizer, with_marks, chat)
    assert ours(tokenizer, CHAT[1:])[0] == tokenizer.auto.apply_chat_template(CHAT[1:])["input_ids"]


@pytest.mark.pretrained
def test_an_instruct_models_own_tokenizer():
    tokenizer = Tokenizer(hub.small_files("HuggingFaceTB/SmolLM2-135M-Instruct"))
    tokens, is_assistants = map(np.array, ours(tokenizer))
    assert tokens.tolist() == tokenizer.auto.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.auto.decode(tokens[is_assistants]) == "It is the Work.<|im_end|>\n" * 2
    assert tokenizer.auto.decode(tokenizer.end_token) == "<|endoftext|>" != tokenizer.auto.eos_token
