"""`trainer eval --tasks` against lm-eval's own Hugging Face model."""

import contextlib
import json
import random
import sys
from unittest import mock

import datasets
import jax
import lm_eval
import numpy as np
import pytest
import transformers
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

import trainer
from tests import processes, task_files, tokenizer_folders
from tests.matrices import sampled
from tests.references import saved, small_model
from tests.task_files import NAMES, assert_same
from trainer.cli import main
from trainer.config.evaluation import Tasks
from trainer.data.tokenizers import load_tokenizer
from trainer.inference.completion import finished_text
from trainer.inference.prompts import rolling_windows
from trainer.inference.tasks import loading

LIMIT = 32
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3 = "llama 3, with a template file"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return task_files.write(tmp_path_factory.mktemp("tasks"))


@pytest.fixture
def model(tmp_path):
    return load(saved(small_model("gpt2", n_layer=1, n_positions=LIMIT), tmp_path / "model"))


@pytest.fixture(autouse=True)
def _without_lm_evals_own_tasks(request, monkeypatch):
    """Indexing them takes seconds."""
    if not request.node.get_closest_marker("exhaustive"):
        only_ours = lambda include_path, **_: TaskManager(None, include_path, False)  # noqa: E731
        monkeypatch.setattr(loading, "TaskManager", only_ours)


def load(name, overrides=(), devices=1):
    with mock.patch.object(jax, "devices", return_value=jax.devices()[:devices]):
        return trainer.load(name, overrides)


