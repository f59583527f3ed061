"""Conversations and preference pairs as data sets store them, and as they are packed."""

import csv
import datetime
import json
from unittest import mock

import numpy as np
import pyarrow
import pytest
import tokenizers
from click.testing import CliRunner
from hypothesis import given, strategies
from pyarrow import parquet
from transformers.utils import chat_template_utils

from tests import chats
from tests.chats import TOOLS, real_template, tool_use, turns, write_rows
from tests.corpora import data_job, run_prepare, seeded, stored
from trainer.cli import main
from trainer.config.data import Reading
from trainer.data import prepare
from trainer.data.chat import conversations
from trainer.data.chat.loading import use_chat_template
from trainer.data.chat.prompts import read_conversations
from trainer.data.dataset import OrderedDataset
from trainer.data.store import Store, describe
from trainer.data.tokenizers import load_tokenizer
from trainer.data.tokenizers.kinds import HuggingFace
from trainer.errors import UserError
from trainer.io import files
from trainer.objectives import create_objective
from trainer.training import feed

GOOD = {"messages": turns("the pod", "trains")}
END = 256


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return chats.tokenizer_for(real_template("qwen3"), tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "template.jinja").write_text(chats.TEMPLATE)
    return path


def prepared(path, *flags, **options):
    result = run_prepare(path, f"{path}-out", "--overwrite", *flags, **options)
    assert result.exit_code == 0, result.output
    return stored(f"{path}-out")


def open_job(folder, train, **keys):
    job = data_job(folder, train, **{"objective": "chat"} | keys)
    tokenizer = use_chat_template(load_tokenizer(job.tokenizer), job.data.chat_template)
    feed.prepare_data(job, tokenizer)
    return feed.open_data(job, tokenizer, job.batch)


