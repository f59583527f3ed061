import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.corpora import AWKWARD, run_prepare, seeded, sentences, stored, write_jsonl
from trainer.cli import data
from trainer.data.tokenizer_training import sample_passages
from trainer.data.tokenizers import load_tokenizer
from trainer.errors import UserError


def train(folder, *flags, size=400):
    corpus = write_jsonl(folder / "a.jsonl", sentences(200) + AWKWARD[:1] * 5 + AWKWARD[3:5] * 5)
    arguments = [corpus, "--vocab-size", size, "--output", folder / "my.model", *flags]
    return CliRunner().invoke(data.tokenizer, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    assert train(folder).exit_code == 0
    return load_tokenizer(folder / "my.model")


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """A folder with a small tokenizer of GPT-2's kind, in both of its forms."""
    folder, made = tmp_path_factory.mktemp("bpe"), tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(
        sentences(100) + AWKWARD * 3, 700, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    made.save_model(str(folder), "small")
    made.save(str(folder / "tokenizer.json"))
    return folder


@seeded
@given(
    text=st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="▁"))
)
def test_our_own_tokenizers_are_lossless(trained, text):
    for tokenizer in (trained, load_tokenizer("bytes")):
        ids = tokenizer.encode(text)
        assert tokenizer.encode_batch([text])[0].tolist() == ids
        assert tokenizer.decode([*ids, tokenizer.eos_id, tokenizer.vocab_size]) == text
        assert tokenizer.unknown_id not in ids


def test_one_tokenizer_in_any_form_has_one_fingerprint(byte_level, trained):
    names = ("", "tokenizer.json", "small-vocab.json", "small-merges.txt")
    forms = [load_tokenizer(byte_level / name) for name in names]
    assert len({(form.fingerprint, *form.encode(AWKWARD[-1])) for form in forms}) == 1
    assert len({t.fingerprint for t in (forms[0], trained, load_tokenizer("bytes"))}) == 3


def test_saved_tokenizers_load_again_from_a_bucket(byte_level, trained, cloud):
    for number, original in enumerate(
        [load_tokenizer("bytes"), trained, load_tokenizer(byte_level)]
    ):
        original.save(f"gs://corpora/{number}")
        again = load_tokenizer(f"gs://corpora/{number}")
        for fact in ("fingerprint", "vocab_size", "eos_id"):
            assert getattr(again, fact) == getattr(original, fact)
        assert list(map(again.encode, AWKWARD)) == list(map(original.encode, AWKWARD))


def test_a_models_own_start_token_begins_each_document(byte_level, tmp_path):
    llama = tokenizers.Tokenizer.from_file(str(byte_level / "tokenizer.json"))
    llama.add_special_tokens(["<s>"])
    start = llama.token_to_id("<s>")
    llama.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", start)]
    )
    llama.save(str(tmp_path / "llama.json"))
    corpus = write_jsonl(tmp_path / "a.jsonl", ["the pod"])
    run_prepare(corpus, tmp_path / "out", tokenizer=tmp_path / "llama.json")
    assert stored(tmp_path / "out") == [[*llama.encode("the pod").ids, 0]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.model", None, "no tokenizer at"),
        ("a.model", "not a model", "cannot be read as a tokenizer"),
        ("a.model", "", "missing or empty"),
        ("tokenizer.json", '{"model": {}}', "cannot be read as a tokenizer"),
        ("vocab.json", "{}", "needs merges.txt"),
        ("notes.txt", "some text", r"needs a line \[UNK\]"),
        ("", None, "no tokenizer in"),
    ],
)
def test_what_is_not_a_tokenizer(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path / name)


def test_training_says_which_size_would_do_and_overwrites_nothing(tmp_path):
    for size in (10, 50_000):
        fix = train(tmp_path, size=size).stderr.partition("Use --vocab-size ")[2].split()[0]
        assert train(tmp_path, "--overwrite", size=fix).exit_code == 0
        assert load_tokenizer(tmp_path / "my.model").vocab_size == int(fix)
        assert "exists" in train(tmp_path).stderr
        (tmp_path / "my.model").unlink()


def test_the_sample_is_bounded_and_even():
    kept = sample_passages((f"{number:05}" for number in range(50_000)), 5000)
    assert len(kept) == 1000
    assert sum(int(passage) < 25_000 for passage in kept) == pytest.approx(500, abs=60)


def hub_file(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "bare_files"),
    [
        ("openai-community/gpt2", ["vocab.json", "merges.txt"]),
        ("google-t5/t5-small", []),
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        pytest.param(
            "google-bert/bert-base-multilingual-cased", ["vocab.txt"], marks=pytest.mark.exhaustive
        ),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", []),
    ],
)
def test_published_tokenizers_equal_transformers(tmp_path, repository, bare_files):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # For SmolLM2, AutoTokenizer rebuilds GPT-2's steps and loses the model's splitting of digits.
    loader = PreTrainedTokenizerFast if "SmolLM2" in repository else AutoTokenizer
    reference, ours = loader.from_pretrained(repository), load_tokenizer(repository)
    end = reference.sep_token_id or reference.eos_token_id
    expected = reference(AWKWARD, add_special_tokens=False)["input_ids"]
    assert (ours.vocab_size, ours.eos_id, ours.start_ids) == (len(reference), end, ())
    assert list(map(ours.encode, AWKWARD)) == expected
    run_prepare(write_jsonl(tmp_path / "a.jsonl", AWKWARD), tmp_path / "out", tokenizer=repository)
    assert stored(tmp_path / "out") == [[*ids, end] for ids in expected]

    forms = [ours]
    if copies := [shutil.copy(hub_file(repository, name), tmp_path) for name in bare_files]:
        forms.append(load_tokenizer(copies[0]))
    for number, form in enumerate(forms):
        assert form.fingerprint == ours.fingerprint
        form.save(tmp_path / f"saved{number}")
        saved = AutoTokenizer.from_pretrained(tmp_path / f"saved{number}")
        assert dict(saved(AWKWARD)) == dict(reference(AWKWARD))
        for role in ("eos", "pad", "sep", "cls", "mask"):
            assert getattr(saved, f"{role}_token_id") == getattr(reference, f"{role}_token_id")


@pytest.mark.slow
def test_transformers_loads_saved_bytes_and_sentencepiece(tmp_path, trained):
    from transformers import AutoTokenizer

    assert train(tmp_path, "--algorithm", "unigram", size=330).exit_code == 0
    t5 = hub_file("google-t5/t5-small", "spiece.model")
    reference = sentencepiece.SentencePieceProcessor(model_file=str(t5))
    assert list(map(load_tokenizer(t5).encode, AWKWARD)) == reference.encode(AWKWARD)
    assert load_tokenizer(t5).fingerprint == load_tokenizer("google-t5/t5-small").fingerprint
    for number, name in enumerate(["bytes", trained.name, tmp_path / "my.model", t5]):
        ours = load_tokenizer(name)
        ours.save(tmp_path / str(number))
        saved = AutoTokenizer.from_pretrained(tmp_path / str(number))
        assert (len(saved), saved.eos_token_id) == (ours.vocab_size, ours.eos_id)
        # The two unigram models have no piece for "<", so a written </s> cannot be spelled out.
        for text in (AWKWARD if number < 2 else AWKWARD[:-1]) + sentences(20, seed=1):
            assert saved(text)["input_ids"] == ours.encode(text), (name, text)
            assert name == t5 or saved.decode(ours.encode(text)) == text
