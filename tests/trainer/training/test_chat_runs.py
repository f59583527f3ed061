"""A chat run keeps its template, and `trainer preview` shows what it will learn from."""

import json
import sys

import pytest
import transformers
from click.testing import CliRunner

import trainer
from tests import chats, references
from tests.chats import turns, write_rows
from tests.corpora import sentences
from tests.processes import started
from tests.sessions import on_one_device
from trainer.cli import data, main
from trainer.data.chat.template import ChatTemplate
from trainer.data.tokenizers import load_tokenizer
from trainer.errors import UserError

TEMPLATE = chats.TEMPLATE.replace("{{ eos_token }}", "<|turn|>\n")
ROWS = [{"messages": turns(text[:9], text[9:20] + ".")} for text in sentences(40)]


def train(*words):
    with on_one_device():
        common = "batch=4", "sequence_length=32", "eval.every=0", "precision=float32"
        return trainer.train("tiny", [*common, *words])


def test_a_base_model_keeps_a_named_template_through_resume_and_export(tmp_path):
    base = chats.tokenizer_for(TEMPLATE, tmp_path / "base", adds_bos=True)
    (base / "chat_template.jinja").write_text("{{ messages[0].content }} is the old template")
    references.small_model("llama", vocab_size=320, eos_token_id=291).save_pretrained(base)
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    words = ["objective=chat", f"init_from={base}", f"data.chat_template={template}"]
    words += [f"data.train={write_rows(tmp_path / 'rows.jsonl', ROWS)}"]
    whole = train(*words, f"output={tmp_path}/whole", "steps=4")
    words.append(f"output={tmp_path}/run")
    train(*words, "steps=2")
    template.write_text(TEMPLATE.replace(":", "="))
    with pytest.raises(UserError, match="the chat template is not the same"):
        train(*words, "steps=4")
    template.unlink()
    assert train(*words, "steps=4").fingerprint == whole.fingerprint

    with on_one_device():
        trainer.load(tmp_path / "run").export(tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    ids = exported.apply_chat_template(turns("a"), add_generation_prompt=True)["input_ids"]
    assert exported.decode(ids) == "<s>u:a<|turn|>\na:"
    assert ChatTemplate(load_tokenizer(tmp_path / "run/tokenizer")).prompt_ids(turns("a")) == ids
    ends = transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id
    assert exported.convert_ids_to_tokens(ends) == ["</s>", "<|turn|>"]
    for source in "run", "export":
        shown = preview("objective=chat", f"init_from={tmp_path / source}", words[3], "--count", 1)
        assert "<s>·u·:·0" in shown and "<|turn|>⟧" in shown


@pytest.mark.exhaustive
def test_the_export_of_a_byte_model_gives_transformers_our_ids(tmp_path):
    (template := tmp_path / "template.jinja").write_text(chats.TEMPLATE)
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    words = f"data.chat_template={template}", f"data.train={rows}", f"output={tmp_path}/run"
    train("objective=chat", "steps=1", *words)
    with on_one_device():
        trainer.load(tmp_path / "run").export(tmp_path / "export")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    ours = load_tokenizer(tmp_path / "export")
    assert exported.apply_chat_template(turns("a"))["input_ids"] == [*b"u:a", 256]
    assert ours.kind == "bytes" and ChatTemplate(ours).prompt_ids(turns("a")) == [
        *b"u:a",
        256,
        *b"a:",
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["chat", "dpo"])
def test_synthetic_data_is_learned(objective, tmp_path):
    words = f"objective={objective}", "data.train=synthetic", f"output={tmp_path}", "log_every=1"
    run = train(*words, "steps=60", "batch=16", "eval.every=60")
    steps = [row for row in run.metrics if "gradient_norm" in row]
    assert steps[-1]["loss"] < steps[0]["loss"] / 2
    if objective == "dpo":
        assert steps[0]["loss"] == pytest.approx(0.693147) and steps[0]["reward_margin"] == 0
        assert steps[-1]["reward_accuracy"] > 0.9


def preview(*words):
    result = CliRunner().invoke(main, ["preview", "tiny", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_preview_marks_the_scored_tokens_and_counts_the_rest(tmp_path, monkeypatch):
    (template := tmp_path / "template.jinja").write_text(chats.TEMPLATE)
    rows = [
        turns("é\x1b[2J", "⟧", "c", "d"),
        turns("a"),
        turns("x" * 99, "b"),
        turns("a", "x" * 99),
        3,
    ]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": messages} for messages in rows])
    words = ["objective=chat", f"data.chat_template={template}", f"data.train={path}"]
    words += ["data.skip_bad=true", f"output={tmp_path}/run"]
    shown = preview(*words).replace("·", "")
    end = "<|endoftext|>"
    assert f"u:é\\x1b[2J{end}a:⟦\\u27e7{end}⟧u:c{end}a:⟦d{end}⟧" in shown
    (corpus,) = json.loads(preview(*words, "--json"))["corpora"]
    expected = {"documents": 3, "nothing_to_learn": 1, "bad": 1, "truncated": 1, "dropped": 1}
    assert expected.items() <= corpus["counts"].items() and corpus["complete"]
    first = corpus["examples"][0]
    scored = [n for n, is_scored in zip(first["ids"], first["scored"], strict=True) if is_scored]
    assert scored == [*"⟧".encode(), 256, *b"d", 256] and not (tmp_path / "run").exists()

    monkeypatch.setattr(data, "PREVIEW_ROWS", 2)
    assert "only its first rows" in preview(*words[:3])  # and so not the bad one
    assert CliRunner().invoke(main, ["preview", "tiny", *words[:3], "--all"]).exit_code == 2


@pytest.mark.parametrize(
    ("words", "row", "expected"),
    [
        ("sequence_length=4", {"text": "abcdef"}, ["a⟦bcde⟧"]),
        ("objective=pairs", {"input": "ab", "target": "c"}, ["ab⟦c$⟧"]),
        ("objective=pairs model.family=t5", {"input": "a", "target": "c"}, ["a$", "\\x00⟦c$⟧"]),
        ("objective=dpo", {"prompt": "p", "chosen": "c", "rejected": "r"}, ["p⟦c$⟧", "p⟦r$⟧"]),
    ],
)
def test_the_preview_of_other_objectives(words, row, expected, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [row] * 2)
    shown = preview(*words.split(), f"data.train={path}", "--count", 1)
    blocks = shown.replace("·", "").replace("<|endoftext|>", "$").split("\n\n")[1:-1]
    assert [block.splitlines()[1] for block in blocks] == expected


def test_the_preview_of_masked_text_shows_what_the_masks_hide(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a" * 50}] * 40)
    words = "objective=masked_lm", "model.family=bert", f"data.train={path}", "--json"
    example = json.loads(preview(*words))["corpora"][0]["examples"][0]
    hidden = {token for token, s in zip(example["tokens"], example["scored"], strict=True) if s}
    assert hidden == {"a"}


@pytest.mark.fresh_interpreters
def test_the_preview_does_not_import_jax():
    code = "from trainer.cli import main; import sys; main(standalone_mode=False); "
    code += "assert 'jax' not in sys.modules"
    words = "preview", "tiny", "objective=dpo", "data.train=synthetic"
    with started([sys.executable, "-c", code, *words], [{}]) as (process,):
        assert "rejected 2" in process.ends_with(0).stdout