def test_every_way_to_write_a_conversation_gives_the_same_tokens(qwen, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    clean = [{"messages": [system, *tool_use()], "tools": TOOLS}, GOOD]
    clean.append(
        {"messages": tool_use({"zone": "b"})}
    )  # so that Parquet pads both calls' arguments
    expected = prepared(write_rows(tmp_path / "clean.jsonl", clean), tokenizer=qwen)

    openai = json.loads(json.dumps(clean))
    for message in openai[0]["messages"]:
        text, calls = message["content"], message.setdefault("tool_calls", [])
        parts = [{"type": "text", "text": part} for part in (text[:2], text[2:])]
        message["content"] = None if calls else parts
        for call in calls:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    said = [
        ("human", "Is the pod ready?"),
        ("function_call", '{"name": "status", "arguments": {"pod": "a"}}'),
    ]
    said += [
        ("observation", "ready"),
        ("gpt", "It is."),
        ("human", "And now?"),
        ("gpt", "It trains."),
    ]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in said]}
    sharegpt |= {"system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]])}
    for name, rows in {"openai": openai, "sharegpt": [sharegpt, *clean[1:]]}.items():
        assert prepared(write_rows(tmp_path / f"{name}.jsonl", rows), tokenizer=qwen) == expected

    table = pyarrow.Table.from_pylist(clean).append_column("text", [["other"] * 3])
    parquet.write_table(table, tmp_path / "rows.parquet")
    assert (
        None in table["messages"][2][1]["tool_calls"][0]["function"]["arguments"].as_py().values()
    )
    assert prepared(tmp_path / "rows.parquet", "--kind", "chat", tokenizer=qwen) == expected
    renamed = [{"dialog": row.pop("messages"), **row} for row in map(dict, clean)]
    path = write_rows(tmp_path / "renamed.jsonl", renamed)
    assert prepared(path, "--kind", "chat", "--text-key", "dialog", tokenizer=qwen) == expected


@pytest.mark.exhaustive
def test_a_hugging_face_data_set(qwen, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    rows = [{"messages": tool_use(), "tools": TOOLS}, {"messages": tool_use({"zone": "b"})}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "set/train.parquet")
    assert run_prepare(f"hf:{tmp_path}/set", tmp_path / "out", tokenizer=qwen).exit_code == 0
    assert stored(tmp_path / "out") == prepared(
        write_rows(tmp_path / "a.jsonl", rows), tokenizer=qwen
    )


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"text": "a"}, 'it has no "messages", only text'),
        ({"messages": "hello"}, '"messages" must be a list'),
        ({"messages": [["user", "a"]]}, 'message 1 of "messages" must be a JSON object'),
        ({"messages": [{"content": "a"}]}, 'has no "role"'),
        ({"messages": [*turns("a"), {"role": "asistant", "content": "b"}]}, "mean assistant?"),
        (
            {"messages": [*turns("a"), {"role": "assistant", "text": "b"}]},
            'no "content", only text',
        ),
        ({"messages": turns([{"type": "image", "url": "a"}], "b")}, "neither text nor a list"),
        ({"messages": turns(7, "b")}, "neither text nor a list"),
        ({"messages": turns("\ud800", "b")}, "half of a surrogate pair"),
        ({"messages": tool_use('{"pod": ')}, "is text that is not JSON"),
        ({"messages": tool_use()}, "leaves out its tool calls"),
        (GOOD | {"tools": 3}, '"tools" must be a list'),
        ({"messages": turns("a", "b", system="s")}, "The chat template fails: No system"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(row, problem, template, tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    template.write_text(refusal + chats.TEMPLATE)
    path, flags = write_rows(tmp_path / "a.jsonl", [GOOD, row, GOOD]), ("--chat-template", template)
    result = run_prepare(path, tmp_path / "out", *flags)
    assert result.exit_code == 2 and f"{path}, line 2: " in result.output
    assert problem in result.output
    result = run_prepare(path, tmp_path / "out", *flags, "--skip-bad")
    assert "2 conversations" in result.output and "and 1 bad" in result.output


def test_rows_with_nothing_to_learn_from_are_counted(template, tmp_path):
    idle = [[], turns("a"), turns("a", " "), [*turns("a"), {"role": "assistant", "content": None}]]
    path = write_rows(tmp_path / "a.jsonl", [GOOD, *({"messages": each} for each in idle)])
    result = run_prepare(path, tmp_path / "out", "--chat-template", template)
    assert "1 conversations, 19 tokens (7 scored)" in result.output
    assert "dropped 4 with nothing to learn from" in result.output
    facts = json.loads(CliRunner().invoke(main, ["inspect", f"{tmp_path}/out", "--json"]).stdout)
    assert [facts[key] for key in ("kind", "tokens", "scored", "empty")] == ["chat", 19, 7, 4]
    assert Store(f"{tmp_path}/out").description["format"] == 2


def test_what_a_template_leaves_out_or_lacks_is_reported(tmp_path):
    rows = write_rows(
        tmp_path / "a.jsonl", [GOOD, {"messages": turns("a", "b", system="Be brief")}]
    )
    (path := tmp_path / "t.jinja").write_text(real_template("mistral_7b_v0_3"))
    result = run_prepare(rows, tmp_path / "out", "--chat-template", path)
    assert f"{rows}, line 2: the chat template leaves out the system message" in result.output
    assert "writes [INST], [/INST], which bytes has no token for" in result.output

    path.write_text(real_template("smollm2"))
    result = run_prepare(rows, tmp_path / "other", "--chat-template", path, "--skip-bad")
    assert result.exit_code == 2 and "lacks <|im_start|>, <|im_end|>" in result.output
    result = run_prepare(rows, tmp_path / "other")
    assert result.exit_code == 2 and "Set data.chat_template" in result.output


@pytest.mark.parametrize("space", ["", " "])
def test_a_generation_prompt_that_ends_inside_a_token_is_reported(space, tmp_path):
    pieces = {piece: n for n, piece in enumerate(["<unk>", "</s>", " ", "Z", " Z"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [(" ", "Z")], unk_token="<unk>"))
    backend.add_special_tokens(["</s>"])
    tokenizer = HuggingFace("t", backend, {})
    tokenizer.chat_template = chats.TEMPLATE.replace(":{{", ": {{").replace("a:", f"a:{space}")
    with mock.patch.object(conversations, "warn") as warned:
        assert conversations.Conversations(tokenizer).turns
    assert ("ends with a space" in str(warned.call_args_list)) == bool(space)


def test_prompts_are_read_as_training_data_is(tmp_path):
    asked = tool_use({"pod": None})[:3]
    rows = write_rows(tmp_path / "a.jsonl", [{"messages": asked}])
    with open(tmp_path / "b.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(asked)]])
    for path in rows, tmp_path / "b.csv":
        assert [each.messages for each in read_conversations(str(path), Reading())] == [asked]
    (tmp_path / "c.txt").write_text("hello\nsystem\n")
    assert read_conversations(str(tmp_path / "c.txt"), Reading()) == ["hello", "system"]


def test_a_template_comes_from_a_file_a_config_a_folder_or_a_bucket(cloud, tmp_path):
    folder, text = chats.tokenizer_for(chats.TEMPLATE, tmp_path / "model"), chats.TEMPLATE
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": text}))
    (tmp_path / "notepad.jinja").write_text(text, encoding="utf-16")
    files.write_bytes("gs://corpora/t.jinja", text.encode("utf-8-sig"))
    for name in (
        folder,
        tmp_path / "config.json",
        tmp_path / "notepad.jinja",
        "gs://corpora/t.jinja",
    ):
        assert use_chat_template(load_tokenizer("bytes"), str(name)).chat_template == text

    (tmp_path / "broken.jinja").write_text("\n{% for m in messages %}{{ m. }}")
    (tmp_path / "notes.txt").write_text("Hello")
    problems = {
        "broken.jinja": "fails on line 2",
        "notes.txt": "holds no chat",
        "gone.jinja": "There is no",
    }
    for name, problem in problems.items():
        with pytest.raises(UserError, match=problem):
            use_chat_template(load_tokenizer("bytes"), str(tmp_path / name))


def test_a_row_with_tools_takes_the_template_named_tool_use(tmp_path):
    named = {"default": chats.TEMPLATE, "tool_use": "{{ tools | length }}" + chats.TEMPLATE}
    config = {"chat_template": [{"name": name, "template": named[name]} for name in named]}
    (path := tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    rows = write_rows(tmp_path / "a.jsonl", [GOOD, GOOD | {"tools": TOOLS}])
    plain, with_tools = prepared(rows, "--chat-template", path)[::3]
    assert with_tools == [*b"1", *plain]


def test_the_template_is_part_of_the_cache_key_and_of_the_identity(template, tmp_path):
    rows, keys = write_rows(tmp_path / "a.jsonl", [GOOD]), {"data__chat_template": str(template)}
    before = open_job(tmp_path, rows, **keys)
    prepared(rows, "--chat-template", template)
    assert open_job(tmp_path, f"{rows}-out", **keys).identity == before.identity
    template.write_text(chats.TEMPLATE.replace(":", "="))
    after = open_job(tmp_path, rows, **keys)
    assert after.identity != before.identity and ord("=") in after.train.read(0, 1)["tokens"]
    with pytest.raises(UserError, match="made with another chat template"):
        open_job(tmp_path, f"{rows}-out", **keys)


def test_the_date_does_not_change_the_data(template, tmp_path, monkeypatch):
    template.write_text("{{ strftime_now('%-d %B %Y') }}" + chats.TEMPLATE)
    rows = write_rows(tmp_path / "a.jsonl", [GOOD])
    assert bytes(prepared(rows, "--chat-template", template)[0][:12]) == b"26 July 2024"
    today = chat_template_utils.render_jinja_template([[]], chat_template=template.read_text())
    assert today[0][0].endswith(str(datetime.date.today().year))  # as it would have been


def test_preparing_resumes_in_the_middle_of_a_file(template, tmp_path, monkeypatch):
    rows = [{"messages": turns(str(n), "b" * (n % 3))} for n in range(30)]
    path, flags = write_rows(tmp_path / "a.jsonl", rows), ("--chat-template", template)
    expected, count = prepared(path, *flags), prepare._count
    monkeypatch.setattr(prepare, "BATCH_ROWS", 4)
    monkeypatch.setattr(prepare, "SAVE_SECONDS", -1)
    with monkeypatch.context() as patch:
        patch.setattr(prepare, "_count", lambda s, *a: count(s, *a) if s.documents < 8 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_prepare(path, tmp_path / "out", *flags)
    assert "Continuing after 8" in run_prepare(path, tmp_path / "out", *flags).output
    assert stored(tmp_path / "out") == expected
    assert describe(f"{tmp_path}/out") == describe(f"{path}-out")


def test_every_way_to_write_a_preference_gives_the_same_tokens(template, tmp_path):
    prompt, yes, no = turns("a", "b", "c"), *(turns("-", text)[1:] for text in ("yes", "no"))
    rows = [
        {"prompt": prompt, "chosen": yes, "rejected": no},
        {"chosen": prompt + yes, "rejected": prompt + no},
        {"prompt": "c", "chosen": prompt + yes, "rejected": prompt + no, "messages": prompt + yes},
        {"prompt": prompt, "chosen": prompt + yes, "rejected": prompt + no},
        {"prompt": prompt, "chosen": "yes", "rejected": "no"},
        {"conversations": prompt, "chosen": {"from": "gpt", "value": "yes"}, "rejected": no[0]},
        {"messages": prompt + yes, "chosen": "yes", "rejected": "no"},
        {"prompt": prompt, "chosen": prompt[2:] + yes, "rejected": prompt[2:] + no},
        {"prompt": json.dumps(prompt), "chosen": json.dumps(yes), "rejected": json.dumps(no)},
    ]
    written = [*b"u:a", END, *b"a:b", END, *b"u:c", END, *b"a:"]
    found = prepared(write_rows(tmp_path / "a.jsonl", rows), "--chat-template", template)
    assert found == [written, [*b"yes", END], [*b"no", END]] * len(rows)

    expected = [[*b"It is"], [*b" so", END], [*b" not", END]]
    rows = [{"prompt": "It is", "chosen": " so", "rejected": " not"}]
    rows += [
        {"chosen": "It is so", "rejected": "It is not"},
        {"chosen": "same", "rejected": "same"},
    ]
    assert prepared(write_rows(tmp_path / "b.jsonl", rows)) == expected * 2
    assert describe(f"{tmp_path}/b.jsonl-out")["empty"] == 1
    for delimiter in ",;":
        with open(tmp_path / "c.csv", "w", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([rows[0].keys(), rows[0].values()])
        assert prepared(tmp_path / "c.csv", "--kind", "preference") == expected
    path = write_rows(tmp_path / "d.jsonl", [rows[0] | {"system": "Be brief."}])
    assert '"system" is left out' in run_prepare(path, tmp_path / "d").output


def test_a_table_of_two_texts_holds_pairs_whatever_its_columns_are_called(template, tmp_path):
    for names in "conversation,summary", "chosen,rejected":
        (tmp_path / "a.csv").write_text(f"{names}\n[Ann] hi,hi\n")
        assert prepared(tmp_path / "a.csv", "--header") == [[*b"[Ann] hi"], [*b"hi"]]
    with open(tmp_path / "b.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(GOOD["messages"])]])
    flags, lines = ("--header", "--chat-template", template), write_rows(tmp_path / "c", [GOOD])
    assert prepared(tmp_path / "b.csv", *flags) == prepared(lines, *flags[1:])
    done = CliRunner().invoke(
        main, ["tokenizer", str(lines), "--vocab-size=300", f"--output={lines}-"]
    )
    assert 'no key or column "text". Choose from: messages' in done.output


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "chosen": "b"}, 'it has no "rejected"'),
        ({"question": "q", "chosen": "The a", "rejected": "The b"}, "data.input_key=question"),
        ({"instruction": "q", "input": "", "chosen": "a", "rejected": "b"}, "key=instruction"),
        ({"instruction": "q", "input": "x", "chosen": "a", "rejected": "b"}, 'Join "instruction"'),
        ({"prompt": turns(*"abc"), "chosen": turns(*"ax"), "rejected": turns(*"ay")}, "differs"),
        ({"chosen": "a", "rejected": "b"}, "do not begin with one"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "must share a prompt"),
        ({"prompt": "a", "chosen": 1, "rejected": 0}, '"chosen" must be a list'),
    ],
)
def test_a_malformed_preference(row, problem, template, tmp_path):
    path, flags = write_rows(tmp_path / "a.jsonl", [row]), ("--chat-template", template)
    result = run_prepare(path, tmp_path / "out", "--kind", "preference", *flags)
    assert result.exit_code == 2 and f"{path}, line 1" in result.output and problem in result.output


def segments_of(objective, prefix, length, pack, folder):
    """Each sequence's segments as (ids, mask), and the source that made them."""
    job = data_job(folder, prefix, objective=objective, sequence_length=length, data__pack=pack)
    store, objective = Store(prefix), create_objective(job)
    source = objective.examples(store, range(store.documents), load_tokenizer("bytes"), True)
    batch, sequences = OrderedDataset(source, objective.shapes()).read(0, len(source)), []
    for row in ({name: array[n] for name, array in batch.items()} for n in range(len(source))):
        assert not row["weights"][row["segments"] == 0].any()
        sequences.append([])
        for here in (row["segments"] == n + 1 for n in range(row["segments"].max())):
            assert row["positions"][here].tolist() == list(range(here.sum()))
            assert row["tokens"][here][1:].tolist() == row["targets"][here][:-1].tolist()
            ids = [row["tokens"][here][0], *row["targets"][here]]
            sequences[-1].append((ids, [0, *row["weights"][here]]))
    return sequences, source


def test_packing_keeps_every_conversation_that_fits(template, tmp_path, capsys):
    sizes = np.random.default_rng(0).integers(1, 12, (40, 4))
    rows = [
        {"messages": turns(*("x" * n for n in row[: 2 + i % 3]))} for i, row in enumerate(sizes)
    ]
    prepared(path := write_rows(tmp_path / "a.jsonl", rows), "--chat-template", template)
    whole = chats.conversations(f"{path}-out")

    @seeded
    @given(strategies.integers(1, 70), strategies.booleans())
    def check(length, pack):
        sequences, source = segments_of("chat", f"{path}-out", length, pack, tmp_path)
        cut = [(ids[: length + 1], mask[: length + 1]) for ids, mask in whole]
        assert [segment for row in sequences for segment in row] == [c for c in cut if any(c[1])]
        assert source.dropped == sum(not any(mask) for _, mask in cut)
        assert source.truncated == sum(
            any(m[: length + 1]) and any(m[length + 1 :]) for _, m in whole
        )
        assert pack or all(len(row) == 1 for row in sequences)

    check()
    capsys.readouterr()
    assert len(segments_of("chat", f"{path}-out", 2000, True, tmp_path)[0]) == 1
    _, source = segments_of("chat", f"{path}-out", 12, True, tmp_path)
    said = f"{source.truncated} are truncated to fit a sequence, and {source.dropped} are dropped"
    assert said in capsys.readouterr().err and source.truncated and source.dropped


def test_a_sequence_holds_whole_pairs(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 12, (40, 3)).tolist()
    rows = [{"prompt": "p" * p, "chosen": "c" * c, "rejected": "r" * r} for p, c, r in sizes]
    prepared(path := write_rows(tmp_path / "a.jsonl", rows))

    @seeded
    @given(strategies.integers(1, 70))
    def check(length):
        sequences, source = segments_of("dpo", f"{path}-out", length, True, tmp_path)
        assert all(len(row) % 2 == 0 for row in sequences)
        segments, expected, truncated = [each for row in sequences for each in row], [], 0
        for p, c, r in sizes:
            answers = [*b"c" * c, END], [*b"r" * r, END]
            fits = [n for n in range(1, 13) if sum(p - 1 + len(a[:n]) for a in answers) <= length]
            for answer in (answer[: max(fits)] for answer in answers if fits):
                expected.append(([*b"p" * p, *answer], [0] * p + [1] * len(answer)))
            truncated += bool(fits) and max(fits) <= max(c, r)
        assert segments == expected
        assert (source.truncated, source.dropped) == (truncated, 40 - len(expected) // 2)

    check()


def test_data_in_which_nothing_fits_is_refused(template, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [GOOD])
    with pytest.raises(UserError, match="Raise sequence_length"):
        open_job(tmp_path, rows, data__chat_template=str(template), sequence_length=4)
