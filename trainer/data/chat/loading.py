"""`data.chat_template`: a template from a file or another model, which the tokenizer then keeps."""

import os
from typing import Any

from trainer.config.data import is_hub_id
from trainer.data import streams
from trainer.data.chat.template import ChatTemplate, TemplateRefusal
from trainer.data.tokenizers import Tokenizer, load_tokenizer
from trainer.errors import UserError
from trainer.io import files, storage
from trainer.runs import Run

MAX_BYTES = 1 << 20
KINDS = "Name a Jinja file, a tokenizer_config.json, a model's folder, a run or a Hugging Face id."


def use_chat_template(tokenizer: Tokenizer, name: str | None) -> Tokenizer:
    """Give the tokenizer the template that `name` stands for, if there is a name."""
    if name:
        tokenizer.chat_template = _read(name)
        try:
            keep_as_rendered(ChatTemplate(tokenizer))
        except TemplateRefusal as error:
            raise UserError(f"{name}: {error.message}") from None
    return tokenizer


def keep_as_rendered(template: ChatTemplate) -> None:
    """With any start token that we add, so that transformers gives an export the same ids."""
    sources = template.sources
    named = [{"name": name, "template": source} for name, source in sources.items()]
    template.tokenizer.chat_template = sources["default"] if len(named) == 1 else named


def _read(name: str) -> Any:
    if file := files.stat(name):
        template = _from_file(file)
    elif is_hub_id(name):
        template = load_tokenizer(name).chat_template
    elif os.path.isdir(os.path.expanduser(name)) or (
        storage.in_bucket(name) and files.objects(f"{name.rstrip('/')}/")
    ):
        run = Run(name)
        template = load_tokenizer(run.tokenizer_folder if run.description() else name).chat_template
    else:
        raise UserError(f"There is no chat template at {name}. {KINDS}")
    if not template:
        raise UserError(f"{name} holds no chat template. {KINDS}")
    return template


def _from_file(file: files.File) -> Any:
    if file.size > MAX_BYTES:
        raise UserError(f"{file.path} is too large to be a chat template. {KINDS}")
    content = files.read_bytes(file.path) or b""
    if file.path.lower().endswith(".json"):
        return files.json_object(content, file.path).get("chat_template")
    encoding = next((e for mark, e in streams.MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise UserError(f"The chat template {file.path} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"The chat template {file.path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "messages" in text else None
