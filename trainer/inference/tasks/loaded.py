"""`trainer eval --tasks`: tasks on a loaded model."""

from typing import Any

from trainer.config.evaluation import Tasks
from trainer.inference.runner import session_runner
from trainer.inference.sampling import end_ids
from trainer.inference.session import InferenceSession
from trainer.inference.tasks.evaluator import Evaluator

# For the standard errors that have no formula. lm-eval's 100,000 would idle a pod for minutes.
_BOOTSTRAP_ITERS = 1000


def evaluate_tasks(session: InferenceSession, options: Tasks, log_samples: bool) -> dict[str, Any]:
    runner, weights, progress = session_runner(session)
    evaluator = Evaluator(options, session.job, session.tokenizer, runner.longest, session.cluster)
    evaluator.compile(runner)
    results = evaluator.evaluate(
        weights(), end_ids(session), progress, _BOOTSTRAP_ITERS, log_samples
    )
    results["config"] |= {"model": str(session.source), "max_length": runner.longest}
    return results
