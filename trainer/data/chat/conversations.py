"""Prepares conversations: from a row to its text, and from that to the stored sequences."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainer.data.chat import messages
from trainer.data.chat.template import TRAINING_DATE, ChatTemplate, Conversation, TemplateRefusal
from trainer.data.chat.turns import TurnFinder
from trainer.data.readers import Input
from trainer.data.records import Record, skip
from trainer.data.streams import BadInput, BadRow, UnusableRow, is_unicode, too_large
from trainer.data.tokenizers import Tokenizer
from trainer.errors import UserError
from trainer.io.console import warn

NOTHING_TO_LEARN: Record = ("",)  # counted with the empty rows


class Conversations:
    """Each is stored as the tokens before the first scored one, the rest, and the rest's mask.

    The mask ends at the last scored token, so the lengths alone tell what fits in a sequence.
    """

    columns: tuple[str, ...] = (*messages.MESSAGE_KEYS, *messages.SETTING_KEYS)

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._warned: set[str] = set()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, TRAINING_DATE)

    @functools.cached_property
    def turns(self) -> TurnFinder:
        try:
            finder = TurnFinder(self.template)
        except UserError as error:  # no row is at fault, so skipping rows cannot help
            raise BadInput(error.message) from None
        if missing := self.template.missing_markers():
            warn(
                f"Warning: the chat template writes {', '.join(missing)}, which "
                f"{self.tokenizer.name} has no token for and spells out as text. Check that the "
                "template suits this tokenizer."
            )
        if self.template.splits_first_token():
            warn(
                "Warning: the end of the chat template's generation prompt merges with an answer's "
                "first token, so replies would start from a token that training never shows there. "
                "If that prompt ends with a space, remove it."
            )
        return finder

    def read(self, source: Input, done: int) -> Iterator[Record | BadRow]:
        """One for each row after the first `done`."""
        reading = source.reading
        if reading.header is None:  # only by their names can a table's columns be told apart
            source.reading = reading.model_copy(update={"header": True})
        rows = source.rows(columns=(*self.columns, reading.text_key, reading.input_key))
        for index, row in enumerate(rows):
            if index < done:
                continue
            if isinstance(row, BadRow):
                yield skip(source, row)
                continue
            number, values = row
            if source.format in ("parquet", "hub"):
                values = messages.without_nulls(values)
            try:
                record = self.record(values, source, number)
                for text in (field for field in record if isinstance(field, str)):
                    if len(text) > reading.max_record_mb << 20:
                        raise UnusableRow(too_large(reading))
                    if not is_unicode(text):
                        raise UnusableRow("it holds half of a surrogate pair, which is not text.")
                yield record
            except (UnusableRow, TemplateRefusal, RecursionError) as problem:
                yield skip(source, BadRow(number, str(problem)))

    def record(self, row: messages.Row, source: Input, number: int) -> Record:
        key = source.reading.text_key
        conversation = messages.conversation_of(row, None if key == "text" else key)
        turns = self.turns
        if not any(map(_teaches, conversation.messages)):
            return NOTHING_TO_LEARN
        text, spans = turns.scored(conversation)
        self.check_omissions(conversation, text, source.location(number))
        return text, np.array(spans, np.int64).reshape(-1, 2)

    def encode(self, records: Sequence[Any]) -> Iterator[list[np.ndarray]]:
        """The sequences of each record that has something to learn from."""
        texts = [text for text, _ in records]
        encodings = self.template.backend.encode_batch(texts, add_special_tokens=False)
        for encoding, (_, spans) in zip(encodings, records, strict=True):
            starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
            # As in transformers, a token is scored if any of its characters is.
            span = spans[:, 1].searchsorted(starts, side="right")
            scored = stops > np.append(spans[:, 0], np.inf)[span]
            scored[:1] = False  # nothing predicts the first token
            if len(places := np.flatnonzero(scored)):
                ids, first = np.array(encoding.ids), places[0]
                yield [ids[:first], ids[first:], scored[first : places[-1] + 1]]

    def check_omissions(self, conversation: Conversation, text: str, location: str) -> None:
        """Templates silently leave out what they do not know."""
        source, every = self.template.source(conversation), conversation.messages
        if "tool_calls" not in source and any("tool_calls" in message for message in every):
            raise UnusableRow(
                "the chat template leaves out its tool calls. Set data.chat_template to a "
                "template that writes them."
            )
        system = [each["content"] for each in every if each["role"] in ("system", "developer")]
        omitted = {
            "system message": any(content.strip() not in text for content in system),
            "tools": conversation.tools and "tools" not in source,
        }
        for what in omitted:
            if omitted[what] and what not in self._warned:
                self._warned.add(what)
                warn(
                    f"Warning: {location}: the chat template leaves out the {what} of this row "
                    "and of any like it. Put that text in a user's message, or set "
                    "data.chat_template to another template."
                )


def _teaches(message: dict[str, Any]) -> bool:
    written = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(written and message.get("weight", 1))
