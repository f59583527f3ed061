"""`meshpod move`: a stack's unfinished jobs, with what they need, go on in another stack."""

import contextlib
import dataclasses
import io
import itertools
import json
import re
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import google_crc32c

from infra.config import own_code, sizing
from infra.config.jobs import TEMPLATE_KEY, named_addresses
from infra.config.stack import require_fit
from infra.config.target import StackTarget
from infra.deploy.uploads import hub_folder
from infra.gcp import credentials
from infra.gcp.copying import BucketCopy, copy_all
from infra.operations import submission
from infra.operations.deployment import Deployment
from infra.operations.queue import request, with_requests
from infra.preflight import checks
from infra.runtime import ledger, protocol, serialization, spending
from infra.runtime.jobqueue import Queue, QueuedJob, Submissions
from trainer.config import jobfile
from trainer.config.catalog import egress_dollars_per_gib
from trainer.config.job import load_job
from trainer.distributed import lease
from trainer.errors import UserError
from trainer.io import files, gcs, hub_copies
from trainer.runs import Run, named_checkpoint


class Move:
    """Planned from what both stacks hold now, so the same command resumes an interrupted one."""

    def __init__(
        self, source: Deployment, destination: Deployment, more: Sequence[str], overwrite: bool
    ) -> None:
        self._source, self._destination = source, destination
        self._old, self._new = (f"gs://{each.target.bucket}/" for each in (source, destination))
        self._here, self._there = source.snapshot(), destination.snapshot()
        submission.require_as_deployed(destination.target, self._there.changeable_queue)
        standings, jobs = self._here.standings, self._here.changeable_queue.jobs
        self.jobs = [jobs[n] for n in jobs if standings[n] in (ledger.READY, ledger.WAITING)]
        self.left = [n for n in jobs if standings[n] in (*ledger.FAILURES, ledger.BLOCKED)]
        if not self.jobs:
            raise UserError(
                f"{source.target.name} has no job that could run. `meshpod resume JOB` makes a "
                "failed or cancelled one able to."
            )
        self._new_jobs: list[QueuedJob] = []
        self._resumed: list[QueuedJob] = []
        wanted = {file.path: file for path in more for file in self._named(path)}
        for job in self.jobs:
            if self._takes(job):
                self._require_fit(job)
                wanted |= {file.path: file for file in self._needed_by(job)}
        for job in self._resume_predecessors():
            wanted |= {f.path: f for f in _tree(job.run.replace(self._new, self._old), None)}
        self._check_access()
        self.copies = self._missing(list(wanted.values()), overwrite)

    @property
    def size(self) -> int:
        return sum(copy.source.size for copy in self.copies)

    @property
    def dollars(self) -> float:
        regions = self._source.target.region, self._destination.target.region
        return self.size / 2**30 * egress_dollars_per_gib(*regions)

    def carry_out(self) -> None:
        """The source has been stopped. Its jobs are cancelled last, so none is ever in neither."""
        target, there = self._destination.target, self._there.required_queue
        jobs = submission.with_own_images(target, there, self._new_jobs)
        copy_all(self.copies)
        for name in {job.code for job in jobs if job.code}:
            self._destination.control.write(name, self._archive(name))

        def submissions(queue: Queue) -> Submissions:
            added = [*queue.submissions.jobs, *(j for j in jobs if j.name not in queue.jobs)]
            return with_requests(
                Submissions(added, queue.submissions.requests), "resume", self._resumed
            )

        self._destination.change(submissions)
        request(self._source, "cancel", self.jobs)

    def _as_moved(self, job: QueuedJob) -> QueuedJob:
        """Its limits are what it has left, since the other stack counts from zero."""
        moved = serialization.loads(
            QueuedJob, serialization.dumps(job).replace(self._old, self._new)
        )
        spent = spending.account_of(job, self._here.state)
        names = {each.sweep: each.sweep for each in self.jobs if each.sweep}
        names |= {each.name: _name(each) for each in self.jobs}
        return dataclasses.replace(
            moved,
            name=_name(job),
            after=[names[name] for name in job.after if name in names],
            max_hours=job.max_hours and max(1e-9, job.max_hours - spent.seconds / 3600),
            max_dollars=job.max_dollars and max(1e-9, job.max_dollars - spent.dollars),
        )

    def _takes(self, job: QueuedJob) -> bool:
        """Whether the destination has yet to be given this job."""
        queue, stack = self._there.required_queue, self._destination.target.name
        moved = self._as_moved(job)
        twin = next((each for each in queue.jobs.values() if each.run == moved.run), None)
        if twin and twin.job_hash == moved.job_hash:
            here, there = _progress(job), _progress(moved)
            if self._has_ended_there(twin) and there <= here:  # it comes back
                self._resumed.append(twin)
                return True
            if twin in queue.submissions.jobs and there >= here:  # all but the last step was done
                return False
        if twin:
            raise UserError(
                f"The job {twin.name} of {stack} writes {moved.run} too. If it is the same job and "
                f"has got less far, run `meshpod cancel -s {stack} {twin.name}`."
            )
        if taken := {moved.name, moved.sweep or moved.name} & queue.jobs.keys():
            raise UserError(f"{stack} has another job called {taken.pop()}. Rename one of them.")
        self._require_free(job, moved)
        self._new_jobs.append(moved)
        return True

    def _has_ended_there(self, job: QueuedJob) -> bool:
        return self._there.standings[job.name] in ("cancelled", *ledger.FAILURES)

    def _resume_predecessors(self) -> Iterator[QueuedJob]:
        """Those that left with a job that comes back, and finished here. They find little to do."""
        jobs = self._there.required_queue.jobs.values()
        for resumed in self._resumed:  # which grows meanwhile
            for job in jobs:
                is_before = {job.name, job.sweep} & {*resumed.after}
                if is_before and self._has_ended_there(job) and job not in self._resumed:
                    self._resumed.append(job)
                    yield job

    def _require_free(self, job: QueuedJob, moved: QueuedJob) -> None:
        """Only an interrupted move may have left files in the job's output there."""
        if not job.run.startswith(self._old) or self._old == self._new:
            return
        own = {file.path.replace(self._old, self._new, 1) for file in files.objects(job.run)}
        others = [file for file in _tree(moved.run, None) if file.path not in own]
        if others:
            raise UserError(
                f"{moved.run} holds files that are not this job's, such as {others[0].path}. "
                "Move or delete them first."
            )

    def _check_access(self) -> None:
        target, queue = self._destination.target, self._there.required_queue
        self._new_jobs = submission.usable(target, queue, self._new_jobs)
        paths = [path for job in self._new_jobs for path in named_addresses(job)]
        with credentials.storage_client(target.project) as client:
            regions = checks.bucket_regions(target, client)
            found = checks.check_other_buckets(target, client, regions, paths)
        submission.require_readable(queue, self._new_jobs, found.other_buckets)

    def _require_fit(self, job: QueuedJob) -> None:
        """On the destination's pods, with the batch that the run has begun with."""
        if not job.config:
            return
        with self._its_code(job):
            train, run = load_job(job.config), Run(job.run)
            if train.branch_from and not run.checkpoints():  # it will have its parent's batch
                run = named_checkpoint(train.branch_from)[0]
            stored = run.description() if run.checkpoints() else None
            if stored and train.init_from:
                train = sizing.with_model(train, run.job().model)
            try:
                if sizing.is_known_offline(train):
                    require_fit(train, self._destination.target, (stored or {}).get("batch"))
            except UserError as error:
                stack = self._destination.target.name
                raise UserError(
                    f"The job {job.name} cannot run on {stack}: {error.message}"
                ) from None

    @contextlib.contextmanager
    def _its_code(self, job: QueuedJob) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="meshpod-code-") as folder:
            if job.code:
                with tarfile.open(fileobj=io.BytesIO(self._archive(job.code))) as archive:
                    archive.extractall(folder, filter="data")
            with own_code.importing(Path(folder) if job.code else None):
                yield

    def _archive(self, name: str) -> bytes:
        if (content := self._source.control.read(name)[0]) is None:
            raise UserError(f"{name} is missing from the control bucket. Submit its job again.")
        return content

    def _named(self, given: str) -> list[files.File]:
        path = self._source.target.in_bucket(given)
        if not (path.startswith(self._old) and (found := _tree(path, None))):
            raise UserError(f"--with {given} names nothing in {self._old}.")
        return found

    def _needed_by(self, job: QueuedJob) -> Iterator[files.File]:
        """What it has written and what it reads, as far as those are in the stack's bucket yet."""
        config, source = job.config or {}, self._source.target
        unneeded = {config.get("compilation_cache"), hub_folder(source)}
        if config and Run(job.run).checkpoints():
            unneeded |= {config.get("init_from"), config.get("branch_from")}
        paths = [job.run, *named_addresses(job)]
        if config.get("branch_from") not in {None, *unneeded}:
            pinned = (Run(job.run).description() or {}).get("branch")
            paths += [f"{pinned['run']}/checkpoints/{pinned['step']}"] if pinned else []
        if job.kind == "command":  # it may read anything that comes before it
            earlier = self._here.required_queue.jobs.values()
            paths += [each.run for each in earlier if {each.name, each.sweep} & {*job.after}]
        if job.kind == "eval" and any(word.startswith("--part=") for word in job.arguments):
            stored = Run(job.arguments[1]).description() or {}
            paths += re.findall(r'"(gs://[^"]+)"', json.dumps(stored.get("job", {}).get("data")))
        for one, other in itertools.permutations(("vocab.json", "merges.txt")):  # a tokenizer's
            paths += [path.removesuffix(one) + other for path in paths if path.endswith(one)]
        on_hub = _hub_names(job, source) - unneeded
        paths += [hub_copies.home(hub_folder(source), name) for name in on_hub]
        steps = (int(word[7:]) for word in job.arguments if re.fullmatch(r"--step=\d+", word))
        step = next(steps, None) if job.kind != "command" else None
        for path in dict.fromkeys(paths):
            if path.startswith(self._old) and path != self._old and path not in unneeded:
                yield from _tree(path, step)

    def _missing(self, wanted: list[files.File], overwrite: bool) -> list[BucketCopy]:
        if self._old == self._new:  # the stacks share a bucket
            return []
        copies = [self._copy_of(file) for file in wanted]
        folders = {"/".join(copy.target.split("/")[:5]) for copy in copies}
        there = {f.path: (f.size, f.crc32c) for folder in folders for f in files.objects(folder)}
        due = [c for c in copies if there.get(c.target) != (c.source.size, c.source.crc32c)]
        # A job that comes back finds there what it had written before it left.
        own = tuple(f"{job.run}/" for job in self._resumed)
        differing = [c for c in due if c.target in there and not c.target.startswith(own)]
        if differing and not overwrite:
            raise UserError(
                f"{differing[0].target} is there and differs from {differing[0].source.path} "
                f"({len(differing):,} in all). Add --overwrite to replace them."
            )
        return due

    def _copy_of(self, file: files.File) -> BucketCopy:
        target = self._new + file.path.removeprefix(self._old)
        if not file.path.endswith("/run.json"):
            return BucketCopy(file, target)
        # It names the run's data, which the other stack's hosts may not read here.
        old, new = self._old.encode(), self._new.encode()
        content = (files.read_bytes(file.path) or b"").replace(old, new)
        changed = files.File(file.path, len(content), google_crc32c.value(content))
        return BucketCopy(changed, target, content)


