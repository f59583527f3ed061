"""Pairs as each family needs them, and data that another tokenizer or an earlier release made."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.corpora import opened, run_prepare, seeded, sentences, stored, write_jsonl
from tests.processes import ROOT, trainer
from tests.tokenizer_folders import LLAMA, added, byte_level, pieces, write, written
from trainer.config.model import ModelConfig
from trainer.data.conversion import joins_pairs
from trainer.data.tokenizers import load_tokenizer
from trainer.errors import UserError
from trainer.export.tokenizer_files import exported_files

RELEASED = ROOT / "tests/released/tokenizers-1"
PAIRS = [("the pod", " trains"), ("the p", "od"), ("a model ", "on text")]


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    """Each way in which a tokenizer comes to put a space before a text."""
    files = {"a.model": pieces(**LLAMA), "b.json": byte_level("</s>", prefix=True)}
    folder = write(tmp_path_factory.mktemp("spaced"), files)
    return [folder / "a.model", folder / "b.json", written("llama, tokenizer.model", folder / "c")]


@pytest.fixture(scope="module")
def loaded(spaced):
    return list(map(load_tokenizer, spaced))


def write_pairs(folder):
    lines = (json.dumps({"input": source, "target": target}) + "\n" for source, target in PAIRS)
    return write(folder, {"pairs.jsonl": "".join(lines)}) / "pairs.jsonl"


@seeded
@given(text=st.sampled_from(sentences(20)), data=st.data())
def test_a_target_continues_its_input_wherever_they_are_cut(loaded, text, data):
    cut = data.draw(st.integers(1, len(text) - 1))
    for tokenizer in loaded:
        assert tokenizer.adds_space
        source, whole = tokenizer.encode(text[:cut]), tokenizer.encode(text)
        ids = source + tokenizer.encode_after(text[:cut], source, text[cut:])
        assert tokenizer.decode(ids) == tokenizer.decode(whole)
        assert ids == whole or source != whole[: len(source)]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_decoder_reads_a_pair_as_one_text_and_t5_as_two(family, spaced, loaded, tmp_path):
    file = write_pairs(tmp_path)
    keys = {"objective": "pairs", "model__family": family, "data__validation": str(file)}
    for name, tokenizer in zip(spaced, loaded, strict=True):
        data = opened(tmp_path, file, tokenizer=str(name), data__pack=False, **keys)
        rows = data.validation.read(0, len(PAIRS))
        for n, (source, target) in enumerate(PAIRS):
            scored = rows["targets"][n][rows["weights"][n] > 0][:-1].tolist()
            text = tokenizer.decode(rows["tokens"][n][rows["segments"][n] > 0])
            if family == "t5":
                assert scored == tokenizer.encode(target)
            else:
                assert text.removeprefix(" ") == source + target


def test_prepared_pairs_say_which_family_they_suit(spaced, loaded, tmp_path, capsys):
    def warning(name, *flags, family="gpt2"):
        run_prepare(write_pairs(tmp_path), tmp_path / "a", "--overwrite", *flags, tokenizer=name)
        opened(
            tmp_path, tmp_path / "a", tokenizer=str(name), objective="pairs", model__family=family
        )
        return capsys.readouterr().err

    assert "--join-pairs" in warning(spaced[0])
    assert warning(spaced[0], family="t5") == warning(spaced[0], "--join-pairs") == ""
    assert warning("bytes") == warning("bytes", "--join-pairs", family="t5") == ""
    assert "--no-join-pairs" in warning(spaced[2], family="t5")
    assert warning(spaced[2]) == ""
    source, target = stored(tmp_path / "a")[:2]
    assert source + target == loaded[2].encode("the pod trains")


def test_added_tokens_are_part_of_what_made_the_data(tmp_path, capsys):
    def with_token(name, token, **config):
        folder = written("gpt2, vocab.json alone", tmp_path / name)
        return str(write(folder, {"tokenizer_config.json": added({291: token}) | config}))

    text = write_jsonl(tmp_path / "a.jsonl", [f"{line}<a>" for line in sentences(20)])
    first, second = with_token("a", "<a>"), with_token("b", "<b>")
    run_prepare(text, tmp_path / "out", tokenizer=first)
    assert "holds other data" in run_prepare(text, tmp_path / "out", tokenizer=second).stderr
    with pytest.raises(UserError, match="in which id 291 is <a>"):
        opened(tmp_path, tmp_path / "out", tokenizer=second)
    opened(tmp_path, tmp_path / "out", tokenizer=with_token("c", "<a>", eos_token="<a>"))
    assert "end with id 290" in capsys.readouterr().err

    plain = written("gpt2, vocab.json alone", tmp_path / "plain")
    opened(tmp_path, tmp_path / "out", tokenizer=str(plain), model__vocab_size=300)
    assert "may hold <a>" in capsys.readouterr().err
    run_prepare(text, tmp_path / "out", "--overwrite", tokenizer=plain)
    opened(tmp_path, tmp_path / "out", tokenizer=first)
    assert "lacked <a>" in capsys.readouterr().err


def test_data_with_a_start_token_that_the_tokenizer_lacks_is_pointed_out(spaced, tmp_path, capsys):
    run_prepare(
        write_jsonl(tmp_path / "a.jsonl", sentences(20)), tmp_path / "a", tokenizer=spaced[2]
    )
    opened(tmp_path, tmp_path / "a", tokenizer=str(spaced[0]))
    assert "a start token that the tokenizer lacks" in capsys.readouterr().err


def test_a_folder_and_its_vocabulary_alone_open_each_others_data(tmp_path, capsys):
    folder = written("bert, cased in the config alone", tmp_path / "folder")
    alone = write(tmp_path / "alone", {"tokenizer.json": (folder / "tokenizer.json").read_bytes()})
    text = write_jsonl(tmp_path / "a.jsonl", sentences(20))
    write(folder, {"tokenizer_config.json": added({6: "The"})})
    for maker, reader in ((folder, alone), (alone, folder)):
        run_prepare(text, tmp_path / "out", "--overwrite", tokenizer=maker)
        assert opened(tmp_path, tmp_path / "out", tokenizer=str(reader)).train
        assert "under other settings" in capsys.readouterr().err


@pytest.fixture
def released(tmp_path):
    """What 34c0a66 made of two folders that it misread: it lost each one's start token."""
    return shutil.copytree(RELEASED, tmp_path / "released")


