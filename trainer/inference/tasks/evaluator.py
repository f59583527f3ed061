"""Runs tasks on every process: the leader has the suite, and all of them answer its requests."""

import base64
import contextlib
import importlib.util
import itertools
import json
import math
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import click

from trainer.config.evaluation import Tasks
from trainer.config.job import Job
from trainer.data.chat.template import ChatTemplate
from trainer.data.tokenizers import Tokenizer
from trainer.distributed.cluster import Cluster
from trainer.errors import UserError
from trainer.inference.completion import Completer, Completion
from trainer.inference.options import Sampling
from trainer.inference.prompts import Pair, Prompts
from trainer.inference.runner import Progress, Runner, require_decoder
from trainer.inference.scoring import Scorer
from trainer.models.architecture import Weights

_SECONDS_BETWEEN_CHECKS = 1
_MESSAGE_CHARACTERS = 1 << 20


class ScoringFailed(UserError):
    """A task could not score the answers. Every process raises it."""


class _Passing(BaseException):
    """Carries what `progress` raised through lm-eval, where it would pass for a task's error."""


class Evaluator:
    """Every process makes the same calls: first `compile`, then `evaluate` any number of times."""

    def __init__(
        self, options: Tasks, job: Job, tokenizer: Tokenizer, longest: int, cluster: Cluster
    ) -> None:
        """Loads and tokenizes the tasks. It needs neither weights nor devices."""
        require_decoder(job.model.spec.kind)
        if not importlib.util.find_spec("lm_eval"):
            raise UserError("Tasks need lm-evaluation-harness: pip install 'meshpod[lm-eval]'.")
        self._cluster, template = cluster, ChatTemplate(tokenizer) if options.chat else None
        if cluster.is_leader:
            from trainer.inference.tasks.suite import Suite

            self._suite = Suite(options, template)
        requests = _from_leader(cluster, lambda: self._suite.requests())
        prompts = Prompts(job, tokenizer, longest, template)
        self._pairs: list[Pair] = []
        self._windows: list[list[Pair]] = []
        self._completions: list[tuple[Sampling, Completion]] = []
        for task, pairs in _by_task(requests["loglikelihood"]):
            with _naming(task):
                self._pairs += prompts.pairs(pairs)
        for task, texts in _by_task(requests["loglikelihood_rolling"]):
            with _naming(task):
                self._windows += prompts.windows([text for (text,) in texts])
        for task, asked in _by_task(requests["generate_until"]):
            with _naming(task):
                encoded = prompts.prompts([text for text, _ in asked])
                for ids, (_, keys) in zip(encoded, asked, strict=True):
                    sampling = Sampling(**keys["sampling"])
                    room = prompts.room(sampling.max_tokens)
                    self._completions.append((sampling, Completion(ids[-room:], keys["stops"])))

    def compile(self, runner: Runner) -> None:
        self._scorer = Scorer(runner, [*self._pairs, *itertools.chain(*self._windows)])
        groups: dict[Sampling, list[Completion]] = {}
        for sampling, request in self._completions:
            groups.setdefault(sampling, []).append(request)
        self._completers = {key: Completer(runner, group, key) for key, group in groups.items()}

    def evaluate(
        self,
        weights: Weights,
        end_ids: Collection[int],
        progress: Progress,
        bootstrap_iters: int = 0,
        log_samples: bool = False,
    ) -> dict[str, Any]:
        """lm-eval's results. Without `bootstrap_iters`, they have no standard errors."""
        scores = iter(self._scorer(weights, progress))
        texts = {k: iter(run(weights, end_ids, progress)) for k, run in self._completers.items()}
        answers: dict[str, list[Any]] = {
            "loglikelihood": [next(scores) for _ in self._pairs],
            "loglikelihood_rolling": [
                math.fsum(next(scores)[0] for _ in windows) for windows in self._windows
            ],
            "generate_until": [next(texts[sampling]) for sampling, _ in self._completions],
        }
        outcome = self._on_leader(
            lambda between: self._suite.score(answers, bootstrap_iters, log_samples, between),
            lambda: progress("computing the scores"),
        )
        if isinstance(outcome, str):
            raise ScoringFailed(outcome)
        return outcome

    def _on_leader(
        self, work: Callable[[Callable[[], None]], Any], check: Callable[[], None]
    ) -> Any:
        """The result of `work`, or its error's text. Meanwhile all call `check` together, often."""
        cluster, checked, outcome = self._cluster, -math.inf, None

        def now_and_then() -> None:
            nonlocal checked
            if time.monotonic() - checked > _SECONDS_BETWEEN_CHECKS:
                try:
                    cluster.gather("scoring", "working")
                    check()
                except Exception as error:
                    raise _Passing(error) from None
                checked = time.monotonic()

        if cluster.is_leader:
            try:
                outcome = work(now_and_then)
            except click.ClickException as error:
                outcome = error.message
            except _Passing as passing:
                raise passing.args[0] from None
        while cluster.gather("scoring")[0] == "working":
            check()
        return _from_leader(cluster, lambda: outcome)


def _by_task(requests: list[list[Any]]) -> Iterator[tuple[str, list[Any]]]:
    for task, own in itertools.groupby(requests, lambda request: request[0]):
        yield task, [request[1:] for request in own]


@contextlib.contextmanager
def _naming(task: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the task {task}: {error.message}") from None


def _from_leader(cluster: Cluster, work: Callable[[], Any]) -> Any:
    """As `Cluster.from_leader`, for the hundreds of megabytes that few-shot prompts can take."""
    if cluster.count == 1:
        return work()
    text = ""
    if cluster.is_leader:
        text = base64.b64encode(zlib.compress(json.dumps(work()).encode())).decode()
    starts = range(0, cluster.gather("tasks", len(text))[0], _MESSAGE_CHARACTERS)
    parts = [cluster.gather("tasks", text[at : at + _MESSAGE_CHARACTERS])[0] for at in starts]
    return json.loads(zlib.decompress(base64.b64decode("".join(parts))))