def _progress(job: QueuedJob) -> int:
    """A run's newest step. Of any other job, only whether it has written something."""
    if job.config:
        return max(Run(job.run).checkpoints(), default=0)
    return bool(job.run.startswith("gs://") and _tree(job.run, None))


def _name(job: QueuedJob) -> str:
    """A stack's only job has no name of its own, so it takes its output's."""
    if job.name != protocol.SINGLE_JOB:
        return job.name
    return "moved-" + re.sub(r"[^\w.-]", "-", job.run.rpartition("/")[2], flags=re.ASCII)[:50]


def _hub_names(job: QueuedJob, source: StackTarget) -> set[str]:
    if job.environment.get(hub_copies.VARIABLE) != hub_folder(source):
        return set()
    keys = dict(jobfile.flatten(job.config or {}))
    named = [keys.get(key) for key in ("init_from", "tokenizer", TEMPLATE_KEY)]
    options = rf"^(--tokenizer|--chat-template|{TEMPLATE_KEY})="
    named += [re.sub(options, "", word) for word in job.arguments[1:]]
    return {name for name in named if name and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)}


def _tree(path: str, step: int | None) -> list[files.File]:
    """The objects that a path stands for. Of a run's checkpoints, the newest and that of `step`."""
    if in_run := re.fullmatch(r"(.*)/checkpoints/(\d+)/?", path):
        path, step = in_run[1], int(in_run[2])
    path = path.rstrip("/")
    listed = files.objects(re.split(r"[*?[]", path)[0])
    exact = {path, *files.prepared_files(path)}
    found = [file for file in listed if file.path in exact or file.path.startswith(f"{path}/")]
    if not found and listed and re.search(r"[*?[]", path):
        with contextlib.suppress(UserError):  # an earlier job may have yet to write them
            return files.locate(path).files
    if not any(file.path == f"{path}/run.json" for file in found):
        return found
    kept = [f"{path}/checkpoints/{n}/" for n in (*Run(path).checkpoints()[-1:], step) if n]
    return [
        file
        for file in found
        if file.path.startswith(tuple(kept))
        or not (
            file.path.startswith(f"{path}/checkpoints/")
            or gcs.split(file.path)[1].endswith(lease.FILES)
        )
    ]
