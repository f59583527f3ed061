"""Every vocabulary as the two files that transformers' generic class reads unchanged."""

import json
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trainer.data.fast_bpe.translation import byte_characters
from trainer.io.protos import message_class

Config = dict[str, Any]

CONFIG = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # the name that both transformers 4 and 5 know
ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"))
# The other settings that still mean something once tokenizer.json holds every step.
SETTINGS = ["chat_template", "model_max_length", "padding_side", "truncation_side"]
SETTINGS += ["split_special_tokens", "clean_up_tokenization_spaces"]
UNUSED_BYTES = {"[CLS]": 254, "[MASK]": 255}  # UTF-8 never uses them, so masked_lm can
BERT_ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
SPACE = "\u2581"  # SentencePiece's symbol for a space
SENTENCEPIECE_MODEL = {
    "Piece": ["1 string piece", "2 float score", "3 int32 type 1"],
    "Trainer": [
        "3 int32 model_type 1",
        "24 bool treat_whitespace_as_suffix",
        "35 bool byte_fallback",
        "40 int32 unk_id",
    ],
    "Normalizer": [
        "2 bytes precompiled_charsmap",
        "3 bool add_dummy_prefix true",
        "4 bool remove_extra_whitespaces true",
    ],
    "Model": ["1 Piece* pieces", "2 Trainer trainer_spec", "3 Normalizer normalizer_spec"],
}
BPE_MODEL = 2
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = range(1, 5)  # types of piece


def as_files(backend: Tokenizer, config: Config) -> dict[str, bytes]:
    return {"tokenizer.json": backend.to_str().encode(), CONFIG: dumps(generic(config, backend))}


def dumps(config: Config) -> bytes:
    return json.dumps(config, indent=2).encode()


def generic(config: Config, backend: Tokenizer) -> Config:
    """`config` for the generic class. A model's own class would rebuild tokenizer.json."""
    stated: Config = {"model_input_names": input_names("cls_token" in config)}
    if getattr(backend.pre_tokenizer, "add_prefix_space", False):  # transformers 4 turns it off
        stated["add_prefix_space"] = True
    return stated | config | {"tokenizer_class": GENERIC_CLASS}


def input_names(is_encoder: bool) -> list[str]:
    """Unless told, transformers 4 hands token_type_ids to any model, and GPT-2 adds them in."""
    return ["input_ids", *["token_type_ids"] * is_encoder, "attention_mask"]


