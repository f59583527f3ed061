"""Finds the assistant's turns in a rendered conversation.

A conversation is rendered whole, as transformers renders it. A turn runs from where the
generation prompt for it would end, through the token that ends it. The messages' own text is never
searched for, since templates trim, escape and drop it, and a user can repeat it.
"""

import re
from collections.abc import Sequence
from typing import Any

from trainer.data.chat.template import MARK, ChatTemplate, Conversation, Span
from trainer.data.streams import UnusableRow


class TurnFinder:
    def __init__(self, template: ChatTemplate) -> None:
        template.require_end_token()
        self._template = template
        ids = {*template.end_ids, template.tokenizer.eos_id}
        self._end = re.compile("|".join(re.escape(template.token(n)) for n in ids))

    def scored(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and what the loss covers. The template's own markers decide, if it has any."""
        text, marked = self._template.render_marked(conversation)
        turns = [n for n, each in enumerate(conversation.messages) if each["role"] == "assistant"]
        weighted = [n for n in turns if conversation.messages[n].get("weight", 1)]
        if marked and weighted == turns:
            return text, [self._with_end(text, *span) for span in marked]
        masked = conversation.with_messages(self._without_ends(conversation.messages))
        plain = text if masked == conversation else self._template.render(masked)
        if len(plain) != len(text):
            raise UnusableRow("a message holds the token that ends a turn. Remove it.")
        starts = [self.start(masked, plain, n) for n in turns]
        return text, [
            (start, self._stop(masked, plain, n, start, following))
            for n, start, following in zip(turns, starts, [*starts[1:], len(text)], strict=False)
            if n in weighted
        ]

    def start(self, conversation: Conversation, text: str, turn: int) -> int:
        """Where message number `turn`, an assistant's, begins in the conversation's `text`."""
        render, messages = self._template.render, conversation.messages
        if turn == 0:
            return self._first_start(conversation, text)
        prompt = render(conversation.with_messages(messages[:turn]), prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # The template rewrites what came before, so compare only what follows the last message.
        mark = MARK * (text.count(MARK) + 1)
        before = messages[turn - 1] | {"content": messages[turn - 1]["content"] + mark}
        head = [*messages[: turn - 1], before]
        _, found, header = render(conversation.with_messages(head), prompt=True).rpartition(mark)
        rest = render(conversation.with_messages(head + messages[turn:])).rpartition(mark)[2]
        if not found or not text.endswith(rest):
            raise _not_found(turn)
        # A prompt may open a <think> that the turn lacks. Only whole tokens of it count.
        tokens = self._template.backend.encode(header, add_special_tokens=False).offsets
        shared = shared_length(header, rest)
        return len(text) - len(rest) + max((end for _, end in tokens if end <= shared), default=0)

    def _first_start(self, conversation: Conversation, text: str) -> int:
        """Few templates render a prompt of no messages, so this looks for the usual header."""
        asked = conversation.with_messages([{"role": "user", "content": MARK}])
        closed, opened = (self._template.render(asked, prompt) for prompt in (False, True))
        header = opened[shared_length(closed, opened) :]
        if not header or header not in text:
            raise _not_found(0)
        return text.index(header) + len(header)

    def _stop(
        self, conversation: Conversation, text: str, turn: int, start: int, limit: int
    ) -> int:
        pattern = self._end
        if conversation.messages[turn].get("tool_calls"):  # which may have an end of its own
            so_far = conversation.with_messages(conversation.messages[: turn + 1])
            backend = self._template.backend
            ids = self._template.encode(self._template.render(so_far).rstrip()[-64:])
            if (last := backend.get_added_tokens_decoder().get(ids[-1])) and last.special:
                pattern = re.compile(f"{pattern.pattern}|{re.escape(last.content)}")
        if not (end := pattern.search(text, start, limit)):
            raise _not_found(turn)
        return end.end()

    def _with_end(self, text: str, start: int, stop: int) -> Span:
        """A model cannot learn to stop from markers that leave out the end token."""
        if not self._end.search(text, start, stop):
            after = len(text) - len(text[stop:].lstrip())
            stop = end.end() if (end := self._end.match(text, after)) else stop
        return start, stop

    def _without_ends(self, value: Any) -> Any:
        """With other text of the same length wherever a message quotes an end token."""
        if isinstance(value, dict):
            return {key: self._without_ends(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._without_ends, value))
        if isinstance(value, str):
            return self._end.sub(lambda end: "_" * len(end[0]), value)
        return value


def shared_length(*sequences: Sequence[Any]) -> int:
    """The length of their common prefix."""
    columns = enumerate(zip(*sequences, strict=False))
    differing = (n for n, items in columns if items.count(items[0]) < len(items))
    return next(differing, min(map(len, sequences)))


def _not_found(turn: int) -> UnusableRow:
    return UnusableRow(
        f"the chat template does not show where message {turn + 1} begins and ends. Put "
        "{% generation %} and {% endgeneration %} around the assistant's turn in a copy of the "
        "template, and set data.chat_template to that."
    )
