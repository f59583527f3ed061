"""`trainer eval`: a model's loss over every example of a data set."""

import itertools
import math
import tempfile
from collections.abc import Sequence

from trainer.errors import UserError
from trainer.hf.source import Checkpoint
from trainer.inference.session import InferenceSession
from trainer.io.console import table
from trainer.runs.metrics import CORPUS_LOSS, corpus_losses
from trainer.training import feed
from trainer.training.validation import evaluate

_TOKENS_PER_DEVICE = 4096


def measure(
    session: InferenceSession, paths: Sequence[str], part: str | None = None
) -> dict[str, float]:
    """On `paths`, or on the `part` that a run held out."""
    with tempfile.TemporaryDirectory(prefix="meshpod-eval-") as scratch:
        examples = _held_out(session, part) if part else _examples(session, paths, scratch)
        devices, tokens = session.accelerator.devices, session.job.tokens_per_sequence
        per_device = min(_TOKENS_PER_DEVICE // tokens, len(examples) // devices)
        program = session.program({"batch": devices * max(per_device, 1)}, session.as_trained())
        weights = session.weights_with_reference(program)
        session.watchdog.expect("compilation")
        step = session.cached(("eval", program), lambda: program.compile(program.lower_eval_step()))
        batch, done = program.layout.batch, itertools.count(1)
        batches = sum(math.ceil(len(sample.examples) / batch) for sample in examples.samples(batch))

        def on_batch() -> None:
            session.watchdog.expect("a batch")
            session.say_periodically(f"batch {next(done)}/{batches}")

        session.cluster.gather("compiled")
        result = evaluate(program, step, weights, examples, on_batch=on_batch)
        return result | {"rows": len(examples)}


def render(result: dict[str, float]) -> str:
    overall = {key: round(n, 4) for key, n in result.items() if not key.startswith(CORPUS_LOSS)}
    each = [f"loss of {name}  {loss:.4f}" for name, loss in corpus_losses(result)]
    return "\n".join([table(overall), *each])


def _examples(session: InferenceSession, paths: Sequence[str], scratch: str) -> feed.HeldOut:
    job, tokenizer = session.job, session.tokenizer
    if session.changes.get("data.cache"):
        session.cluster.from_leader("data", lambda: feed.prepare_data(job, tokenizer, paths))
    else:  # hosts share no disk, and only the lease holder may write to a run's folder
        job = job.replace({"data.cache": scratch})
        feed.prepare_data(job, tokenizer, paths)
    return feed.open_evaluation(job, tokenizer, paths)


def _held_out(session: InferenceSession, part: str) -> feed.HeldOut:
    source = session.source
    if not isinstance(source, Checkpoint):
        raise UserError(f"{source.name} is not a run, so it held nothing out. Use --data PATH.")
    job = session.job.replace({"output": str(source.run.folder)})
    session.cluster.from_leader("data", lambda: feed.prepare_data(job, session.tokenizer))
    examples = getattr(feed.open_data(job, session.tokenizer), part)
    if examples is None:
        raise UserError(f"The run {source.run.folder} has no {part} data. Use --data PATH.")
    return examples
