"""Stacks whose jobs use chat templates, LoRA, DPO or lm-eval: uploads, checks and rehearsals."""

import json

import pytest

from infra import program
from infra.config.job_checks import resolve_jobs
from infra.config.target import resolve_target
from infra.deploy.uploads import stage
from infra.preflight import tasks
from infra.preflight.checks import preflight
from infra.preflight.queue import preflight_queue
from infra.rehearsal.shrink import shrink
from infra.rehearsal.shrink_queue import shrink_queue
from tests.matrices import sampled
from tests.stacks import PROJECT, job, stack
from tests.stored_runs import stored_run
from trainer import cli as trainer_cli
from trainer.config.job import load_job
from trainer.config.model import ModelConfig
from trainer.data.tokenizers import formats
from trainer.errors import UserError
from trainer.report.preview import preview

BASE, INSTRUCT, OWN = "group/base", "group/instruct", f"gs://{stack().bucket}"
TARGET = resolve_target("v3-8", {"project": PROJECT})
CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 300}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}"
TURNS += "{% if add_generation_prompt %}assistant: {% endif %}"
ASKED = [{"role": "user", "content": "Is the pod up? " * 4}]
TASK = """
task: NAME
dataset_path: json
dataset_kwargs: {data_files: {test: FILE}}
test_split: test
output_type: generate_until
doc_to_text: "{{ question }}"
doc_to_target: answer
metric_list: [{metric: exact_match}]
"""
TUNE = job("chat.jsonl", objective="chat", init_from=INSTRUCT, sequence_length=256)
TUNE |= {"lora": {"rank": 64, "alpha": 16, "targets": ["q_proj"]}}
PREFER = TUNE | {
    "objective": "dpo",
    "init_from": "gs://BUCKET/runs/a",
    "data": {"train": "dpo.jsonl"},
}
SCORE = {"tasks": ["quiz"], "include_path": "tasks"}


@pytest.fixture(autouse=True)
def project(cloud, hub, tmp_path):
    backend = formats.from_bytes("<|endoftext|>")
    backend.add_special_tokens(["<|end|>"])
    for name, own in {BASE: None, INSTRUCT: TURNS.replace("END", "<|end|>")}.items():
        files = {"config.json": json.dumps(CONFIG), "tokenizer.json": backend.to_str()}
        files |= {"model.safetensors": "0"} | ({"chat_template.jinja": own} if own else {})
        hub.publish(name, {file: text.encode() for file, text in files.items()})
    chat = json.dumps({"messages": [*ASKED, {"role": "assistant", "content": "Yes."}]}) + "\n"
    files = {
        "chat.jsonl": chat * 20,
        "bad.jsonl": chat * 2 + chat.replace("assistant", "asistant"),
        "dpo.jsonl": (json.dumps({"prompt": ASKED, "chosen": "Yes.", "rejected": "No."}) + "\n")
        * 9,
        "notes.txt": "words",
        "plain.jinja": TURNS.replace("END", "{{ eos_token }}"),
        "endless.jinja": TURNS,
        "tasks/data/quiz.jsonl": '{"question": "Is it up?", "answer": "Yes."}\n',
        "tasks/remote.yaml": TASK.replace("NAME", "remote").replace("json\n", "a/b\n"),
        "tasks/unsafe.yaml": TASK.replace("NAME", "unsafe") + "unsafe_code: true",
        "tasks/both.yaml": "group: both\ntask: [quiz, remote]",
    }
    data = {"quiz": "data/quiz.jsonl", "beside": "notes.txt", "absolute": f"{tmp_path}/notes.txt"}
    for name, file in data.items():
        files[f"tasks/{name}.yaml"] = TASK.replace("NAME", name).replace("FILE", file)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    cloud.storage.create_bucket(stack().bucket, "europe-west4")


def staged(folder, *jobs):
    """The jobs are called a, b, c and so on."""
    entries = [{"name": name} | entry for name, entry in zip("abcdefgh", jobs, strict=False)]
    return program.staged_stack("v3-8", {"project": PROJECT, "jobs": entries}, folder)[0]


def tune(train="chat.jsonl", template=None, **keys):
    return {"train": TUNE | {"data": {"train": train, "chat_template": template}} | keys}


def test_a_whole_queue_passes_and_the_trainer_finds_its_files_and_knows_its_flags(tmp_path):
    scoring = SCORE | {"chat": True, "allow_code": False, "limit": 5, "log_samples": True}
    borrowed = {"overrides": {"data": {"chat_template": "plain.jinja"}}}
    queue = staged(
        tmp_path,
        tune(init_from=BASE, template="plain.jinja", eval=SCORE),
        {"prepare": {"input": "dpo.jsonl", "tokenizer": BASE, "chat_template": "plain.jinja"}},
        {"train": PREFER | {"data": {"train": "gs://BUCKET/data/b"}}},
        {"eval": scoring | borrowed | {"model": BASE}},
        {"after": "c", "sample": {"input": "chat.jsonl", "chat": True, "system": "--x y"}},
        {"after": "c", "export": {"adapter": True}},
        {"prepare": {"input": "chat.jsonl", "tokenizer": BASE, "chat_template": INSTRUCT}},
    )
    found = preflight_queue(queue)
    assert found.warnings == ()
    assert {d.copy.repository: d.copy.has_weights for d in found.downloads} == {
        BASE: True,
        INSTRUCT: False,
    }
    a, b, c, d, e, f = (
        each.config
        or trainer_cli.main.commands[each.kind].make_context("", each.arguments[1:]).params
        for each in queue.queued[:6]
    )
    uploaded = {f"{OWN}/{name}": file for name, file in queue.uploads.items()}
    template, folder = a["data"]["chat_template"], a["eval"]["include_path"]
    assert uploaded[template] == tmp_path / "plain.jinja"
    assert uploaded[f"{folder}/data/quiz.jsonl"] == tmp_path / "tasks/data/quiz.jsonl"
    assert (b["chat_template"], d["overrides"]) == (template, (f"data.chat_template={template}",))
    assert (d["include_path"], d["tasks"], d["chat"]) == (folder, ("quiz",), True)
    assert (e["chat"], e["system"], f["adapter"]) == (True, "--x y", True)
    assert c["init_from"] == f"{OWN}/runs/a" and set(queue.queued[2].after) == {"a", "b"}


PREPARED = {"prepare": {"input": "chat.jsonl", "tokenizer": INSTRUCT}}
ADAPTER = {"after": "a", "export": {"adapter": True}}


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        ([tune(init_from=BASE)], "group/base has no chat template.*data.chat_template"),
        ([tune(template="none.jinja")], "no file at .*none.jinja"),
        ([tune(template=BASE)], "group/base holds no chat template"),
        ([tune(template="endless.jinja")], "could not learn to stop"),
        ([tune("bad.jsonl")], r"bad.jsonl, line 3: .*Did you mean assistant"),
        ([tune(sequence_length=16)], "No answer in .*chat.jsonl fits"),
        ([tune(), {"train": PREFER | {"data": {"train": "chat.jsonl"}}}], 'b: .*no "chosen"'),
        ([tune(), {"train": PREFER | {"lora": {"rank": 2, "targets": "c_attn"}}}], "of a llama"),
        ([tune(), {"after": "a", "eval": {"data": "bad.jsonl"}}], "bad.jsonl, line 3"),
        ([{"prepare": {"input": "bad.jsonl", "tokenizer": INSTRUCT}}], "line 3"),
        ([{"prepare": {"input": "chat.jsonl", "tokenizer": BASE}}], "prepare.chat_template"),
        (
            [PREPARED, tune("gs://BUCKET/data/a", "plain.jinja")],
            "data/a was made with another chat",
        ),
        ([PREPARED, tune("gs://BUCKET/data/a", objective="dpo")], "data/a holds conversations"),
        (
            [{"prepare": {"input": "notes.txt", "tokenizer": BASE}}, tune("gs://BUCKET/data/a")],
            "neither conversations nor",
        ),
        ([{"sample": {"model": BASE, "prompt": "a", "chat": True}}], "no chat template"),
        ([{"sample": {"model": INSTRUCT, "input": "bad.jsonl", "chat": True}}], "line 3"),
        ([{"sample": {"model": INSTRUCT, "prompt": "a", "system": "b"}}], "sample.chat: true"),
        (
            [
                {"train": job(init_from=BASE)},
                {"after": "a", "export": {}},
                {"eval": SCORE | {"model": "gs://BUCKET/exports/b", "chat": True}},
            ],
            "exports/b has no chat template",
        ),
        ([{"train": job()}, ADAPTER], "a is not a run with lora.rank"),
        ([{"train": job(lora={"rank": 2})}, ADAPTER], "adapts random weights"),
        ([{"export": {"model": BASE, "adapter": True}}], "no adapter"),
        ([tune(), ADAPTER, tune(init_from="gs://BUCKET/exports/b")], "only an adapter"),
        ([{"eval": {"model": BASE, "part": "test", "limit": 3}}], "applies to eval.tasks"),
        ([tune(eval=SCORE | {"include_path": "taks"})], "no file at .*taks"),
        ([tune(eval=SCORE | {"tasks": "unsafe"})], "allow_code"),
        ([tune(eval=SCORE | {"tasks": "absolute"})], "which the pod will not have"),
        ([tune(eval=SCORE | {"tasks": "beside"})], "(?s)notes.txt.*The pod gets only"),
        pytest.param(
            [{"eval": SCORE | {"model": BASE, "tasks": "quizz"}}],
            "no task quizz. Did you mean quiz",
            marks=pytest.mark.exhaustive,  # it indexes all of lm-eval's own
        ),
    ],
)
def test_a_mistake_is_refused_before_the_pod(tmp_path, monkeypatch, jobs, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        preflight_queue(staged(tmp_path, *jobs))


def test_a_run_in_the_bucket_must_have_an_adapter_to_export_one(tmp_path):
    for name, keys in {"full": {}, "lora": {"lora": {"rank": 2}, "init_from": BASE}}.items():
        stored_run(f"{OWN}/{name}", load_job(job(**keys)).to_dict(), steps=[2])
    preflight_queue(staged(tmp_path, {"export": {"model": f"{OWN}/lora", "adapter": True}}))
    with pytest.raises(UserError, match="full is not a run with lora"):
        preflight_queue(staged(tmp_path, {"export": {"model": f"{OWN}/full", "adapter": True}}))


def test_a_stacks_only_job_is_checked_too_and_warns_of_what_is_cut(tmp_path, monkeypatch):
    def check(**settings):
        return preflight(*stage(stack(root=tmp_path, **settings)))

    with pytest.raises(UserError, match="line 3"):
        check(job=tune("bad.jsonl")["train"])
    with pytest.raises(UserError, match="no chat template"):
        check(sample={"model": BASE, "prompt": "a", "chat": True})
    monkeypatch.setattr(tasks, "can_check", lambda: False)
    unchecked, cut = check(job=TUNE | {"sequence_length": 80, "eval": SCORE}).warnings
    assert "`lm-eval` extra" in unchecked and "truncates 20" in cut


def test_a_rehearsal_keeps_whole_conversations_the_chain_of_runs_and_the_local_tasks(tmp_path):
    real = [
        tune(eval=SCORE | {"tasks": "remote", "tasks_every": 5}),
        {"train": PREFER},
        {"after": "b", "eval": SCORE | {"tasks": "quiz,both", "chat": True}},
        {"after": "b", "eval": SCORE | {"tasks": "remote"}},
        {"after": "b", "export": {"adapter": True}},
        tune(template="plain.jinja"),
        {"after": "f", "export": {"adapter": True}},
    ]
    entries = [{"name": name} | entry for name, entry in zip("abcdefg", real, strict=True)]
    jobs = resolve_jobs(TARGET, entries, tmp_path)
    small, notes = shrink_queue(jobs, [], tmp_path, in_containers=False)
    assert preflight_queue(staged(tmp_path, *small)).warnings == ()
    a, b, c, e, base, f, _ = small
    first = load_job(a["train"])
    [corpus] = preview(first, 0, None)["corpora"]
    assert corpus["counts"]["documents"] == 20 and first.sequence_length == 96
    assert (first.lora.rank, first.lora.scale, first.eval.tasks) == (8, 0.25, None)
    assert b["train"]["init_from"].endswith("/runs/a") and e["export"]["adapter"]
    assert (c["eval"]["tasks"], c["eval"]["limit"]) == (["quiz"], 4)
    assert f["train"]["data"]["chat_template"] == str(tmp_path / "plain.jinja")
    assert f["train"]["init_from"].endswith(base["name"]) and "lora" not in base["train"]
    for said in ("plain chat template", "leaves out both", "d is left out"):
        assert said in " ".join(notes)


def test_a_rehearsal_of_prepared_data_keeps_the_tokenizer_that_init_from_brings(tmp_path):
    entries = [{"name": "a"} | PREPARED, {"name": "b"} | tune("gs://BUCKET/data/a")]
    jobs = resolve_jobs(TARGET, entries, tmp_path)
    small, _ = shrink_queue(jobs, [], tmp_path, in_containers=False)
    assert small[1]["train"]["tokenizer"] == INSTRUCT
    assert preflight_queue(staged(tmp_path, *small)).warnings == ()


@pytest.mark.parametrize(
    ("base", "family"),
    sampled([("tiny", "llama"), ("llama-8b", "gpt2"), ("qwen3-8b", "mixtral")], ("tiny", "llama")),
)
def test_a_rehearsals_override_may_name_another_family(tmp_path, base, family):
    real = stack("v6e-64", job={"base": base, "batch_per_device": 1, "data.train": "synthetic"})
    small, _ = shrink(real, [f"model.family={family}"], tmp_path)
    sizes = small.model.model_dump(include={"layers", "width", "heads"})
    assert small.model == ModelConfig(family=family, **sizes) and small.model.layers == 1
