"""`trainer chat` and `sample --chat`, against transformers' chat template and `generate`."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import time
from unittest import mock

import jax
import pytest
import torch
import transformers
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer
from tests.matrices import sampled
from tests.processes import DEADLINE, ROOT, TRAINER, hosts, started
from tests.references import saved, session, small_model
from trainer import cli
from trainer.api.model import Model
from trainer.data.tokenizers import formats, load_tokenizer
from trainer.errors import UserError
from trainer.inference.streaming import text_pieces

# Like Qwen3's, it rewrites an answer once another turn follows.
TEMPLATE = (
    "{% for m in messages %}{% if m.content == 'no' %}{{ raise_exception('Say yes.') }}{% endif %}"
    "<|turn|>{{ m.role[0] }}{{ ':' if m.role == 'assistant' }}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>a{% endif %}"
)
END = 258
QUESTIONS = ["Is the pod up? " * 3, "And now? Grüße, 東京", "Why?"]
GREEDY = {"temperature": 0, "max_tokens": 12}
FLAGS = ["--temperature=0", "--max-tokens=12"]


def assistant(folder, kind="llama", **changes):
    model = small_model(kind, tie_word_embeddings=False, **changes)
    model.lm_head.weight.data[259] = 0  # padding, which only transformers would write
    model.save_pretrained(folder)
    backend = formats.from_bytes("<|endoftext|>")
    backend.add_special_tokens(["<|turn|>", "<|end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def their_reply(model, tokenizer, messages, max_tokens=12):
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ends = [tokenizer.eos_token_id, END] if len(tokenizer) < 300 else tokenizer.eos_token_id
    ids = model.generate(**given, do_sample=False, max_new_tokens=max_tokens, eos_token_id=ends)
    return tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True)


def their_chat(model, tokenizer, questions, system=None, max_tokens=12):
    messages = [{"role": "system", "content": system}] if system else []
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = their_reply(model, tokenizer, messages, max_tokens)
        messages.append({"role": "assistant", "content": reply})
    return messages


def printed(messages):
    return "".join(f"{m['content']}\n" for m in messages if m["role"] == "assistant").encode()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, *assistant(folder)


@pytest.fixture(scope="module")
def loaded(llama):
    return Model(session(llama[0]))


@pytest.fixture
def command(loaded, monkeypatch):
    """On the model that is loaded already, which no mistake may end the process for."""
    monkeypatch.setattr(trainer.api, "load", lambda **_: loaded)
    return lambda name, *words, **more: CliRunner().invoke(cli.main, [name, "m", *words], **more)


@contextlib.contextmanager
def compilations():
    seen = []

    def note(event, seconds, **_):
        seen.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize(
    ("kind", "devices", "mesh"),
    sampled(
        [
            ("gemma3", 1, ""),
            ("llama", 8, "mesh.replica=2 mesh.fsdp=2 mesh.tensor=2"),
            ("mixtral", 4, "mesh.expert=2 mesh.tensor=2"),
            ("gpt2", 1, ""),
        ],
        ("llama", 8, "mesh.replica=2 mesh.fsdp=2 mesh.tensor=2"),
    ),
)
def test_each_turn_is_transformers_and_only_the_first_compiles(kind, devices, mesh, tmp_path):
    expected = their_chat(*assistant(tmp_path, kind), QUESTIONS, "Be brief.")
    assert len(set(printed(expected))) > 8
    model = Model(session(tmp_path, *mesh.split(), devices=devices))
    with compilations() as first:
        assert model.chat(expected[:2], **GREEDY) == expected[2]["content"]
    with compilations() as later:
        for turn in (4, 6, 2):
            assert model.chat(expected[:turn], **GREEDY) == expected[turn]["content"]
    assert first and not later


def test_piped_lines_are_turns_of_one_conversation(llama, command):
    lines = "\ufeff" + "\r\n\r\n".join(QUESTIONS) + "\n/clear\n" + QUESTIONS[2]
    result = command("chat", *FLAGS, "--system=Be brief.", input=lines.encode())
    both = (their_chat(*llama[1:], asked, "Be brief.") for asked in (QUESTIONS, QUESTIONS[2:]))
    assert result.stdout_bytes == b"".join(map(printed, both)) and result.exit_code == 0
    assert "cut at 12 tokens" in result.stderr


def test_a_reply_stops_at_the_templates_end_token_which_is_not_the_models(tmp_path):
    (model, tokenizer), messages = assistant(tmp_path), [{"role": "user", "content": "Why?"}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    fifth, head = model.generate(**given, max_new_tokens=5)[0, -1], model.lm_head.weight.data
    head[END] = 1.01 * head[fifth]
    model.save_pretrained(tmp_path)
    expected, ours = their_reply(model, tokenizer, messages), Model(session(tmp_path))
    assert 0 < len(expected) < 5
    assert ours.chat(messages, **GREEDY) == expected
    assert ours.generate([messages], chat=True, **GREEDY) == [expected]


def test_streams_may_be_interleaved_and_draw_what_sample_draws(loaded):
    options = {"top_p": 0.9, "max_tokens": 12, "seed": 3, "system": "Be brief."}
    streams = [loaded.stream_chat(question, **options) for question in QUESTIONS[:2]]
    pieces = [[next(stream, "") for stream in streams] for _ in range(13)]
    for question, own in zip(QUESTIONS, zip(*pieces, strict=True), strict=False):
        assert ["".join(own)] == loaded.generate(question, chat=True, **options)
        assert sum(map(bool, own)) > 3
    assert loaded.chat(QUESTIONS[1], **options | {"seed": 4}) != "".join(own)


def test_the_oldest_exchanges_leave_a_full_context_and_the_system_message_stays(
    llama, loaded, capsys
):
    system, *turns = their_chat(*llama[1:], ["a" * 100, "b" * 100, "c" * 100], "Be brief.")[:-1]
    assert loaded.chat([system, *turns], **GREEDY) == their_reply(*llama[1:], [system, *turns[2:]])
    assert "no longer sees the first 2 messages" in capsys.readouterr().err
    nearly_full = [{"role": "user", "content": "d" * 312}]
    assert loaded.chat(nearly_full, **GREEDY) == their_reply(*llama[1:], nearly_full, 4)
    assert "cut at the end of the context of 320 tokens" in capsys.readouterr().err
    with pytest.raises(UserError, match="has 321 tokens"):
        loaded.chat("d" * 316)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=4).map(str.encode) | st.binary(max_size=2), max_size=8))
def test_pieces_add_up_to_the_text_and_none_splits_a_character(parts):
    content, decode = b"".join(parts), load_tokenizer("bytes").decode
    pieces = list(text_pieces(content, decode))
    assert "".join(pieces) == content.decode(errors="replace") and all(pieces)
    assert list(text_pieces("é東😀".encode(), decode)) == ["é", "東", "😀"]


def test_sample_answers_prompts_and_conversations(llama, command, tmp_path):
    *asked, answer = their_chat(*llama[1:], QUESTIONS[:2], "Its own.")
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    rows = [
        {"messages": [*asked, answer]},
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in asked]},
        {"prompt": asked, "chosen": "a", "rejected": "b"},
        {"prompt": "Why?"},
    ]
    file, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    command("sample", "--chat", "--system=Short.", f"--input={file}", f"--output={output}", *FLAGS)
    alone = their_chat(*llama[1:], ["Why?"], "Short.")[-1]["content"]
    assert list(map(json.loads, output.read_bytes().splitlines())) == [
        *[{"input": asked, "samples": [answer["content"]]}] * 3,
        {"input": "Why?", "samples": [alone]},
    ]


@pytest.mark.parametrize(
    ("words", "row", "message"),
    [
        ("sample --system=a --prompt=b", None, "Add --chat"),
        ("sample", {"messages": [{"role": "user", "content": "a"}]}, "Add --chat"),
        ("sample --chat", {"messages": [{"role": "usr", "content": "a"}]}, "line 2: .* user"),
        ("sample --chat", {"messages": [{"role": "assistant", "content": "a"}]}, "line 2: it must"),
        ("sample --chat", {"prompt": "no"}, "Input 2: .*Say yes"),
        ("chat", b"no\n", "Say yes"),
        ("chat", b"caf\xe9\n", "not UTF-8"),
        ("chat", "a".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_mistake_names_its_place_and_the_fix(command, tmp_path, words, row, message):
    words, lines = words.split(), row if isinstance(row, bytes) else None
    if isinstance(row, dict):
        (tmp_path / "in.jsonl").write_text(f'{{"prompt": "a"}}\n{json.dumps(row)}\n')
        words.append(f"--input={tmp_path}/in.jsonl")
    with pytest.raises(UserError, match=message):
        command(*words, input=lines, standalone_mode=False, catch_exceptions=False)


def test_a_model_that_cannot_chat_is_refused_before_its_weights_are_read(tmp_path, capsys):
    base, t5 = (saved(small_model(kind), tmp_path / kind) for kind in ("llama", "t5"))
    with pytest.raises(UserError, match=r"no chat template.*data\.chat_template=FILE"):
        Model(session(base)).chat("a")
    with pytest.raises(UserError, match="Only a decoder"):
        Model(session(t5)).generate("a", chat=True)
    assert "Reading" not in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.fresh_interpreters
def test_at_a_terminal_ctrl_c_stops_a_reply_or_drops_a_line_and_ctrl_d_ends(tmp_path):
    model, _ = assistant(tmp_path, max_position_embeddings=10**5)
    model.lm_head.weight.data[127:] = model.lm_head.weight.data[:32] = 0  # it never ends a turn
    model.save_pretrained(tmp_path)
    ours, theirs = pty.openpty()
    words = ["chat", tmp_path, "--temperature=0", "--max-tokens=50000", "sequence_length=100000"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([*TRAINER, *words], cwd=ROOT, **streams)

    def read_until(text="", length=0):
        seen, deadline = "", time.monotonic() + DEADLINE
        while text not in seen or len(seen) < length:
            assert process.poll() is None and time.monotonic() < deadline, seen
            if select.select([ours], [], [], 1)[0]:
                seen += os.read(ours, 4096).decode()
        return seen

    try:
        read_until("\n> ")
        os.write(ours, b"no\n")
        assert "Say yes" in read_until("\n> ")
        os.write(ours, b"Go on for ever.\n")
        read_until(length=40)
        process.send_signal(signal.SIGINT)
        assert "was cut" not in read_until("\n> ")
        time.sleep(1)  # until it waits for a key
        process.send_signal(signal.SIGINT)
        assert "Ctrl-D ends" in read_until("\n> ")
        os.write(ours, b"\x04")
        assert process.wait(DEADLINE) == 0
    finally:
        process.kill()
        os.close(ours), os.close(theirs)


@pytest.mark.exhaustive
def test_two_processes_hold_one_conversation(llama, tmp_path):
    (tmp_path / "lines").write_text("\n".join(QUESTIONS))
    words = [*TRAINER, "chat", llama[0], "mesh.tensor=2", *FLAGS]
    with started(["bash", "-c", 'exec "$@" <"$0"', tmp_path / "lines", *words], hosts(2)) as both:
        first, second = (process.ends_with(0).stdout for process in both)
    expected = printed(their_chat(*llama[1:], QUESTIONS)).decode()
    assert (first.splitlines(), second) == (expected.splitlines(), "")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_says_what_it_says_in_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    questions = ["Translate good morning into Chinese.", "And into Russian?", "Tell a story."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    messages = their_chat(theirs, tokenizer, questions, max_tokens=40)
    asked, replies = [messages[:n] for n in (1, 3, 5)], [m["content"] for m in messages[1::2]]
    assert not replies[0].isascii()
    model, options = Model(session(name)), {"temperature": 0, "max_tokens": 40}
    assert [model.chat(each, **options) for each in asked] == replies
    assert model.generate(asked, chat=True, **options) == replies


def test_a_reply_lacks_the_whitespace_that_the_template_writes_before_it(tmp_path):
    """In the history, it would be written twice."""
    (path := tmp_path / "spaced.jinja").write_text(TEMPLATE.replace("':'", "'  '"))
    assistant(tmp_path)
    model, written = Model(session(tmp_path, f"data.chat_template={path}")), [*b"   Yes", END]
    with mock.patch("trainer.inference.chat.Streamer") as streamer:
        streamer().generate.return_value = iter(written)
        assert model.chat("Well?") == " Yes"
    with mock.patch("trainer.inference.sampling.sample_ids", return_value=[[written[:-1]]]):
        assert model.generate("Well?", chat=True) == [" Yes"]
