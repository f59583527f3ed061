"""Conversations as data sets store them, in the one form that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trainer.data.chat.template import Conversation, Message
from trainer.data.streams import UnusableRow, find_key, option
from trainer.errors import suggestion

MESSAGE_KEYS = ("messages", "conversations", "conversation")
SETTING_KEYS = ("system", "tools", "chat_template_kwargs")
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "function_call": "assistant"}  # ShareGPT's
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
ROLES |= dict.fromkeys(("observation", "function", "function_response"), "tool")

Row = Mapping[str, Any]


def conversation_of(row: Row, key: str | None = None) -> Conversation:
    """`key` names the column of messages, where that is none of the usual ones."""
    for name in [key] if key else MESSAGE_KEYS:
        if (value := column(row, name)) is not None:
            return with_settings(row, messages_of(value, name))
    raise UnusableRow(
        f'it has no "{key or MESSAGE_KEYS[0]}", only {", ".join(row) or "nothing"}. Name the list '
        f"of messages with {option('text_key', 'NAME')}. For plain text, use objective=next_token."
    )


def column(row: Row, name: str) -> Any:
    key = find_key(row, name)
    return None if key is None else row[key]


def is_listed(value: Any) -> bool:
    """Whether it is a list, or a list of messages as JSON, which is how a table holds one."""
    opening = r'\s*\[\s*\{\s*"(role|content|from|value)"'
    return bool(re.match(opening, value)) if isinstance(value, str) else isinstance(value, list)


def with_settings(row: Row, messages: list[Message]) -> Conversation:
    """With the row's system prompt, tools and template variables."""
    system, tools, variables = (column(row, key) for key in SETTING_KEYS)
    if system and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": _text(system, '"system"')}, *messages]
    tools = [_object(tool, "each tool") for tool in _list(tools or [], '"tools"')]
    if column(row, "conversations") is not None:  # ShareGPT lists bare functions
        tools = list(map(_as_function, tools))
    return Conversation(messages, tools or None, _object(variables or {}, '"chat_template_kwargs"'))


def messages_of(value: Any, key: str) -> list[Message]:
    return [
        _message(message, f'message {number} of "{key}"')
        for number, message in enumerate(_list(value, f'"{key}"'), 1)
    ]


def without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], tuple):  # Arrow's map
        return without_nulls(dict(value))
    return list(map(without_nulls, value))


def _message(given: Any, where: str) -> Message:
    message = {key: value for key, value in _object(given, where).items() if value is not None}
    named, content = message.pop("role", None), message.pop("content", None)
    if named is None:
        named, content = message.pop("from", None), message.pop("value", content)
    if not isinstance(named, str):
        raise UnusableRow(f'{where} has no "role".')
    if not (role := ROLES.get(named.lower())):
        raise UnusableRow(f"{where} has the role {named[:40]!r}. {suggestion(named, ROLES)}")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if named.lower() == "function_call" and not calls:
        calls, content = content, None
    if calls:
        calls = _parsed(calls, f"the tool calls of {where}")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    elif content is None and ("content" not in given and "value" not in given) and message:
        raise UnusableRow(f'{where} has no "content", only {", ".join(message)}.')
    elif content is None and role != "assistant":
        raise UnusableRow(f'{where} has no "content".')
    if role in ("tool", "ipython") and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if message.get("weight", 1) not in (0, 1):
        raise UnusableRow(f'the "weight" of {where} must be 0 or 1.')
    return {"role": role, "content": "" if content is None else _text(content, where), **message}


def _is_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(p, dict) and p.get("type") == "text" for p in parts)


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if content == [] or (_is_parts(content) and all(type(p.get("text")) is str for p in content)):
        return "".join(part["text"] for part in content)
    raise UnusableRow(f"{where} is neither text nor a list of text parts: {content!r:.60}.")


def _tool_call(given: Any, where: str) -> dict[str, Any]:
    call = _as_function(_object(given, f"each tool call of {where}"))
    function = _object(call["function"], f"the function that {where} calls")
    if not isinstance(function.get("name"), str):
        raise UnusableRow(f'a tool call of {where} has no "name".')
    # OpenAI's format has a JSON string here, which most templates would quote again.
    arguments = _object(function.get("arguments") or {}, f"the arguments in {where}")
    return call | {"function": function | {"arguments": arguments}}


def _as_function(value: dict[str, Any]) -> dict[str, Any]:
    if "function" in value:
        return value
    outer = {key: item for key, item in value.items() if key in ("type", "id")}
    inner = {key: item for key, item in value.items() if key not in outer}
    return {"type": "function", **outer, "function": inner}


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRow(f"{what} is text that is not JSON: {value!r:.60}.") from None


def _list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value, what)
    if not isinstance(value, list):
        raise UnusableRow(f"{what} must be a list, and is {value!r:.60}.")
    return value


def _object(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _parsed(value, what)
    if not isinstance(value, dict):
        raise UnusableRow(f"{what} must be a JSON object, and is {value!r:.60}.")
    return value
