"""The tokenizer's files in an export, which add the same special tokens as training did."""

import json
from typing import Any

import tokenizers
from tokenizers import processors

from trainer.config.data import TEMPLATE_FILE
from trainer.config.family import Kind
from trainer.config.model import ModelConfig
from trainer.data.tokenizers import formats
from trainer.data.tokenizers.formats import CONFIG, Config
from trainer.data.tokenizers.kinds import FORMAT, PROBE, Tokenizer
from trainer.io.console import say


def exported_files(tokenizer: Tokenizer, model: ModelConfig) -> dict[str, bytes]:
    files, kind = dict(tokenizer.origin.files), model.spec.kind
    is_own = tokenizer.origin.model_type == model.adapter.model_type
    if not (files and is_own):
        files = _for_kind(tokenizer, kind)
    written = json.loads(files[CONFIG])
    config = dict(written)
    if not is_own or config.get("tokenizer_class") == formats.GENERIC_CLASS:
        config["model_input_names"] = formats.input_names(kind == "encoder")
    if not tokenizer.joins_pairs:
        config["meshpod"] = _marker(tokenizer)
    template = tokenizer.chat_template
    if template and template != _stated_template(files, config):  # the job named another
        files.pop(TEMPLATE_FILE, None)
        config["chat_template"] = template
        if config.get("split_special_tokens"):  # which would spell out the template's tokens
            config["split_special_tokens"] = False
    return files if config == written else files | {CONFIG: formats.dumps(config)}


def _stated_template(files: dict[str, bytes], config: Config) -> Any:
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].decode()
    return config.get("chat_template")


def loading_class(tokenizer: Tokenizer, model: ModelConfig) -> str:
    """For a Qwen2, transformers 5's AutoTokenizer applies Qwen's rules, whatever the files say."""
    if model.adapter.model_type != "qwen2" or str(tokenizer.origin.model_type).startswith("qwen"):
        return "AutoTokenizer"
    say(
        f"Warning: AutoTokenizer takes the tokenizer of any Qwen2 model for Qwen's, and may split "
        f"text differently from {tokenizer.name}. Load it with {formats.GENERIC_CLASS}."
    )
    return formats.GENERIC_CLASS


def _for_kind(tokenizer: Tokenizer, kind: Kind) -> dict[str, bytes]:
    """For a tokenizer that did not come with a model of this family."""
    (backend, config), source, end = tokenizer.converted(), tokenizer.origin.files, tokenizer.eos_id
    before, after = tokenizer.start_ids, () if kind == "decoder" else (end,)
    if kind == "encoder_decoder":
        before = ()
    elif kind == "encoder":
        config |= _encoder_roles(tokenizer, backend)
        before = () if (opener := tokenizer.role_id("cls_token")) is None else (opener,)

    if formats.framing(backend) != (before, after):
        backend.post_processor = _template(backend, before, after)
    elif source:
        stated = json.loads(source[CONFIG])
        if "tokenizer_class" in stated:
            return dict(source)
        # AutoTokenizer would go by the new model's type.
        return {**source, CONFIG: formats.dumps(formats.generic(config | stated, backend))}
    _warn_if_different(tokenizer, backend, config)
    config["meshpod"] = _marker(tokenizer)
    return tokenizer.own_files() | formats.as_files(backend, config)


def _marker(tokenizer: Tokenizer) -> Config:
    return tokenizer.marker() | {"format": FORMAT}


def _encoder_roles(tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> Config:
    ids = {role: tokenizer.role_id(role) for role in ("cls_token", "mask_token")}
    ids["sep_token"] = tokenizer.eos_id
    roles = {role: backend.id_to_token(n) for role, n in ids.items() if n is not None}
    backend.add_special_tokens(list(roles.values()))
    return {**roles, "split_special_tokens": False}


def _template(
    backend: tokenizers.Tokenizer, before: tuple[int, ...], after: tuple[int, ...]
) -> processors.TemplateProcessing:
    # Ids name the tokens, since a template cannot spell one that holds a space or a colon.
    def named(ids: tuple[int, ...], text: int) -> list[str]:
        return [f"{number}:{text}" for number in ids]

    single = [*named(before, 0), "$A:0", *named(after, 0)]
    special = [
        {"id": str(number), "ids": [number], "tokens": [backend.id_to_token(number)]}
        for number in {*before, *after}
    ]
    return processors.TemplateProcessing(single, [*single, "$B:1", *named(after, 1)], special)


def _warn_if_different(tokenizer: Tokenizer, backend: tokenizers.Tokenizer, config: Config) -> None:
    """A conversion from SentencePiece is checked on the vocabulary's own pieces."""
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    middle = tokenizer.vocab_size // 2
    for text in (PROBE, tokenizer.decode(range(middle, middle + 50))):
        if backend.encode(text, add_special_tokens=False).ids != tokenizer.encode(text):
            say(
                f"Warning: the exported tokenizer.json splits {text[:60]!r} differently from "
                f"{tokenizer.name}. Tokenize with the tokenizer.model beside it."
            )
            return
