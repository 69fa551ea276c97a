"""A chat's tokens under the model's own template, and which of them are the assistant's."""

import functools
import re
from typing import Any

import numpy as np

from demo_optax.trainer.data.records import Chat
from demo_optax.trainer.data.tokenizer import Tokenizer

_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE = "Probe"


def _without_nulls(value: Any) -> Any:
    """Parquet gives every message all the fields that any has."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(x) for key, x in value.items() if x is not None or key == "content"
        }
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


class ChatEncoder:
    """A template may mark the assistant's part. Otherwise it is what a turn adds to its prompt."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and whether each is the assistant's."""
        auto = self._tokenizer.auto
        if not auto.chat_template:
            raise ValueError(
                f"{chat.place}, is a chat, and the model has no chat template. Give its Instruct "
                "version as --model, or put a chat_template.jinja into its folder."
            )
        chat = chat._replace(messages=_without_nulls(chat.messages))
        if _MARK.search(auto.get_chat_template(tools=chat.tools)):
            found = self._apply(chat, return_dict=True, return_assistant_tokens_mask=True)
            is_assistants = np.array(found["assistant_masks"], bool)
        else:
            whole = self._apply(chat, tokenize=False)
            found = auto(whole, add_special_tokens=False, return_offsets_mapping=True)
            starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
            is_assistants = np.zeros(len(starts), bool)
            for turn, message in enumerate(chat.messages):
                if message["role"] == "assistant":
                    start, end = self._span(chat, turn, whole)
                    is_assistants |= (ends > start) & (starts < end)
        return np.array(found["input_ids"], self._tokenizer.dtype), is_assistants

    def _apply(self, chat: Chat, turns: int | None = None, **options: Any) -> Any:
        try:
            apply = self._tokenizer.auto.apply_chat_template
            return apply(chat.messages[:turns], tools=chat.tools, **options)
        except Exception as error:  # A template may raise anything.
            raise ValueError(
                f"{chat.place}, is a chat that the model's template refuses ({error}). Mend or "
                "remove it."
            ) from None

    def _span(self, chat: Chat, turn: int, whole: str) -> tuple[int, int]:
        """The characters of one of the assistant's turns."""
        prompt = turn and self._apply(chat, turn, tokenize=False, add_generation_prompt=True)
        if prompt and whole.startswith(prompt):
            with_it = self._apply(chat, turn + 1, tokenize=False)
            if whole.startswith(with_it) and len(with_it) > len(prompt):
                return len(prompt), len(with_it)
            # Some templates write a turn differently once it is no longer the last.
            if self._end_of_a_turn and (end := whole.find(self._end_of_a_turn, len(prompt))) >= 0:
                return len(prompt), end + len(self._end_of_a_turn)
        raise ValueError(
            f"{chat.place}, is a chat in which the model's template does not show the assistant's "
            f"part: what it writes before message {turn + 1} is not that message's prompt. Put "
            "{% generation %} and {% endgeneration %} around that part in chat_template.jinja."
        )

    @functools.cached_property
    def _end_of_a_turn(self) -> str:
        """The special token that follows an answer, with the white space after it."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        after = self._apply(Chat(turns, None, "A trial"), tokenize=False).partition(_PROBE)[2]
        names = "|".join(map(re.escape, self._tokenizer.auto.get_added_vocab()))
        found = re.match(rf"\s*((?:{names})\s*)", after)
        return found[1] if found else ""
