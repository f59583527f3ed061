"""Conversations for a model to answer: from a string, a list of messages, or a file's rows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.data import Reading
from trainer.data.chat import messages
from trainer.data.chat.template import Conversation
from trainer.data.readers import Input
from trainer.data.records import prompt_of, read_inputs
from trainer.data.streams import UnusableRow, is_unicode
from trainer.errors import UserError


def as_prompt(
    given: Any, system: str | None = None, tools: Sequence[Mapping[str, Any]] | None = None
) -> Conversation:
    """A string is a user's message. `system` serves a conversation that has no system message."""
    row: dict[str, Any] = {"tools": tools and list(tools)}
    if isinstance(given, Conversation):
        row = {"tools": given.tools, "chat_template_kwargs": given.variables}
        given = given.messages
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    given = list(given) if isinstance(given, tuple) else given
    try:
        return _answerable(messages.conversation_of(row | {"messages": given, "system": system}))
    except UnusableRow as problem:
        raise UserError(f"The conversation cannot be answered: {problem}") from None


def read_conversations(path: str, reading: Reading) -> list[Conversation | str]:
    """Each row's messages, or else its prompt as `trainer sample` reads it."""
    keys = *messages.MESSAGE_KEYS, *messages.SETTING_KEYS, "prompt"
    return read_inputs(path, reading, _of_row, (*keys, reading.input_key, reading.text_key))


def _of_row(row: messages.Row, source: Input) -> Conversation | str:
    """A row of training data serves too, without the answer that it ends with."""
    if source.format in ("parquet", "hub"):
        row = messages.without_nulls(row)
    reading = source.reading
    keys = reading.input_key, reading.text_key, "prompt"
    key = next((key for key in keys if messages.is_listed(messages.column(row, key))), None)
    is_named = reading.input_key != "input"  # so no other key will do
    if key or (not is_named and any(messages.column(row, k) for k in messages.MESSAGE_KEYS)):
        conversation = messages.conversation_of(row, key)
    else:
        prompt = prompt_of(row, source)
        conversation = messages.with_settings(row, [{"role": "user", "content": prompt}])
        if not any(messages.column(row, key) for key in messages.SETTING_KEYS):
            return prompt
    while conversation.messages and conversation.messages[-1]["role"] == "assistant":
        conversation.messages.pop()
    return _answerable(conversation)


def _answerable(conversation: Conversation) -> Conversation:
    if not conversation.messages or conversation.messages[-1]["role"] in ("assistant", "system"):
        raise UnusableRow("it must end with a user's message, or with a tool's result.")
    if not is_unicode(json.dumps(conversation.messages, ensure_ascii=False, default=str)):
        raise UnusableRow("it is not UTF-8 text.")
    return conversation
