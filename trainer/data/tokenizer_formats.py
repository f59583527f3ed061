"""Other kinds of vocabulary as the `tokenizers` library's one kind, tokenizer.json."""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trainer.data.fast_bpe import byte_characters
from trainer.data.protos import message_class

BERT_ROLES = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
SPACE = "\u2581"  # how SentencePiece writes one
SENTENCEPIECE_MODEL = {
    "Piece": ["1 string piece", "2 float score", "3 int32 type 1"],
    "Trainer": ["3 int32 model_type 1", "35 bool byte_fallback", "40 int32 unk_id"],
    "Normalizer": [
        "2 bytes precompiled_charsmap",
        "3 bool add_dummy_prefix true",
        "4 bool remove_extra_whitespaces true",
    ],
    "Model": ["1 Piece* pieces", "2 Trainer trainer_spec", "3 Normalizer normalizer_spec"],
}
BPE_MODEL = 2
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = range(1, 5)  # types of piece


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
    vocabulary = {character: byte for byte, character in byte_characters().items()}
    return from_merges(vocabulary | {end: 256}, "", {})


def from_merges(vocabulary: dict[str, int], merges: str, config: dict[str, Any]) -> Tokenizer:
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


def from_wordpiece(text: str, config: dict[str, Any]) -> Tokenizer:
    """BERT's vocab.txt. With no config, a vocabulary that has no capitals is uncased."""
    vocabulary = {piece: i for i, piece in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in vocabulary]:
        raise ValueError(f"a WordPiece vocabulary needs a line {missing[0]}")
    cased = any("A" <= piece[:1] <= "Z" for piece in vocabulary)
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=config.get("do_lower_case", not cased),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(
        ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
    )
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([token for token in BERT_ROLES.values() if token in vocabulary])
    return backend


def from_sentencepiece(model: bytes) -> Tokenizer:
    proto = message_class(SENTENCEPIECE_MODEL).FromString(model)
    trained, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    if trained.model_type == BPE_MODEL:
        ids = {piece.piece: i for i, piece in enumerate(pieces)}
        by_score = sorted((p for p in pieces if p.type == NORMAL), key=lambda p: -p.score)
        cuts = [(p.piece[:i], p.piece[i:]) for p in by_score for i in range(1, len(p.piece))]
        merges = [(left, right) for left, right in cuts if left in ids and right in ids]
        unknown = pieces[trained.unk_id].piece
        options = {"unk_token": unknown, "fuse_unk": True, "byte_fallback": trained.byte_fallback}
        backend = Tokenizer(models.BPE(ids, merges, **options))
    else:
        # Special and byte pieces have the best score, 0, but their names must not match text.
        scored = [(p.piece, p.score if p.type in (NORMAL, USER_DEFINED) else -1e4) for p in pieces]
        backend = Tokenizer(models.Unigram(scored, trained.unk_id, trained.byte_fallback))

    steps: list[Any] = []
    undo: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
        undo.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(undo)
    backend.add_special_tokens([p.piece for p in pieces if p.type in (CONTROL, UNKNOWN)])
    backend.add_tokens([piece.piece for piece in pieces if piece.type == USER_DEFINED])
    return backend
