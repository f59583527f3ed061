"""The manual agrees with the code. `python -m tests.test_docs` rewrites the table of job keys."""

import json
import re
import shlex
import typing

import click
import pytest
import yaml

from infra import cli as meshpod_cli
from infra.config.job_settings import JobSettings
from infra.config.project import NAME, bare_keys
from infra.config.target import resolve_target
from tests.manual import PAGES, ROOT, blocks
from trainer import cli as trainer_cli
from trainer.config import jobfile
from trainer.config.job import Job, load_job
from trainer.config.schema import dotted_keys

JOB_KEYS = ROOT / "docs/job-keys.md"
TABLE_HEAD = "| Key | Default | Meaning |\n|---|---|---|\n"
FEATURES = (
    *("data parallel", "tensor parallel", "pipeline parallel", "sequence parallel", "FSDP"),
    *("ZeRO-1", "multislice", "gradient accumulation", "activation checkpointing"),
    *("mixed precision", "loss scaling", "flash attention", "RoPE", "GQA", "KV cache", "prefill"),
    *("sequence packing", "fine-tuning", "MFU", "spot", "preemption"),
)


def job_keys_table():
    rows = []
    for key, field in dotted_keys(Job).items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        words = [w for k in kinds if typing.get_origin(k) is typing.Literal for w in k.__args__]
        choices = f" One of {', '.join(f'`{word}`' for word in words)}." if words else ""
        unset = field.is_required() or field.default in (None, ())
        default = "" if unset else f"`{json.dumps(field.default).strip(chr(34))}`"
        rows.append(f"| `{key}` | {default} | {field.description}{choices} |\n")
    return TABLE_HEAD + "".join(rows)


def test_every_job_key_is_described():
    assert all(field.description for field in dotted_keys(Job).values())
    assert JOB_KEYS.read_text().endswith(job_keys_table())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_and_links_exist(page):
    text = page.read_text()
    sections = "model|mesh|optimizer|data|checkpoint|eval|profile|tracking"
    named = set(re.findall(rf"(?<![\w/.-])(?:{sections})\.[a-z_.]*[a-z0-9](?=[`=])", text))
    known = {*dotted_keys(Job), *(key.rpartition(".")[0] for key in dotted_keys(Job))}
    known |= set(dotted_keys(JobSettings))  # a queue's `eval` section
    named = {key for key in named if not key.startswith("model.options.")}
    assert {key for key in named - known if not key.endswith(("safetensors", "json"))} == set()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_jobs_are_accepted(page, monkeypatch, tmp_path):
    """The guides are also run, in test_guides.py."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    groups = {"trainer": trainer_cli.main, "meshpod": meshpod_cli.main}
    for language, file, text in blocks(page):
        if language == "yaml":
            if file:  # a later job may name it as its base
                (tmp_path / file).parent.mkdir(exist_ok=True)
                (tmp_path / file).write_text(text)
            values = yaml.safe_load(text)
            if "config" in values:
                stack = file.rpartition("Pulumi.")[2].removesuffix(".yaml")
                values = resolve_target(
                    stack, bare_keys(values["config"], NAME) | {"project": "example"}
                ).settings.job
            if isinstance(values, dict) and "base" in values:
                load_job(values)
        for line in re.findall(
            r"^(?:srun )?((?:trainer|meshpod) .*)", text.replace("\\\n", ""), re.M
        ):
            program, name, *words = shlex.split(line, comments=True)
            command = groups[program].get_command(click.Context(groups[program]), name)
            given = command.make_context(name, words).params
            if given.get("job") in jobfile.recipes():
                load_job(given["job"], given["overrides"])


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_headings_and_source_files_that_a_page_names_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", prose(page))
    missing = [
        f"{file}#{anchor}"
        for file, anchor in links
        if anchor not in anchors(page.parent / file if file else page)
    ]
    folders = "trainer|infra|tests|benchmarks|images|examples"
    paths = re.findall(rf"[` ]((?:{folders})/[\w./-]*[\w/])", prose(page))
    assert missing + [path for path in paths if not (ROOT / path).exists()] == []


def test_a_search_for_a_feature_by_its_usual_name_finds_it():
    manual = " ".join(" ".join(prose(page).split()) for page in PAGES[1:]).lower()
    assert [name for name in FEATURES if not re.search(rf"\b{name.lower()}\b", manual)] == []


if __name__ == "__main__":
    JOB_KEYS.write_text(JOB_KEYS.read_text().partition(TABLE_HEAD)[0] + job_keys_table())
