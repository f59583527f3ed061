"""What a small job needs for conversations and for lm-eval's tasks."""

import contextlib
import io
import math
from pathlib import Path
from typing import Any

from infra.preflight import tasks
from infra.preflight.post_training import CHAT_OBJECTIVES
from trainer.config.evaluation import Tasks
from trainer.config.job import Job
from trainer.data.chat.loading import use_chat_template
from trainer.data.chat.template import ChatTemplate
from trainer.data.tokenizers import load_tokenizer
from trainer.io import files
from trainer.report.preview import preview

PLAIN_TEMPLATE = "A plain chat template stands in. `trainer preview` shows the real one."

_POSITIONS = 2048  # a task may generate hundreds of tokens, which are bytes here
_PREPARED_LENGTH = 512
_EXAMPLES = 4  # of each task
_MEASURED = 32  # conversations
# It takes every role and tool call, and ends a turn with a token that `bytes` has.
_TEMPLATE = (
    "{% if tools %}{{ tools | length }} tools\n{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def needs_assistant(train: Job | None, section: Any = None) -> bool:
    """Whether a job, by its training or by its section, uses a chat template or tasks."""
    if train and (train.objective in CHAT_OBJECTIVES or train.eval.tasks):
        return True
    return bool(getattr(section, "chat", None) or getattr(section, "tasks", None))


def as_assistant(small: Job, real: Job, folder: Path) -> tuple[Job, list[str]]:
    """With a template that suits its tokenizer, and sequences that hold a conversation."""
    notes, template = [], small.data.chat_template
    is_prepared = any(_is_prepared(path) for path in small.data.paths())
    if small.tokenizer == "bytes" and not is_prepared and not _suits_bytes(template):
        (folder / "plain.jinja").write_text(_TEMPLATE)
        small = small.replace({"data.chat_template": str(folder / "plain.jinja")})
        if small.objective in CHAT_OBJECTIVES and small.data.paths():
            notes.append(PLAIN_TEMPLATE)
    length = small.sequence_length
    if small.objective in CHAT_OBJECTIVES and small.data.paths():
        needed = min(real.sequence_length, _PREPARED_LENGTH) if is_prepared else _measured(small)
        length *= math.ceil(needed / length)
    positions = max(length, _POSITIONS) if small.model.spec.kind == "decoder" else None
    return small.replace({"sequence_length": length, "model.max_positions": positions}), notes


def shrink_tasks(options: Tasks) -> tuple[dict[str, Any], list[str]]:
    """The changes that keep a few examples of the tasks whose data is at hand, and notes."""
    if not options.tasks:
        return {}, []
    kept = tasks.self_contained(options)
    gone = [name for name in options.tasks if name not in kept and not {*name} & {*"*?["}]
    note = f"A rehearsal downloads no data set, so it leaves out {', '.join(gone)}."
    if not tasks.can_check():
        note = f"The rehearsal leaves out {', '.join(gone)}. {tasks.INSTALL} to run local tasks."
    notes = [note] * bool(gone)
    if not kept:
        return dict.fromkeys(options.model_fields_set - {"every", "batches"}), notes
    return {"tasks": kept, "limit": _EXAMPLES}, notes


def _is_prepared(path: str) -> bool:
    """A path in a bucket is one that an earlier job writes."""
    return "://" in path or bool(files.locate(path).prefixes)


def _suits_bytes(template: str | None) -> bool:
    if not (template and "://" not in template and files.stat(template)):
        return False
    return bool(ChatTemplate(use_chat_template(load_tokenizer("bytes"), template)).end_ids)


def _measured(small: Job) -> int:
    """The median length of the first examples, with both answers of a pair."""
    job = small.replace({"sequence_length": _POSITIONS, "data.validation": None})
    with contextlib.redirect_stderr(io.StringIO()):
        corpora = preview(job, _MEASURED, _MEASURED)["corpora"]
    sizes = sorted(len(example["ids"]) for corpus in corpora for example in corpus["examples"])
    median = sizes[len(sizes) // 2] if sizes else _POSITIONS
    return min(median * (2 if small.objective == "dpo" else 1), _POSITIONS)
