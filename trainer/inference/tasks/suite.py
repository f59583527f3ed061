"""lm-eval's side of an evaluation: the tasks' requests, and the scores of the answers to them."""

import contextlib
import functools
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import handle_non_serializable

from trainer.config.evaluation import Tasks
from trainer.config.schema import validate
from trainer.data.chat.template import ChatTemplate, Conversation, TemplateRefusal
from trainer.errors import UserError
from trainer.inference.options import Sampling
from trainer.inference.tasks import loading
from trainer.io.console import warn

KINDS = ("loglikelihood", "loglikelihood_rolling", "generate_until")


class Suite:
    """Its requests are built once, so that a bad example is found before any work is done."""

    def __init__(self, options: Tasks, template: ChatTemplate | None) -> None:
        self._options, self._template = options, template
        self._scratch = tempfile.TemporaryDirectory(prefix="meshpod-tasks-")
        with _as_lm_eval_runs(options):
            folder = loading.local_folder(options.include_path, self._scratch.name)
            self._loaded = loading.load(options, folder)
            self._tasks = self._loaded["tasks"]
            for name, task in self._tasks.items():
                with loading.explained(f"build the prompts of the task {name}"):
                    self._build(name, task)

    def requests(self) -> dict[str, list[Any]]:
        """By kind, in the order in which lm-eval asks: the task's name, then the arguments."""
        found: dict[str, list[Any]] = {kind: [] for kind in KINDS}
        for name, task in self._tasks.items():
            for instance in task.instances:
                arguments = instance.args
                with loading.explained(f"use the task {name}"):
                    if instance.request_type == "generate_until":
                        arguments = arguments[0], _generation(name, arguments[1])
                    if not isinstance(arguments[0], str):
                        raise TypeError(f"example {instance.doc_id} gives {arguments[0]!r:.60}")
                found[instance.request_type] += [[name, *arguments]] * instance.repeats
        return found

    def score(
        self,
        answers: dict[str, list[Any]],
        bootstrap_iters: int,
        log_samples: bool,
        between_examples: Callable[[], None],
    ) -> dict[str, Any]:
        """lm-eval's results, as JSON. `answers` are in the order of `requests`."""

        def scored(process_results: Any, *arguments: Any) -> Any:
            between_examples()
            return process_results(*arguments)

        with contextlib.ExitStack() as restore, _as_lm_eval_runs(self._options):
            for task in self._tasks.values():
                restore.callback(vars(task).pop, "process_results")
                task.process_results = functools.partial(scored, task.process_results)
                for instance in task.instances:
                    instance.resps, instance.filtered_resps = [], {}
            with loading.explained(f"compute the scores of {', '.join(self._options.tasks or ())}"):
                results = lm_eval.evaluate(
                    _Answers(answers),
                    self._loaded,
                    limit=self._options.limit,
                    bootstrap_iters=bootstrap_iters,
                    log_samples=log_samples,
                    confirm_run_unsafe_code=bool(self._options.allow_code),
                )
        results["config"] = self._options.model_dump(include=set(Tasks.model_fields))
        results["lm_eval_version"] = lm_eval.__version__
        text = json.dumps(results, default=handle_non_serializable)
        return json.loads(text, parse_constant=lambda name: None)  # JSON has no NaN

    def _build(self, name: str, task: Any) -> None:
        options = self._options
        if getattr(task, "UNSAFE_CODE", False):
            loading.require_allowed(name, options.allow_code)
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"The task {name} has images or audio, and the model reads only text.")
        own = task.get_config("num_fewshot")  # a task that states 0 has no use for examples
        shots = own if options.num_fewshot is None or own == 0 else options.num_fewshot
        task.set_config(key="num_fewshot", value=shots or 0)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        task.build_all_requests(
            limit=get_sample_size(task, options.limit),
            system_instruction=options.system,
            apply_chat_template=bool(self._template),
            fewshot_as_multiturn=bool(self._template),
            chat_template=self._template and self._render,
        )
        task.build_all_requests = lambda **_: None  # `evaluate` would build them again

    def _render(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the last message is the start of the answer."""
        assert self._template
        variables = {"continue_final_message": not add_generation_prompt}
        try:
            conversation = Conversation(messages, variables=variables)
            return self._template.render(conversation, add_generation_prompt)
        except TemplateRefusal:
            others = [message for message in messages if message["role"] != "system"]
            if others == messages:
                raise
        warn("Warning: the chat template takes no system prompt, so the tasks go without theirs.")
        return self._render(others, add_generation_prompt)


class _Answers(LM):
    """The model as lm-eval sees it. The devices have answered its requests already."""

    def __init__(self, answers: dict[str, list[Any]]) -> None:
        super().__init__()
        self._answers = answers

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._answers["loglikelihood"]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._answers["loglikelihood_rolling"]

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._answers["generate_until"]


def _generation(task: str, given: dict[str, Any]) -> dict[str, Any]:
    """A task's `generation_kwargs`, as stop strings and the options of `Sampling`."""
    keys: dict[str, Any] = dict(normalize_gen_kwargs(given, DEFAULT_MAX_GEN_TOKS))
    stops = [str(stop) for stop in keys.pop("until") if stop is not None]
    sampling = {"max_tokens": keys.pop("max_gen_toks"), "temperature": 0.0}
    random = {key: keys.pop(key) for key in ("temperature", "top_k", "top_p") if key in keys}
    if keys.pop("do_sample"):
        sampling |= {"temperature": 1.0, "seed": DEFAULT_OTHER_SEED} | random
    neutral = ("num_beams", "repetition_penalty")
    if ignored := [key for key, value in keys.items() if not (key in neutral and value == 1)]:
        warn(f"Warning: the task {task} sets {', '.join(ignored)}, which generation ignores.")
    return {"stops": stops, "sampling": validate(Sampling, sampling).model_dump()}


@contextlib.contextmanager
def _as_lm_eval_runs(options: Tasks) -> Iterator[None]:
    """With the seeds of its command, and with stdout left to our results."""
    variables = {"DISABLE_MULTIPROC": "1"}  # it would fork a process that holds the devices
    if options.allow_code:
        variables["HF_ALLOW_CODE_EVAL"] = "1"
    with contextlib.ExitStack() as restore, contextlib.redirect_stdout(sys.stderr):
        for name in variables.keys() - os.environ.keys():
            os.environ[name] = variables[name]
            restore.callback(os.environ.pop, name)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield
