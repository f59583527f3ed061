"""A tokenizer's chat template, rendered in transformers' Jinja sandbox."""

import dataclasses
import datetime
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.data.tokenizers import Tokenizer, formats
from trainer.errors import UserError
from trainer.io.console import importing_quietly

Message = dict[str, Any]
Span = tuple[int, int]  # of characters

TRAINING_DATE = datetime.datetime(2024, 7, 26)  # what Llama 3's templates write without a clock
MARK = "Zq7mark"  # text that no template changes, so that it can be found in a rendering
_PROBE = [{"role": role, "content": MARK} for role in ("user", "assistant") * 2]
_MARKER = re.compile(r"<[^<>\s]{2,40}>|\[/?[A-Z_]{3,30}\]")
# The sandbox takes no function from us, so a macro hides the one that reads the clock.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_codes.items() %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class TemplateRefusal(UserError):
    """The template cannot render these messages."""


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For the template, such as Qwen3's `enable_thinking`."""

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return dataclasses.replace(self, messages=messages)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, date: datetime.datetime | None = None) -> None:
        """`date` is for a template that writes today's date, where the text must not change."""
        if not tokenizer.chat_template:
            raise UserError(
                f"The tokenizer {tokenizer.name} has no chat template. Set data.chat_template to "
                "a Jinja file, or to a model whose template it borrows."
            )
        self.tokenizer, self._date = tokenizer, date
        # Unlike `tokenizer.encode`, this reads a written </s> as that token for every kind.
        self.backend, config = tokenizer.converted()
        self._special_tokens = {role: config[role] for role in formats.ROLES if role in config}
        self.sources = _by_name(tokenizer.chat_template)
        start = "".join(map(self.token, tokenizer.start_ids))
        if not self.render(Conversation(_PROBE[:1]), prompt=True).lstrip().startswith(start):
            bos = "bos_token" if start == config.get("bos_token") else json.dumps(start)
            opening = "{{ " + bos + " }}{# The model expects its start token. #}\n"
            self.sources = {name: opening + source for name, source in self.sources.items()}

    def prompt_ids(
        self, messages: Sequence[Message], tools: list[dict[str, Any]] | None = None
    ) -> list[int]:
        """What the model reads before it writes the assistant's next turn, with BOS once."""
        return self.encode(self.render(Conversation(list(messages), tools), prompt=True))

    def encode(self, text: str) -> list[int]:
        """The ids of a rendering, with nothing added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def reply(self, ids: Sequence[int]) -> str:
        """A message's content, without the whitespace that the template writes before it."""
        text = self.tokenizer.decode(ids)
        return "" if self._gap.startswith(text) else text.removeprefix(self._gap)

    @functools.cached_property
    def _gap(self) -> str:
        prompt = self.render(Conversation(_PROBE[:1]), prompt=True)
        gap = self.render(Conversation(_PROBE[:2])).removeprefix(prompt).partition(MARK)[0]
        return gap if gap.isspace() else ""

    def token(self, number: int) -> str:
        """A special token as a template writes it."""
        return self.backend.id_to_token(number) or ""

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, the text ends by opening the assistant's next turn."""
        return self._render(conversation, add_generation_prompt=prompt)[0][0]

    def render_marked(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans of the template's `{% generation %}` blocks, if it has any."""
        if not re.search(r"\{%-?\s*generation\s*-?%\}", self.source(conversation)):
            return self.render(conversation), []
        texts, spans = self._render(conversation, return_assistant_tokens_mask=True)
        return texts[0], spans[0]

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end an assistant's turn. Empty if the template ends it with none."""
        earlier, last = map(self._first_token, self._after_answers())
        if last is None:
            return ()
        return (last,) if earlier is None or earlier == last else (last, earlier)

    @functools.cached_property
    def fingerprint(self) -> str:
        source = json.dumps(self.sources, sort_keys=True)
        described = json.dumps(
            [source, [t for r, t in self._special_tokens.items() if r in source]]
        )
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def missing_markers(self) -> list[str]:
        """What looks like a special token in the template, and is not one of the tokenizer's."""
        found = dict.fromkeys(_MARKER.findall(self.render(Conversation(_PROBE))))
        return [marker for marker in found if self.backend.token_to_id(marker) is None]

    def splits_first_token(self) -> bool:
        """Whether the generation prompt ends inside a token that an answer's start would make."""
        prompt = self.render(Conversation(_PROBE[:1]), prompt=True)
        whole, ids = self.render(Conversation(_PROBE[:2])), self.encode(prompt)
        return whole.startswith(prompt) and self.encode(whole)[: len(ids)] != ids

    def require_end_token(self) -> None:
        if not self.end_ids:
            missing = ", ".join(self.missing_markers())
            raise UserError(
                f"The chat template ends an assistant's turn with {self._after_answers()[1]!r}, "
                f"which holds no special token of {self.tokenizer.name}, so the model could not "
                f"learn to stop.{f' The tokenizer lacks {missing}.' if missing else ''} Set "
                "data.chat_template to a template made for this tokenizer, or to one that ends "
                "each turn with {{ eos_token }}."
            )

    def _after_answers(self) -> tuple[str, str]:
        """What follows an earlier answer, and what follows the last."""
        parts = self.render(Conversation(_PROBE)).split(MARK)
        if len(parts) <= len(_PROBE):
            raise TemplateRefusal(
                "The chat template does not write each message's content. Use one that reads "
                "`role` and `content` from `messages`."
            )
        return parts[-3], parts[-1]

    def _first_token(self, text: str) -> int | None:
        added = self.backend.get_added_tokens_decoder()
        found = [n for n in self.encode(text) if n in added and added[n].content.strip()]
        return min(found, key=lambda n: not added[n].special, default=None)

    def source(self, conversation: Conversation) -> str:
        for name in ("tool_use", "default") if conversation.tools else ("default",):
            if name in self.sources:
                return self.sources[name]
        raise UserError(
            f"The tokenizer {self.tokenizer.name} has chat templates ({', '.join(self.sources)}), "
            "but no default. Save one to a file, and set data.chat_template to it."
        )

    def _render(self, conversation: Conversation, **options: Any) -> Any:
        source, variables = self.source(conversation), self._special_tokens | options
        if self._date and "strftime_now" in source:
            source, variables["date_codes"] = _FIXED_CLOCK + source, _date_codes(self._date)
        try:
            return _renderer()(
                [conversation.messages],
                tools=list(conversation.tools) if conversation.tools else None,
                chat_template=source,
                **{**conversation.variables, **variables},
            )
        except ImportError:
            raise
        except Exception as error:  # a template can fail as any Python expression can
            line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
            raise TemplateRefusal(f"The chat template fails{line}: {error}") from None


@functools.cache
def _renderer() -> Any:
    with importing_quietly():
        from transformers.utils.chat_template_utils import render_jinja_template
    return render_jinja_template


def _by_name(template: Any) -> dict[str, str]:
    """A few models have several templates, as a mapping or as a list of named ones."""
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}
    return {"default": template} if isinstance(template, str) else dict(template)


@functools.cache
def _date_codes(date: datetime.datetime) -> dict[str, str]:
    codes = {f"%{letter}": date.strftime(f"%{letter}") for letter in "aAbBdHIjmMpSwyY"}
    codes |= {f"%-{letter}": str(int(codes[f"%{letter}"])) for letter in "dHIm"}
    return codes | {"%e": codes["%-d"], "%F": f"{date:%Y-%m-%d}", "%T": f"{date:%H:%M:%S}"}
