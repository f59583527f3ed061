"""Prepares DPO's rows: a prompt with a chosen and a rejected answer, as text or as messages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainer.data.chat import messages
from trainer.data.chat.conversations import NOTHING_TO_LEARN, Conversations
from trainer.data.chat.messages import Row, column, is_listed
from trainer.data.chat.template import Message
from trainer.data.chat.turns import shared_length
from trainer.data.readers import Input
from trainer.data.records import Record
from trainer.data.streams import UnusableRow, option
from trainer.io.console import warn

ANSWERS = ("chosen", "rejected")
_LIKE_PROMPTS = ("question", "instruction", "query")


class Preferences(Conversations):
    """Each is stored as the prompt's tokens and each answer's, cut where TRL cuts them."""

    columns = (*Conversations.columns, "prompt", *ANSWERS, *_LIKE_PROMPTS)

    def record(self, row: Row, source: Input, number: int) -> Record:
        """The prompt, the prompt with each answer, and whether the template wrote them."""
        answers = [column(row, key) for key in ANSWERS]
        if None in answers:
            raise UnusableRow(
                f'it has no "{ANSWERS[answers.index(None)]}", only {", ".join(row) or "nothing"}. '
                'DPO needs "chosen" and "rejected".'
            )
        key, prompt = _prompt(row, source.reading.input_key)
        if answers[0] == answers[1]:
            return NOTHING_TO_LEARN
        if all(map(_is_text, (prompt or "", *answers))):
            if column(row, "system"):
                warn(
                    f'Warning: {source.path}: "system" is left out of the rows that are all text, '
                    "since no chat template renders those. Write each prompt as a list of messages."
                )
            return *_texts(prompt, *answers), np.array([False])
        turns = self.turns
        chosen, rejected = (
            messages.with_settings(row, _whole(prompt, key, column(row, name), name))
            for name in ANSWERS
        )
        shared = shared_length(chosen.messages, rejected.messages)
        if chosen == rejected:
            return NOTHING_TO_LEARN
        following = [each.messages[shared : shared + 1] for each in (chosen, rejected)]
        if not shared or not all(first and first[0]["role"] == "assistant" for first in following):
            raise UnusableRow(
                '"chosen" and "rejected" must share a prompt, and first differ in an assistant\'s '
                "message."
            )
        texts = [self.template.render(each) for each in (chosen, rejected)]
        for conversation, text in zip((chosen, rejected), texts, strict=True):
            self.check_omissions(conversation, text, source.location(number))
        return texts[0][: turns.start(chosen, texts[0], shared)], *texts, np.array([True])

    def encode(self, records: Sequence[Any]) -> Iterator[list[np.ndarray]]:
        for *texts, is_rendered in records:
            if is_rendered[0]:
                encodings = self.template.backend.encode_batch_fast(texts, add_special_tokens=False)
                prompt, *wholes = (encoding.ids for encoding in encodings)
            else:
                prompt, *wholes = (self._framed(ids) for ids in self.tokenizer.encode_batch(texts))
                end = [self.tokenizer.eos_id]
                wholes = [ids if ids[-1:] == end else ids + end for ids in wholes]
            # The prompt's last token may merge with an answer's first. Nothing predicts a first.
            cut = shared_length(prompt, *wholes)
            if wholes[0] != wholes[1] and min(map(len, wholes)) > max(cut, 1):
                yield [np.array(prompt[:cut]), *(np.array(ids[cut:]) for ids in wholes)]

    def _framed(self, encoded: np.ndarray) -> list[int]:
        start, ids = list(self.tokenizer.start_ids), encoded.tolist()
        return ids if ids[: len(start)] == start else start + ids


def _prompt(row: Row, input_key: str) -> tuple[str, Any]:
    """Its key and its value, which is None where each answer begins with the prompt."""
    is_named = input_key != "input"
    if (prompt := column(row, key := input_key if is_named else "prompt")) is not None:
        return key, prompt
    if is_named:
        raise UnusableRow(f'it has no "{input_key}", only {", ".join(row)}.')
    for key in messages.MESSAGE_KEYS:
        if column(row, key):  # which may end with the answer for objective=chat
            start = messages.messages_of(column(row, key), key)
            return key, start[:-1] if start and start[-1]["role"] == "assistant" else start
    given = column(row, input_key)
    for key in _LIKE_PROMPTS:
        if column(row, key) and _is_text(column(row, "chosen")):
            fix = f'To use "{key}", add {option("input_key", key)}'
            fix = f'Join "{key}" and "{input_key}" into one' if given else fix
            raise UnusableRow(f'it has no "prompt". {fix}.')
    return input_key, given


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not is_listed(value)


def _texts(prompt: str | None, chosen: str, rejected: str) -> tuple[str, str, str]:
    if prompt:
        return prompt, prompt + chosen, prompt + rejected
    if not (shared := chosen[: shared_length(chosen, rejected)].removesuffix(" ")):
        raise UnusableRow('it has no "prompt", and "chosen" and "rejected" do not begin with one.')
    return shared, chosen, rejected


def _whole(prompt: Any, prompt_key: str, answer: Any, key: str) -> list[Message]:
    """The prompt's messages and the answer's. Many data sets repeat the prompt in each answer."""
    if _is_text(answer):
        answer = {"role": "assistant", "content": answer}
    rest = messages.messages_of([answer] if isinstance(answer, dict) else answer, key)
    if _is_text(prompt):
        is_repeated = any(message["role"] == "user" for message in rest[:2])
        return rest if is_repeated else [{"role": "user", "content": prompt}, *rest]
    start = messages.messages_of(prompt or [], prompt_key)
    # An answer may repeat the prompt's end, without its system message for example.
    at = next(n for n in range(len(start) + 1) if start[n:] == rest[: len(start) - n])
    if at == len(start) and shared_length(start, rest):
        raise UnusableRow(f'"{key}" begins as "{prompt_key}" does, and then differs from it.')
    return start[:at] + rest
