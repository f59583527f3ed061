"""Which tokenizers gigatoken can stand in for, and the tokenizer.json to give it.

gigatoken silently ignores the settings that it does not know, so it never sees the original file.
"""

import dataclasses
import itertools
import json
import string
import unicodedata
from typing import Any

Spec = dict[str, Any]

# gigatoken has no regex engine, only hand-written code for each pattern that it knows. These two,
# like GPT-2's, tell apart only letters, numbers, spaces and the rest, which characters.py checks.
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA_3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")

_GPT_2 = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_SMOL_LM = [{"type": "Digits", "individual_digits": True}, _GPT_2]
_WITH_PATTERN = [
    [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        _GPT_2 | {"use_regex": False},
    ]
    for pattern in (LLAMA_3_PATTERN, QWEN_PATTERN)
]
_MODEL_CHANGES = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


@dataclasses.dataclass(frozen=True)
class Translation:
    """A tokenizer.json for gigatoken, and what it leaves out."""

    json: bytes
    missing_bytes: frozenset[int]
    """Bytes with no token, which `tokenizers` drops or reads as unknown."""
    withheld_tokens: tuple[str, ...]
    """Added tokens that gigatoken would match differently."""
    normalizes: bool
    """Whether the original converts text to NFC."""
    isolates_digits: bool
    """Whether the original makes each digit a word. The translation does so only in ASCII."""


def byte_characters() -> dict[int, str]:
    """The printable character that stands for each byte in GPT-2's vocabulary."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {b: chr(256 + i) for i, b in enumerate(others)}


def translate(spec: Spec, splits_special_tokens: bool) -> Translation | None:
    """None unless `spec`, as `tokenizers` writes it, is of a kind that is known to be safe."""
    model, added = spec["model"], spec["added_tokens"]
    normalizers = _steps(spec["normalizer"], "normalizers")
    splitters = _steps(spec["pre_tokenizer"], "pretokenizers")
    if (
        model["type"] != "BPE"
        or any(model.get(change) for change in _MODEL_CHANGES)
        or normalizers not in ([], [{"type": "NFC"}])
        or splitters not in ([_GPT_2], _SMOL_LM, *_WITH_PATTERN)
        or (normalizers and not all(unicodedata.is_normalized("NFC", t["content"]) for t in added))
    ):
        return None

    characters = byte_characters()
    alphabet = set(characters.values())
    # No word can spell any other piece, but gigatoken would read one as raw UTF-8.
    vocabulary = {piece: n for piece, n in model["vocab"].items() if alphabet.issuperset(piece)}
    merges = _merges(model["merges"], vocabulary)
    if merges is None or len(set(vocabulary.values())) < len(vocabulary):
        return None
    missing = frozenset(byte for byte in characters if characters[byte] not in vocabulary)
    unused = 1 + max([*model["vocab"].values(), *(token["id"] for token in added)], default=0)
    vocabulary |= {characters[byte]: n for n, byte in enumerate(missing, unused)}

    isolates_digits = splitters == _SMOL_LM
    matched = _matched(added, splits_special_tokens, ascii_only=isolates_digits)
    withheld = tuple(token["content"] for token in added if token["content"] not in matched)
    if isolates_digits:  # an added token ends the text on both sides, just as Digits does
        matched = {digit: vocabulary[digit] for digit in string.digits} | matched
    has_pattern = splitters in _WITH_PATTERN
    translated = {
        "added_tokens": [{"id": n, "content": content} for content, n in matched.items()],
        "pre_tokenizer": splitters[0] if has_pattern else _GPT_2,
        "model": {"vocab": vocabulary, "merges": merges, "ignore_merges": model["ignore_merges"]},
    }
    written = json.dumps(translated).encode()
    return Translation(written, missing, withheld, bool(normalizers), isolates_digits)


def _steps(step: Spec | None, children: str) -> list[Spec]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [each for child in step[children] for each in _steps(child, children)]
    return [{key: value for key, value in step.items() if key != "trim_offsets"}]


def _merges(merges: list[list[str]], vocabulary: dict[str, int]) -> list[list[str]] | None:
    """A list that gigatoken applies in the same order. `tokenizers` writes no merge twice."""
    merges = [merge for merge in merges if merge[0] + merge[1] in vocabulary]
    ids = [vocabulary[left + right] for left, right in merges]
    if not any(a == b for a, b in itertools.pairwise(ids)):
        return merges
    # While the ids never fall, gigatoken ranks merges by them, so Llama 3's several merges for
    # one piece would tie. A repeat of the first merge, which it ignores, makes them fall.
    return [*merges, merges[0]] if ids[0] != ids[-1] else None


def _matched(added: list[Spec], splits_special_tokens: bool, ascii_only: bool) -> dict[str, int]:
    """The added tokens that one search for the leftmost, longest match finds correctly."""
    plain = [
        token
        for token in added
        if not (token["lstrip"] or token["rstrip"] or token["single_word"])
        and not (splits_special_tokens and token["special"])
        and (token["content"].isascii() or not ascii_only)  # a text is cut at other digits
    ]
    # `tokenizers` searches twice, and a token that is not normalized wins wherever two overlap.
    first = [token for token in plain if not token["normalized"]]
    return {token["content"]: token["id"] for token in first or plain}