def with_tokenizer(kind, name, folder):
    tokenizer_folders.written(name, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    keys = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if kind == "flan":  # or transformers' own cache fails
        keys["num_decoder_layers"] = 2
    small_model(kind, **keys).save_pretrained(folder)
    return str(folder)


def reference(name, folder, names, **options):
    is_t5 = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    loaded = kind.from_pretrained(name)
    loaded.tie_weights = lambda: None  # lm-eval calls it, and Flan-T5 would lose its own head
    model = HFLM(loaded, tokenizer=name, max_length=LIMIT)
    manager = TaskManager(include_path=folder, include_defaults=False)
    # These two ask the Hub and pip, for facts that are not compared.
    with (
        contextlib.chdir(folder),
        mock.patch.object(model, "get_model_info", dict),
        mock.patch("lm_eval.evaluator.add_env_info"),
    ):
        return lm_eval.simple_evaluate(
            model, tasks=names, task_manager=manager, bootstrap_iters=0, **options
        )


CASES = [
    ("llama", LLAMA_3, "mesh.fsdp=2 mesh.tensor=2", 4),
    ("flan", "t5, spiece.model alone", "", 1),
    ("gpt2", "gpt2, tokenizer.json and no class", "mesh.stage=2", 2),
    ("gemma3", "llama, tokenizer.model", "mesh.context=2", 2),
    ("mixtral", "llama, tokenizer.model with no start", "mesh.expert=2", 2),
]


@pytest.mark.parametrize(("kind", "tokenizer", "mesh", "devices"), sampled(CASES, *CASES[:2]))
def test_every_kind_of_task_equals_lm_evals(kind, tokenizer, mesh, devices, tasks, tmp_path):
    name, names = with_tokenizer(kind, tokenizer, tmp_path), ["choices", *NAMES[2:]]
    model = load(name, [f"sequence_length={LIMIT}", *mesh.split()], devices)
    before = random.getstate()
    ours = model.evaluate_tasks(names, include_path=tasks, log_samples=True)
    assert random.getstate() == before
    theirs = reference(name, tasks, names)
    if kind == "flan":  # there, lm-eval adds the length of the prompt to max_gen_toks
        for found, expected in zip(*(r["samples"]["answers"] for r in (ours, theirs)), strict=True):
            assert expected["resps"][0][0].startswith(found["resps"][0][0])
        del theirs["samples"]["answers"]
    assert_same(ours, theirs, 1e-3)
    assert any(sample["resps"][0][0] for sample in ours["samples"]["answers"])


def test_chat_prompts_with_examples_equal_lm_evals(tmp_path):
    tasks = task_files.write(tmp_path / "tasks", answers={"gen_prefix": "It is"})
    name, names = with_tokenizer("llama", LLAMA_3, tmp_path / "model"), ["quiz", "answers"]
    options = {"num_fewshot": 2, "limit": 3}
    ours = load(name, {"sequence_length": LIMIT}).evaluate_tasks(
        names, include_path=tasks, chat=True, system="Be brief.", log_samples=True, **options
    )
    chat = {"apply_chat_template": True, "system_instruction": "Be brief."}
    assert_same(ours, reference(name, tasks, names, **chat, **options), 1e-3)
    prompt = ours["samples"]["answers"][0]["arguments"][0][0]
    assert prompt.startswith("<b>s:Be brief.<|turn|>u:") and prompt.endswith("a:It is")


def test_a_greedy_continuation_is_flagged_and_samples_differ(model, tmp_path):
    draws = {"repeats": 2, "generation_kwargs": {"until": [], "max_gen_toks": 6, "temperature": 2}}
    folder = task_files.write(tmp_path, answers=draws)
    prompts = [letter * 3 for letter in "abcdefgh"]
    greedy = zip(prompts, model.generate(prompts, temperature=0, max_tokens=2), strict=True)
    text, answer = next(pair for pair in greedy if pair[1].isascii() and pair[1].strip())
    rows = [{"text": text, "answer": answer}, {"text": text, "answer": answer + "\x01"}]
    (folder / "data/last_word.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = model.evaluate_tasks("last_word,answers", include_path=folder, log_samples=True)
    assert [sample["acc"] for sample in found["samples"]["last_word"]] == [1, 0]
    assert any(len(set(sample["resps"][0])) == 2 for sample in found["samples"]["answers"])


def test_the_command_reads_a_bucket_and_writes_to_it(gcs, model, tasks):
    from google.cloud import storage

    bucket = storage.Client("project").create_bucket("tasks")
    for file in filter(lambda path: path.is_file(), tasks.rglob("*")):
        bucket.blob(f"mine/{file.relative_to(tasks)}").upload_from_filename(file)
    words = "--tasks quiz --tasks pro* --include-path gs://tasks/mine --limit 0.4 --log-samples"
    with mock.patch.object(trainer.api, "load", return_value=model):
        done = CliRunner().invoke(main, ["eval", "-", *words.split(), "--output=gs://tasks/a.json"])
    assert done.exit_code == 0, done.output
    stored = json.loads(bucket.blob("a.json").download_as_bytes())
    assert [len(samples) for samples in stored["samples"].values()] == [2, 2]
    accuracy = f"{stored['results']['quiz']['acc,none']:.4f}"
    assert done.stdout.splitlines()[1].split()[:5] == ["quiz", "0", "2", "acc", accuracy]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("quizz", {}, "There is no task quizz. Did you mean quiz?"),
        ("quiz", {"dataset_kwargs": {"data_files": "gone.jsonl"}}, r"quiz\.yaml.*gone\.jsonl"),
        ("quiz", {"doc_to_text": "{{txet}}"}, "task quiz.*txet"),
        ("quiz", {"metric_list": [{"metric": "ac"}]}, "metric ac.*Did you mean acc"),
        ("quiz", {"dataset_path": None}, "quiz has no dataset_path"),
        ("quiz", {"unsafe_code": True}, "executes the code.*--allow-code"),
        ("quiz", {"doc_to_choice": ["a", "b", "c" * 40]}, "task quiz: Continuation 3 has 41"),
        ("answers", {"generation_kwargs": {"until": []}}, "256 new tokens leave no room"),
    ],
)
def test_a_bad_task_is_named_before_the_weights_are_read(name, change, message, model, tmp_path):
    folder = task_files.write(tmp_path, **{name: change})
    with (
        mock.patch.object(model.session, "weights", side_effect=AssertionError),
        pytest.raises(trainer.UserError, match=message),
    ):
        model.evaluate_tasks(name, include_path=folder)


def test_a_local_task_is_not_reported_to_the_download_counter(tasks, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    with mock.patch("datasets.load.get_session") as network:
        assert list(loading.load(Tasks(tasks="quiz"), tasks)["tasks"]) == ["quiz"]
    assert not network.called and datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


def test_other_mistakes_name_their_fix(model, tmp_path):
    def refused(message, **options):
        with pytest.raises(trainer.UserError, match=message):
            model.evaluate_tasks("mine", **options)

    refused("no task file in", include_path=tmp_path / "gone")
    (tmp_path / "mine.yaml").write_text("task: mine\ndoc_to_text: {{text}} is\n")
    refused(r"mine\.yaml, which is no valid task file.*line 2", include_path=tmp_path)
    refused("has no chat template", chat=True)
    refused("neither a whole number nor a share", limit=1.5)
    with mock.patch.dict(sys.modules, lm_eval=None):
        refused(r"pip install 'meshpod\[lm-eval\]'")
    for words in "--data x --limit 3", "--data x --tasks a", "--tasks a --log-samples":
        done = CliRunner().invoke(main, ["eval", "-", *words.split()])
        assert done.exit_code == 2 and words.split()[2] in done.output


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(1, 12))
def test_rolling_windows_equal_lm_evals(length, longest):
    ids = list(range(1, length + 1))
    expected = map(make_disjoint_window, get_rolling_token_windows(ids, 99, longest, 1))
    found = rolling_windows(np.array(ids, np.int32), 99, longest)
    assert [(a.tolist(), b.tolist()) for a, b in found] == list(expected)


@settings(derandomize=True, deadline=None)
@given(st.text("ab$", min_size=8, max_size=8), st.lists(st.text("ab", max_size=3), max_size=3))
def test_a_text_does_not_depend_on_when_it_is_checked(text, stops):
    tokenizer, ids = load_tokenizer("bytes"), list(text.encode())
    checks = [finished_text(ids[:n], 8, stops, [ord("$")], tokenizer) for n in range(1, 9)]
    (found,) = set(checks) - {None}
    assert checks[-1] == found and text.startswith(found)
    assert not any(stop in found for stop in ["$", *stops] if stop)
    assert found == text or text[len(found) :].startswith(("$", *filter(None, stops)))


@pytest.mark.long
@pytest.mark.exhaustive
def test_a_mistake_that_only_the_leader_sees_ends_every_process(tasks, tmp_path):
    name = saved(small_model("gpt2"), tmp_path)
    words = "eval", name, "--tasks=nothing_like_it", f"--include-path={tasks}"
    with processes.started([*processes.TRAINER, *words], processes.hosts(2)) as group:
        assert all("There is no task" in process.ends_with(2).stderr for process in group)


@pytest.mark.long
@pytest.mark.exhaustive
def test_megabytes_pass_between_processes(tmp_path):
    pairs = [(random.Random(seed).randbytes(100_000).hex(), " a") for seed in range(24)]
    folder = task_files.write(tmp_path / "tasks")
    rows = [json.dumps({"text": text, "answer": answer}) for text, answer in pairs]
    (folder / "data/last_word.jsonl").write_text("\n".join(rows))
    name = saved(small_model("gpt2"), tmp_path / "model")
    words = "eval", name, "--tasks=last_word", f"--include-path={folder}", "--log-samples", "--json"
    samples = json.loads(processes.trainer(*words, processes=2).stdout)["samples"]["last_word"]
    assert [(sample["doc"]["text"], " a") for sample in samples] == pairs
    expected = load(name).log_likelihood(pairs)
    assert [sample["perplexity"] for sample in samples] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("chat", [False, True])
def test_smollm2_equals_the_lm_eval_command(chat, tasks, tmp_path):
    """Also on two processes. With 48 positions, the longer prompts are cut and a text is split."""
    names, length = ",".join(NAMES), 128 if chat else 48
    theirs_command = [
        *("env", "-C", tasks, sys.executable, "-m", "lm_eval", "--model=hf", "--device=cpu"),
        f"--model_args=pretrained={SMOLLM2},dtype=float32,max_length={length}",
        *(f"--tasks={names}", "--include_path=.", f"--output_path={tmp_path}", "--log_samples"),
        *["--apply_chat_template", "--num_fewshot=1"] * chat,
    ]
    with processes.started(theirs_command, [{}]) as (process,):
        process.ends_with(0)
    theirs = json.loads(next(tmp_path.rglob("results_*.json")).read_text())
    lines = {name: next(tmp_path.rglob(f"samples_{name}_2*")).read_text() for name in NAMES}
    theirs["samples"] = {k: list(map(json.loads, v.splitlines())) for k, v in lines.items()}
    words = [
        *("eval", SMOLLM2, f"sequence_length={length}", f"--tasks={names}", "--json"),
        *(f"--include-path={tasks}", "--log-samples", *["--chat", "--num-fewshot=1"] * chat),
    ]
    for count, mesh in (1, []), (2, ["mesh.fsdp=2"] if chat else []):
        done = processes.trainer(*words, *mesh, processes=count, XLA_FLAGS=None)
        error = assert_same(json.loads(done.stdout), theirs, 1e-3)
        print(f"{count} processes: at most {error:.1e} nats apart, {theirs['results']}")
