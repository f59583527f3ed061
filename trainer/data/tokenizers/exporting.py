"""The tokenizer's files in an export, which frame a text as the model saw it in training."""

import json

import click
import tokenizers
from tokenizers import processors

from trainer.data.tokenizers import formats
from trainer.data.tokenizers.formats import CONFIG, MASKS, OPENERS, Config
from trainer.data.tokenizers.kinds import FORMAT, PROBE, Tokenizer


def exported_files(tokenizer: Tokenizer, family: str) -> dict[str, bytes]:
    backend, config = tokenizer.converted()
    origin, end = tokenizer.origin, (tokenizer.eos_id,)
    before, after = tokenizer.start_ids, end if family in ("t5", "bert") else ()
    if family == "t5":
        before = ()
    elif family == "bert":
        config = _with_encoder_roles(config, backend, tokenizer.eos_id)
        before = (backend.get_vocab()[config["cls_token"]],) if "cls_token" in config else ()
    is_framed = formats.framing(backend) == (before, after)

    if origin.files and origin.model_type == family:
        return dict(origin.files)
    if origin.files and is_framed:
        stated = json.loads(origin.files[CONFIG])
        if "tokenizer_class" in stated:
            return dict(origin.files)
        # AutoTokenizer would go by the new model's type.
        return {**origin.files, CONFIG: formats.dumps(formats.generic(config | stated, backend))}

    if not is_framed:
        backend.post_processor = _template(backend, before, after)
    _warn_if_different(tokenizer, backend, config)
    marker = tokenizer.marker() | {"format": FORMAT}
    return tokenizer.own_files() | formats.as_files(backend, config | {"meshpod": marker})


def _with_encoder_roles(config: Config, backend: tokenizers.Tokenizer, end: int) -> Config:
    roles = {"sep_token": backend.id_to_token(end), "split_special_tokens": False}
    for role, names in {"cls_token": OPENERS, "mask_token": MASKS}.items():
        for name in [name for name in names if backend.token_to_id(name) is not None][:1]:
            roles[role] = name
            backend.add_special_tokens([name])
    return config | roles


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
    size = tokenizer.vocab_size
    for text in (PROBE, tokenizer.decode(range(size // 2, min(size // 2 + 50, size, 254)))):
        if backend.encode(text, add_special_tokens=False).ids != tokenizer.encode(text):
            click.echo(
                f"Warning: the exported tokenizer.json splits {text[:60]!r} differently from "
                f"{tokenizer.name}. Tokenize with the tokenizer.model beside it.",
                err=True,
            )
            return
