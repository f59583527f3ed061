"""`eval.tasks`: tasks on the weights of a run, as it trains."""

from trainer.config.job import Job
from trainer.data.tokenizers import Tokenizer
from trainer.distributed.watchdog import Watchdog
from trainer.errors import UserError
from trainer.hf.generation_settings import GenerationSettings
from trainer.inference.runner import Progress, Runner
from trainer.inference.sampling import spare_bytes
from trainer.inference.tasks.evaluator import Evaluator, ScoringFailed
from trainer.inference.tasks.results import as_metrics
from trainer.models.architecture import Weights
from trainer.runs import Run
from trainer.training.step import Program

_SPARE_SHARE = 0.08  # of a device: the layout search leaves 0.1, and no activations are held


class LiveTasks:
    """A `trainer.training.validation.TaskScorer`."""

    def __init__(self, job: Job, tokenizer: Tokenizer, watchdog: Watchdog) -> None:
        self._tokenizer, self._watchdog, positions = tokenizer, watchdog, job.model.position_limit
        self._longest = job.eval.sequence_length or job.model.max_positions or job.sequence_length
        if positions and self._longest > positions:
            raise UserError(
                f"eval.sequence_length={self._longest} is beyond the model's {positions} "
                f"positions. Set eval.sequence_length={positions} or less."
            )
        self._evaluator = Evaluator(job.eval, job, tokenizer, self._longest, watchdog.cluster)

    def compile(self, program: Program, run: Run) -> None:
        stated = self._watchdog.cluster.from_leader(
            "start", lambda: (GenerationSettings.of_run(run) or GenerationSettings()).end_ids()
        )
        self._end_ids = {self._tokenizer.eos_id, *stated}
        weights = program.states.abstract_weights()
        room = spare_bytes(program, _SPARE_SHARE)
        runner = Runner(program, weights, self._tokenizer, self._watchdog, self._longest, room)
        self._evaluator.compile(runner)

    def scores(self, weights: Weights, progress: Progress) -> dict[str, float]:
        try:
            return as_metrics(self._evaluator.evaluate(weights, self._end_ids, progress))
        except ScoringFailed as error:  # a score is not worth a run
            self._watchdog.cluster.say(f"Warning: {error.message}")
            return {}