def token_name(token: str | Config | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def portable_config(config: Config, backend: Tokenizer) -> Config:
    """The settings, and the special tokens that `backend` has, each as a plain string."""

    def known(*tokens: Any) -> list[str]:
        names = map(token_name, tokens)
        return [name for name in names if name and backend.token_to_id(name) is not None]

    kept = {key: config[key] for key in SETTINGS if config.get(key) is not None}
    kept |= {role: name for role in ROLES for name in known(config.get(role))}
    if others := known(*config.get("additional_special_tokens") or []):
        kept["additional_special_tokens"] = others
    return kept


def framing(backend: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before a text, and those that it puts after."""
    framed = backend.encode(f"a {backend.id_to_token(backend.get_vocab_size() // 2)}")
    own = [at for at, added in enumerate(framed.special_tokens_mask) if not added] or [0]
    return tuple(framed.ids[: own[0]]), tuple(framed.ids[own[-1] + 1 :])


def roles(backend: Tokenizer, end: str) -> dict[str, str]:
    """The special tokens that a model's own class in transformers would assume."""
    if end == "[SEP]":
        usual = BERT_ROLES
    elif end == "<|endoftext|>":
        usual = dict.fromkeys(("bos_token", "eos_token", "unk_token"), end)
    else:
        usual = {"eos_token": end, "unk_token": "<unk>", "pad_token": "<pad>"}
    special = {token.content for token in backend.get_added_tokens_decoder().values()}
    return {role: token for role, token in usual.items() if token in special or token == end}


def from_bytes(end: str) -> Tokenizer:
    pieces = byte_characters() | {byte: name for name, byte in UNUSED_BYTES.items()} | {256: end}
    return from_merges({piece: byte for byte, piece in pieces.items()}, "", {})


def from_merges(vocabulary: dict[str, int], merges: str, config: Config) -> Tokenizer:
    """GPT-2's vocab.json and merges.txt."""
    lines = [line for line in merges.splitlines() if line and not line.startswith("#version")]
    pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
    backend = Tokenizer(models.BPE(vocabulary, pairs))
    prefix = bool(config.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.decoder = decoders.ByteLevel()
    usual = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    backend.add_special_tokens([token for token in usual if token in vocabulary])
    return backend


def from_wordpiece(text: str, config: Config) -> Tokenizer:
    """BERT's vocab.txt. With no config, a vocabulary that has no capitals is uncased."""
    vocabulary = {piece: i for i, piece in enumerate(text.removesuffix("\n").split("\n"))}
    special = {role: token_name(config.get(role)) or name for role, name in BERT_ROLES.items()}
    unknown, opener, end = (special[f"{role}_token"] for role in ("unk", "cls", "sep"))
    if missing := [token for token in (unknown, opener, end) if token not in vocabulary]:
        raise ValueError(f"a WordPiece vocabulary needs a line {missing[0]}")
    cased = any("A" <= piece[:1] <= "Z" for piece in vocabulary)
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", not cased),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(
        (end, vocabulary[end]), (opener, vocabulary[opener])
    )
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([token for token in special.values() if token in vocabulary])
    return backend


def sentencepiece_roles(model: bytes) -> Config:
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    return {f"{role}_token": processor.id_to_piece(n) for role, n in ids.items() if n >= 0}


def from_sentencepiece(model: bytes) -> Tokenizer:
    proto = message_class(SENTENCEPIECE_MODEL).FromString(model)
    rules, is_suffix = proto.normalizer_spec, proto.trainer_spec.treat_whitespace_as_suffix
    symbols = [piece.piece for piece in proto.pieces if piece.type == USER_DEFINED]
    backend = Tokenizer(_sentencepiece_model(proto.trainer_spec, proto.pieces, bool(symbols)))

    steps: list[Any] = []
    undo: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        table = normalizers.Precompiled(rules.precompiled_charsmap)
        # It takes CR LF for one character, and SentencePiece for two.
        steps += [normalizers.Replace("\r\n", "".join(map(table.normalize_str, "\r\n"))), table]
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if rules.add_dummy_prefix and is_suffix:
        steps.append(normalizers.Replace(Regex(r"(?<=[\s\S])\z"), SPACE))
        undo.append(decoders.Replace(Regex(r" \z"), ""))
    elif rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
        undo.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(undo)

    if symbols:  # as added tokens, each would give the text after it a dummy prefix
        longest_first = sorted(symbols, key=len, reverse=True)
        spelled = ("".join(f"\\x{{{ord(c):x}}}" for c in symbol) for symbol in longest_first)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(spelled)), "isolated")
    backend.add_special_tokens([p.piece for p in proto.pieces if p.type in (CONTROL, UNKNOWN)])
    return backend


def _sentencepiece_model(trained: Any, pieces: Any, has_symbols: bool) -> models.Model:
    if trained.model_type == BPE_MODEL:
        ids, unknown = {p.piece: i for i, p in enumerate(pieces)}, pieces[trained.unk_id].piece
        by_score = sorted((p for p in pieces if p.type == NORMAL), key=lambda p: -p.score)
        cuts = [(p.piece[:i], p.piece[i:]) for p in by_score for i in range(1, len(p.piece))]
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": trained.byte_fallback}
        return models.BPE(ids, merges, ignore_merges=has_symbols, **options)  # no merge makes one
    # Special and byte pieces have the best score, 0, but their names must not match text.
    scored = [(p.piece, p.score if p.type in (NORMAL, USER_DEFINED) else -1e4) for p in pieces]
    return models.Unigram(scored, trained.unk_id, trained.byte_fallback)
