"""gigatoken's ids against those of `tokenizers`."""

import functools
import itertools
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import gigatoken
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split, Whitespace

from tests.corpora import AWKWARD, run_prepare, sentences, stored, write_jsonl
from trainer.data.fast_bpe import engine
from trainer.data.fast_bpe.encoder import Encoder
from trainer.data.fast_bpe.translation import translate
from trainer.data.tokenizers import load_tokenizer

END = "<|endoftext|>"
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = sorted(ByteLevel.alphabet())
FRAGMENTS = [
    *" \n\r\t\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000\u200b\ufeff\0\x7f",
    *"'''’sStTdDmMſK.,!-_/aZéß東я😀\u0301\u0323\u093c\ufe0f\u212b\u1100\u1161가",
    *"019٣²½Ⅷ〇𝟗",
    *("  ", "    ", "\r\n", "\n\n", "'ll", "'LL", "'re", "'Ve", "the", " the", "1234567", END),
]
# A letter or digit of each recent version of Unicode, and a code point that is never assigned.
RECENT = "\u0870\U00011f50\U0002ebf0\U00010d40\u088f\U00011de0\U000323b0\uffff"


def by_pattern(digits):
    split = Split(Regex(PATTERN % digits), "isolated")
    return Sequence([split, ByteLevel(add_prefix_space=False, use_regex=False)])


STYLES = {
    "gpt2": ByteLevel(add_prefix_space=False),
    "smollm2": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
    "llama3": by_pattern(r"\p{N}{1,3}"),
    "qwen": by_pattern(r"\p{N}"),
}
every_style = pytest.mark.parametrize("style", STYLES)


def build(style, pieces=BYTES, merges=(), **options):
    ids = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    made = Tokenizer(models.BPE(ids, list(merges), **options))
    made.pre_tokenizer = STYLES[style]
    if style == "qwen":
        made.normalizer = normalizers.NFC()
    return made


def random_texts(count, fragments=FRAGMENTS, longest=40, seed=0):
    """Each text draws on a few fragments, so that they repeat and meet in every order."""
    draw = random.Random(seed)
    palettes = (draw.choices(fragments, k=draw.randint(2, 8)) for _ in range(count))
    return ["".join(draw.choices(palette, k=draw.randint(0, longest))) for palette in palettes]


@functools.cache
def _trained(style):
    made = build(style, ignore_merges=style == "llama3")
    trainer = trainers.BpeTrainer(
        vocab_size=900, show_progress=False, special_tokens=[END], initial_alphabet=BYTES
    )
    made.train_from_iterator(sentences(50) + AWKWARD + random_texts(200, seed=1), trainer)
    return made.to_str()


def trained(style):
    return Tokenizer.from_str(_trained(style))


def with_a_token_per_word(style, texts):
    """A tokenizer that shows every misplaced boundary, which a real vocabulary often hides."""
    words = (word for text in texts for word, _ in STYLES[style].pre_tokenize_str(text))
    return build(style, [*BYTES, *words], ignore_merges=True)


def fast(reference):
    translation = translate(json.loads(reference.to_str()), reference.encode_special_tokens)
    return translation and Encoder(reference, translation)


def compare(reference, texts):
    """Returns the share of the texts that gigatoken encoded."""
    encoder = fast(reference)
    for text, ids in zip(texts, encoder.encode_batch(texts), strict=True):
        same = ids.tolist() == reference.encode(text, add_special_tokens=False).ids
        assert same, ascii(text[:300])
    return sum(bool(encoder.parts(text)) for text in texts) / len(texts)


@every_style
def test_awkward_text_gets_the_same_ids(style):
    texts = ["", *AWKWARD, *random_texts(500), *random_texts(100, [*FRAGMENTS, *RECENT])]
    assert compare(trained(style), texts) > 0.7


@every_style
def test_words_end_at_the_same_places(style):
    texts = random_texts(500, longest=100) + random_texts(100, [*"a1 .'\n", *RECENT])
    assert compare(with_a_token_per_word(style, texts), texts) > 0.5


@every_style
def test_long_documents_and_long_words_get_the_same_ids(style):
    runs = ["a" + run * 20_000 + "b" for run in (" ", "\n", " \n", "7", "the", "東", ".")]
    assert compare(trained(style), [*runs, " ".join(sentences(3000))]) == 1


@pytest.mark.parametrize("seed", range(40))
def test_merges_apply_in_the_same_order_whatever_the_vocabulary(seed):
    """With pieces that no merge makes, pieces that several make, and ids in any order."""
    draw = random.Random(seed)
    longer = ["".join(word) for n in (2, 3, 4, 5) for word in itertools.product("ab", repeat=n)]
    pieces = [*BYTES, *(piece for piece in longer if draw.random() < 0.7), "a" * 20]
    halves = [(piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece))]
    merges = [pair for pair in halves if set(pair) <= set(pieces) and draw.random() < 0.7]
    if seed & 1:
        draw.shuffle(merges)
    if seed & 2:
        draw.shuffle(pieces)
    if seed & 4:  # only one merge for each piece
        merges = {left + right: (left, right) for left, right in merges}.values()
    reference = build("gpt2", pieces, merges, ignore_merges=bool(seed & 8))
    assert compare(reference, [*longer, "a" * 20, *random_texts(100, "aabb\n", 70, seed)]) == 1


