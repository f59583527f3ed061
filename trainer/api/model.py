"""`trainer.load`, and the model that it returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from trainer.config import jobfile
from trainer.config.evaluation import Tasks
from trainer.config.schema import validate
from trainer.distributed.placement import Placement
from trainer.errors import ExitProcess, UserError
from trainer.inference.options import REPLY_TOKENS, Sampling
from trainer.io.console import preserving_logging

if TYPE_CHECKING:
    from trainer.inference.session import InferenceSession

AnyPath = str | os.PathLike[str]
Messages = Sequence[Mapping[str, Any]]
EXPORT_DTYPES = ("float32", "bfloat16", "float16")


@preserving_logging()
def load(
    model: AnyPath,
    overrides: jobfile.Changes | None = None,
    *,
    step: int | None = None,
    placement: Placement | None = None,
    exit_process: ExitProcess | None = None,
) -> "Model":
    """Open a run, an export, or a Hugging Face folder or id.

    `step` chooses one of a run's checkpoints; the default is the newest. `overrides` are job keys
    such as `precision` or `mesh.tensor`. The other arguments are those of `train`.
    """
    changes = jobfile.parse_overrides(overrides or ())

    from trainer.inference.session import open_session

    name = os.fspath(model)
    return Model(open_session(name, step, changes, placement or Placement(), exit_process))


class Model:
    """Weights are read and programs are compiled on first use, and kept for later calls.

    With several processes, every process makes the same calls with the same arguments.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self.session = session

    def __repr__(self) -> str:
        return f"<Model {self.session.source.name}: {self.session.job.model.family}>"

    def generate(
        self,
        prompts: str | Iterable[str | Messages],
        *,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        samples: int = 1,
        seed: int = 0,
        chat: bool = False,
        system: str | None = None,
    ) -> list[str]:
        """The text that follows each prompt, with a prompt's `samples` next to each other.

        The options are those of `trainer sample`. A single string counts as one prompt. With
        `chat`, a prompt is a user's message or a list of messages, and the text is the reply.
        """
        from trainer.data.chat.prompts import as_prompt
        from trainer.inference.chat import sample_replies
        from trainer.inference.sampling import sample

        options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k}
        sampling = validate(Sampling, options | {"top_p": top_p, "samples": samples, "seed": seed})
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        given: list[Any] = [as_prompt(prompt, system) if chat else prompt for prompt in prompts]
        if not chat and system is not None:
            raise UserError("system is part of a conversation. Add chat=True.")
        for prompt in prompts:
            if not (chat or isinstance(prompt, str)):
                raise UserError(f"A prompt must be a string, not {prompt!r:.60}, unless chat=True.")
        with self.session.running():
            written = (sample_replies if chat else sample)(self.session, given, sampling)
            return [text for texts in written for text in texts]

    def chat(self, messages: str | Messages, **options: Any) -> str:
        """The assistant's next turn. The options are those of `stream_chat`."""
        return "".join(self.stream_chat(messages, **options))

    def stream_chat(
        self,
        messages: str | Messages,
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        max_tokens: int = REPLY_TOKENS,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Iterator[str]:
        """The assistant's next turn in pieces, as `trainer chat` prints it.

        `messages` is the whole conversation so far, or a user's first message.
        """
        from trainer.data.chat.prompts import as_prompt
        from trainer.inference.chat import Responder

        options = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k}
        sampling = validate(Sampling, options | {"top_p": top_p, "seed": seed})
        conversation = as_prompt(messages, system, tools)
        with self.session.running():
            return Responder.of(self.session).reply(conversation, sampling)

    def log_likelihood(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """For each (context, continuation), the log-probability of the continuation, in nats."""
        from trainer.inference.scoring import log_likelihood

        pairs = list(pairs)
        for pair in pairs:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not (is_pair and all(isinstance(text, str) for text in pair)):
                raise UserError(f"{pair!r:.60} is not a (context, continuation) pair of strings.")
        with self.session.running():
            return log_likelihood(self.session, pairs)

    def evaluate(
        self,
        data: AnyPath | Iterable[AnyPath] = (),
        *,
        part: Literal["validation", "test"] | None = None,
    ) -> dict[str, float]:
        """What `trainer eval --json` prints, for `data` or for the `part` that a run held out."""
        from trainer.inference.evaluation import measure

        paths = [os.fspath(p) for p in ([data] if isinstance(data, str | os.PathLike) else data)]
        if bool(paths) == bool(part) or part not in (None, "validation", "test"):
            raise UserError('Give either data or, for a run, part="validation" or part="test".')
        with self.session.running():
            return measure(self.session, paths, part)

    def evaluate_tasks(
        self,
        tasks: str | Iterable[str],
        *,
        include_path: AnyPath | None = None,
        limit: float | None = None,
        num_fewshot: int | None = None,
        chat: bool | None = None,
        system: str | None = None,
        allow_code: bool | None = None,
        log_samples: bool = False,
    ) -> dict[str, Any]:
        """lm-evaluation-harness's results, as `trainer eval --tasks --json` prints them."""
        from trainer.inference.tasks.loaded import evaluate_tasks

        given = {
            "tasks": [tasks] if isinstance(tasks, str) else list(tasks),
            "include_path": include_path and os.fspath(include_path),
            "limit": limit,
            "num_fewshot": num_fewshot,
        }
        options = validate(
            Tasks, given | {"chat": chat, "system": system, "allow_code": allow_code}
        )
        if not options.tasks:
            raise UserError('Name a task, as in evaluate_tasks(["hellaswag"]).')
        with self.session.running():
            return evaluate_tasks(self.session, options, log_samples)

    def export(
        self,
        output: AnyPath,
        *,
        dtype: str = "float32",
        file_mb: float = 2000,
        overwrite: bool = False,
        public: bool = False,
        adapter: bool = False,
    ) -> str | None:
        """Write a Hugging Face model to a folder, `gs://...` or `hf:OWNER/NAME`.

        The options are those of `trainer export`. Process 0 returns the path or the Hub id.
        """
        from trainer.export.publish import publish

        if dtype not in EXPORT_DTYPES:
            raise UserError(f"dtype={dtype!r} is not one of {', '.join(EXPORT_DTYPES)}.")
        if not file_mb > 0:
            raise UserError(f"file_mb={file_mb} must be above 0.")
        with self.session.running():
            file_bytes = round(file_mb * 1e6)
            where = os.fspath(output)
            return publish(self.session, where, dtype, file_bytes, overwrite, public, adapter)
