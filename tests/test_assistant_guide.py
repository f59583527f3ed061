"""docs/guides/assistant.md, with a tiny model in a folder that is named like SmolLM2's id."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import transformers
from click.testing import CliRunner

from infra import cli as meshpod_cli
from infra.setup.files import write_project
from tests.infra.rehearsal.rig import require_pulumi
from tests.manual import ROOT, blocks
from tests.processes import DEADLINE, started
from tests.references import saved, small_model
from trainer import cli

SHORT = {"sequence_length: 72": "sequence_length: 288", "steps: 24": "steps: 2"}  # of bytes
SHORT |= {"steps: 16": "steps: 2", "--chat\n": "--chat --limit 2\n"}
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """The guide's own, each with its standard input, once its files are written."""
    monkeypatch.chdir(tmp_path)
    saved(small_model("llama", num_hidden_layers=1), tmp_path / "HuggingFaceTB/SmolLM2-135M")
    write_project(tmp_path, "v6e-4", {})
    found = []
    for _, file, text in blocks(ROOT / "docs/guides/assistant.md"):
        for old, new in SHORT.items():
            text = text.replace(old, new)
        if file:
            (tmp_path / file).write_text(text)
        elif text.startswith("python"):
            variables = os.environ | {"PATH": PATH}
            subprocess.run(["bash", "-ec", text], env=variables, check=True, timeout=DEADLINE)
        else:
            for line in re.sub(r"\\\n|(?<=\|)\n", "", text).splitlines():
                given, _, command = line.rpartition("|")
                found.append((shlex.split(command), " ".join(shlex.split(given)[1:])))
    script = (ROOT / "examples/assistant_data.py").read_text()
    assert (tmp_path / "assistant_data.py").read_text() == script
    return found


def test_the_trainers_commands_run_and_the_queue_plans(commands, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(jax, "devices", lambda *_, first=jax.devices()[:1]: first)  # noqa: B008
    printed = {}
    for (program, *words), given in commands:
        if words[0] not in ("init", "rehearse"):
            main = {"trainer": cli.main, "meshpod": meshpod_cli.main}[program]
            result = CliRunner().invoke(main, words, input=given, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            printed[words[0]] = result.stdout
    assert "unanswerable" in printed["eval"] and printed["chat"].strip()
    assert "score-1" in printed["plan"] and "PROBLEM" not in printed["plan"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exports/assistant")
    assert "assistant:" in tokenizer.chat_template
    assert json.loads((tmp_path / "exports/chat-adapter/adapter_config.json").read_text())["r"] == 8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_queue_rehearses(commands, tmp_path):
    require_pulumi()
    script = f"cd {shlex.quote(str(tmp_path))} && {shlex.join(commands[-1][0])} steps=2"
    with started(["bash", "-c", script], [{"PATH": PATH}]) as (shell,):
        assert "7 finished" in shell.ends_with(0, deadline=1500).stdout
    bucket = tmp_path / "rehearsals/v6e-4/bucket"
    scores = json.loads((bucket / "evals/score-1.json").read_text())["results"]
    assert set(scores) == {"answerable", "unanswerable"}
    assert (bucket / "exports/chat-adapter/adapter_model.safetensors").exists()