@pytest.mark.parametrize(("name", "run"), [("llama", "run"), ("both-ends", "other-run")])
def test_released_tokenizers_give_the_ids_that_they_gave(released, name, run, capsys):
    data, kept = released / "prepared" / name, released / run / "tokenizer"
    assert run_prepare(released / "text.jsonl", released / "again", tokenizer=kept).exit_code == 0
    assert stored(released / "again") == stored(data)
    assert run_prepare(released / "text.jsonl", data, tokenizer=kept).exit_code == 0  # same key
    opened(released, data, tokenizer=str(kept))
    assert capsys.readouterr().err == ""

    load_tokenizer(kept).save(released / "other-run/tokenizer")  # as init_from does
    assert load_tokenizer(released / "other-run/tokenizer").format == 1


@pytest.mark.parametrize("name", ["llama", "both-ends"])
def test_released_data_opens_under_its_folder_with_a_warning(released, name, capsys):
    tokenizer = load_tokenizer(released / name)
    tokenizer.save(released / "run/tokenizer")
    for folder in (released / name, released / "run/tokenizer"):
        assert opened(released, released / "prepared" / name, tokenizer=str(folder)).train
        assert "lack the tokenizer's start token" in capsys.readouterr().err


def test_released_weights_keep_their_separate_targets_through_exports(released):
    kept = released / "run/tokenizer"
    old_export = shutil.copytree(kept, released / "old")
    changed = write(shutil.copytree(kept, released / "changed"), {"chat_template.jinja": "a"})
    for number, folder in enumerate([kept, old_export, changed]):
        export = write(
            released / str(number),
            exported_files(load_tokenizer(folder), ModelConfig(family="llama")),
        )
        assert not any(joins_pairs(load_tokenizer(each), True) for each in (folder, export))
    assert joins_pairs(load_tokenizer(released / "llama"), True)


def test_a_released_run_resumes_on_its_own_tokenizer_and_cache(released):
    paths = f"output={released / 'run'}", f"data.train={released / 'pairs.jsonl'}"
    trainer("run", released / "job.yaml", *paths, "steps=4")
    summary = json.loads(trainer("inspect", released / "run", "--json").stdout)
    expected = json.loads((released / "expected.json").read_text())["losses"]
    assert [start["step"] for start in summary["starts"]] == [0, 2]
    assert [row["loss"] for row in summary["metrics"]] == pytest.approx(expected, abs=1e-4)
    assert len(list((released / "run/data").glob("*.idx"))) == 1
