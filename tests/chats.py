"""Conversations, and small tokenizers for the real chat templates that TRL ships."""

import importlib.metadata
import json
import re

import transformers

from tests import tokenizer_folders
from tests.corpora import stored

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "status",
            "description": "The state of a pod.",
            "parameters": {"type": "object", "properties": {"pod": {"type": "string"}}},
        },
    }
]


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def tool_use(arguments=None):
    function = {"name": "status", "arguments": arguments or {"pod": "a"}}
    call = {"type": "function", "id": "abcdefghi", "function": function}
    return [
        *turns("Is the pod ready?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "ready", "name": "status", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "It is."},
        *turns("And now?", "It trains."),
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def real_template(name):
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return file.read_text(encoding="utf-8")


def tokenizer_for(template, folder, adds_bos=None):
    """A tokenizer that has the template's markers as tokens, as its own model's does."""
    markers = re.findall(r"<\|\w+\|>|<(?:start|end)_of_turn>|</?think>|\[/?[A-Z_]{4,}\]", template)
    has_bos = "bos_token" in template if adds_bos is None else adds_bos
    special = dict.fromkeys(["<s>", "</s>", *markers])
    files = {
        "tokenizer.json": tokenizer_folders.byte_level(*special, template=has_bos and "<s> $A"),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"},
        "chat_template.jinja": template,
    }
    return tokenizer_folders.write(folder, files)


def theirs(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def conversations(prefix):
    """The ids and the whole mask of each prepared conversation."""
    sequences = stored(prefix)
    return [
        (prompt + rest, [0] * len(prompt) + mask + [0] * (len(rest) - len(mask)))
        for prompt, rest, mask in zip(*[iter(sequences)] * 3, strict=True)
    ]