@every_style
@pytest.mark.parametrize("seed", range(10))
def test_added_tokens_match_at_the_same_places(style, seed):
    draw, reference = random.Random(seed), trained(style)
    contents = [
        "<a>",
        "<a>b",
        "a>",
        "><",
        "<",
        "  ",
        "   ",
        "\n",
        "12",
        "2",
        "b1",
        "é",
        "٣a",
        "the",
    ]
    for content in draw.sample(contents, 6):
        flags = {flag: draw.random() < 0.1 for flag in ("lstrip", "rstrip", "single_word")}
        flags |= {flag: draw.random() < 0.5 for flag in ("normalized", "special")}
        reference.add_tokens([AddedToken(content, **flags)])
    reference.encode_special_tokens = seed % 3 == 0
    texts = random_texts(150, [*contents, *"ab 1٣", "e\u0301", END], 12, seed)
    assert compare(reference, texts) > 0


@every_style
def test_a_special_token_in_the_text_needs_no_fallback(style):
    assert compare(trained(style), [f"a {END} b{END}{END}1"]) == 1


@pytest.mark.parametrize("options", [{}, {"unk_token": "a"}, {"byte_fallback": True}])
def test_only_texts_with_a_byte_that_has_no_token_fall_back(options):
    reference = build("smollm2", [piece for piece in BYTES if piece not in "x7Ã"], **options)
    assert compare(reference, ["axxb", "a7", "café"]) == 0
    assert compare(reference, ["a 8 東"]) == 1


UNSAFE = {
    "a prefix space": ("pre_tokenizer", ByteLevel(add_prefix_space=True)),
    "no pattern": ("pre_tokenizer", ByteLevel(add_prefix_space=False, use_regex=False)),
    "another pattern": ("pre_tokenizer", by_pattern(r"\p{N}{1,2}")),
    "whole numbers": ("pre_tokenizer", Sequence([Digits(), STYLES["gpt2"]])),
    "no bytes": ("pre_tokenizer", Whitespace()),
    "NFKC": ("normalizer", normalizers.NFKC()),
    "more than NFC": (
        "normalizer",
        normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]),
    ),
    "dropout": ("model", build("gpt2", [*BYTES, "th"], [("t", "h")], dropout=1.0).model),
    "a suffix": ("model", build("gpt2", end_of_word_suffix="</w>").model),
    "a prefix": ("model", build("gpt2", continuing_subword_prefix="##").model),
    "WordLevel": ("model", models.WordLevel({"?": 0, "the": 1}, "?")),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_other_tokenizers_run_on_their_own_library(case, tmp_path, monkeypatch):
    monkeypatch.delattr(gigatoken, "Tokenizer")
    reference = build("gpt2")
    setattr(reference, *UNSAFE[case])
    reference.add_special_tokens([END])
    reference.save(str(tmp_path / "tokenizer.json"))
    encoded = load_tokenizer(tmp_path).encode_batch(AWKWARD)
    assert [ids.tolist() for ids in encoded] == [reference.encode(text).ids for text in AWKWARD]


@pytest.fixture
def loads(monkeypatch):
    """Gains an item whenever gigatoken loads a tokenizer."""
    calls, load = [], gigatoken.Tokenizer.from_json
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", lambda s: calls.append(s) or load(s))
    return calls


@every_style
def test_prepare_writes_the_same_ids(style, tmp_path, loads):
    reference, texts = trained(style), AWKWARD + sentences(20)
    reference.save(str(tmp_path / "tokenizer.json"))
    run_prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out", tokenizer=tmp_path)
    assert stored(tmp_path / "out") == [[*reference.encode(text).ids, 0] for text in texts]
    assert loads


def test_the_cache_is_dropped_once_memory_has_grown_by_its_budget(monkeypatch, loads):
    encoder, counts, first = fast(trained("gpt2")), [], None
    for budgets in (5, 5.9, 6.1, 7, 7.2):
        monkeypatch.setattr(engine, "_memory", lambda n=budgets: n * engine.CACHE_BYTES)
        (ids,) = encoder.encode_batch(AWKWARD[:1])
        first = ids if first is None else first
        assert ids.tolist() == first.tolist()
        counts.append(len(loads))
    assert counts == [1, 1, 2, 2, 3]


def test_threads_share_an_encoder_while_it_reloads(monkeypatch):
    monkeypatch.setattr(engine, "CACHE_BYTES", -sys.maxsize)
    reference = trained("smollm2")
    batches = [random_texts(30, [*FRAGMENTS, *RECENT], seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        encoded = itertools.chain(*pool.map(fast(reference).encode_batch, batches, timeout=60))
    expected = [reference.encode(text).ids for text in itertools.chain(*batches)]
    assert [ids.tolist() for ids in encoded] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers_get_the_same_ids(name):
    reference = load_tokenizer(name).converted()[0]
    pieces = [reference.decode([number]) for number in range(reference.get_vocab_size())]
    assert compare(reference, [*pieces, *random_texts(3000, pieces), *random_texts(3000)]) > 0.95


@pytest.mark.exhaustive
@every_style
def test_every_character_ends_words_at_the_same_places(style):
    codes, shares = [*range(0xD800), *range(0xE000, sys.maxunicode + 1)], []
    for at in range(0, len(codes), 1 << 14):
        places = ("a", "a1", "111.", ". ", " \n", "x'", "x'", "ex'l", "x  ", "")
        texts = [chr(code).join(places) for code in codes[at : at + (1 << 14)]]
        shares.append(compare(with_a_token_per_word(style, texts), texts))
    assert shares[1] > 0.99  # Chinese characters, which no guard should hold back
