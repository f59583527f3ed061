"""The preflight of a queue: each job's checks, allowing for what earlier jobs will write."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from infra.config import branches
from infra.config.job_checks import require_adapter, require_part
from infra.config.jobs import Earlier, StackJob, writer_of
from infra.deploy.queue import StagedQueue, hub_names
from infra.deploy.uploads import on_this_machine
from infra.gcp import credentials
from infra.preflight import checks, models, upgrade
from infra.preflight.checks import PreflightResult
from infra.preflight.post_training import PostTrainingChecks
from infra.preflight.sources import Sources
from infra.preflight.submitted import deployed_queue
from infra.runtime import protocol, spending
from infra.runtime.jobqueue import Queue, QueuedJob
from infra.runtime.records import Records
from trainer.config import jobfile
from trainer.config.job import load_job
from trainer.errors import UserError
from trainer.hf.source import open_source
from trainer.io import files
from trainer.runs import Run, named_checkpoint


def preflight_queue(
    staged: StagedQueue, preview: bool = False, earlier: Sequence[QueuedJob] = ()
) -> PreflightResult:
    """`earlier` are the jobs that are in the queue already."""
    target = staged.target
    with credentials.storage_client(target.project) as client:
        regions = checks.bucket_regions(target, client)
        exists = target.bucket in regions
        if not target.settings.pod:
            return PreflightResult(exists)
        paths = [path for job in staged.jobs for path in job.inputs()]
        found = checks.check_other_buckets(target, client, regions, paths)
        state = Records(target.bucket, target.names.pod).state()[0] if exists else None
        queue = _QueueChecks(staged, state or protocol.ControllerState(), exists, preview, earlier)
        deployed = deployed_queue(target) if target.names.control_bucket in regions else None
        with queue.sources:
            for job, queued in zip(staged.jobs, staged.queued, strict=True):
                with job.checking():
                    _require_own_output(queued, deployed)
                    queue.check(job, queued)
        return dataclasses.replace(
            found,
            has_format_1_hosts=exists and upgrade.has_format_1_hosts(target),
            # An empty queue is there to be filled, so its quota is worth checking.
            job_has_ended=bool(staged.jobs) and not queue.needs_pod,
            downloads=queue.hub.downloads,
            warnings=tuple(dict.fromkeys([*queue.warnings, *queue.hub.warnings])),
        )


def _require_own_output(job: QueuedJob, deployed: Queue | None) -> None:
    """A value more in a sweep renumbers its jobs, and one would resume another's checkpoint."""
    before = deployed.jobs.get(job.name) if deployed else None
    is_renumbered = before and before.run == job.run and before.swept != job.swept
    if (
        before
        and before.swept
        and is_renumbered
        and job.kind in ("train", "command")
        and files.objects(f"{job.run}/")
    ):
        raise UserError(
            f"{job.run} was begun with {', '.join(before.swept)}, and this job has "
            f"{', '.join(job.swept) or 'no sweep'}. Put the new values in a sweep of another name."
        )


def _waits_for(job: StackJob, earlier: Earlier) -> bool:
    return earlier.name in job.after or earlier.sweep in job.after


class _QueueChecks:
    def __init__(
        self,
        staged: StagedQueue,
        state: protocol.ControllerState,
        bucket_exists: bool,
        preview: bool,
        earlier: Sequence[QueuedJob],
    ) -> None:
        self.hub = models.Lookups(bucket_exists, preview)
        self.warnings: list[str] = []
        self.needs_pod = False
        self._uploads, self._state, self._exists = staged.uploads, state, bucket_exists
        self._finished = set(state.finished)
        self._to_come: dict[str, Earlier] = {
            job.run: job for job in earlier if job.job_hash not in self._finished
        }
        self.sources = Sources(self.hub, staged.uploads, bucket_exists, self._to_come)
        self._post_training = PostTrainingChecks(self.sources)
        # The jobs of a sweep read the same files.
        self._raw_bytes = functools.cache(
            functools.partial(checks.raw_bytes, staged.target, bucket_exists=bucket_exists)
        )

    def check(self, job: StackJob, queued: QueuedJob) -> None:
        account = spending.account_of(queued, self._state)
        if queued.job_hash in self._finished or spending.limit_reached(queued, account):
            return
        self.needs_pod |= queued.needs_pod
        writers = {path: writer_of(path, self._to_come) for path in job.inputs()}
        # A branch does not wait for a parent that has ended, so its checkpoint must be there now.
        coming = {path: by for path, by in writers.items() if by and _waits_for(job, by)}
        if job.kind != "command":  # whose addresses may be ones that it writes
            gone = checks.may_be_gone(job.as_stack) if job.train else set()
            there = [path for path in job.inputs() if path not in coming and path not in gone]
            there = [p for p in there if not checks.will_be_uploaded(job.target, p, self._uploads)]
            raw = sum(self._raw_bytes(path, is_data=path in job.data_paths()) for path in there)
            checks.require_little_raw_data(job.target, raw)
        model = getattr(job.section, "model", None) or ""
        if job.train:
            self._check_training(job, queued, coming)
        else:
            for name in hub_names(job):
                (self.hub.model if name == model else self.hub.tokenizer)(job.target, name)
        if model.startswith("gs://") and model not in coming:
            self._check_model(job, queued, model)
        is_new_export = job.kind == "export" and not (account.attempts or job.section.overwrite)
        if is_new_export and job.run.startswith("gs://") and files.objects(f"{job.run}/"):
            raise UserError(f"{job.run} is not empty. Choose another, or set export.overwrite.")
        self.warnings += self._post_training.of_job(job)
        self._to_come[job.run] = job

    def _check_model(self, job: StackJob, queued: QueuedJob, path: str) -> None:
        """A run that an earlier job has written opens with that job's code."""
        is_there = not checks.will_be_uploaded(job.target, path, self._uploads)
        path = on_this_machine(path, self._uploads)
        stored = named_checkpoint(path)[0].description()
        keys = dict(jobfile.flatten(stored["job"])) if stored else {}
        if is_there and not (stored and queued.code and not job.code):
            open_source(path, getattr(job.section, "step", None))
        if stored:
            require_part(job, path, keys)
        require_adapter(job, path, keys)

    def _check_training(
        self, job: StackJob, queued: QueuedJob, coming: Mapping[str, Earlier]
    ) -> None:
        stack = job.as_stack
        models_to_come = dict.fromkeys(coming)
        if (origin := stack.job.init_from) and origin in coming:
            models_to_come[origin] = self.sources.model(stack, origin)
        self.warnings += checks.check_job(
            stack, self._exists, self._uploads, self.hub, models_to_come
        )
        parent = coming.get(stack.job.branch_from or "")
        if parent and not (self._exists and Run(job.run).checkpoints()):
            self.warnings += branches.check_checkpoint_is_kept(job, parent)
        is_running = self._state.account.job_hash == queued.job_hash
        if self._exists and queued.config and not is_running:
            self.warnings += checks.check_change(stack, load_job(queued.config))
