"""The checks that need the cloud. They run before any resource is declared."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from google.api_core.exceptions import Forbidden, NotFound

from infra.config import machines, sizing, specs
from infra.config.fields import BUCKET_NAME
from infra.config.stack import Stack, move_inputs, require_fit, without_user_code
from infra.config.target import OWN_BUCKET, StackTarget
from infra.deploy.uploads import hub_ids, on_this_machine
from infra.gcp import credentials
from infra.preflight import models, samples, tracking, upgrade
from infra.preflight.post_training import PostTrainingChecks
from infra.preflight.sources import Sources
from infra.runtime import decisions, protocol
from infra.runtime.records import Objects, Records
from trainer.config.job import Job, load_job
from trainer.config.model import ModelConfig
from trainer.errors import UserError
from trainer.hf.source import open_source
from trainer.io import files, gcs
from trainer.parallel.candidates import global_batch
from trainer.runs import Run, named_checkpoint
from trainer.training import changes, length
from trainer.training.history import History, find_history, of_parent
from trainer.training.resolve import resumable

MOST_RAW_BYTES = 10**9
DECLARED = "declared.json"  # in the control bucket: the nodes that reached Pulumi's state


@dataclasses.dataclass(frozen=True)
class PreflightResult:
    """The defaults describe an empty project."""

    bucket_exists: bool = False
    has_format_1_hosts: bool = False
    other_buckets: tuple[str, ...] = ()  # in the project, and read by the job
    foreign_buckets: tuple[str, ...] = ()  # read by the job, and not ours to grant access to
    job_has_ended: bool = False
    sample_hash: str | None = None  # a sampling job's, which covers what it reads
    # The TPU nodes to declare, once there has been a pod. Until then, None: all of them.
    own_nodes: tuple[str, ...] | None = None
    downloads: tuple[models.Download, ...] = ()  # from the Hub to the bucket, before the pod
    warnings: tuple[str, ...] = ()
    owner: str = ""


@without_user_code
def preflight(stack: Stack, uploads: Mapping[str, Any], preview: bool = False) -> PreflightResult:
    """`stack` has been staged, and `uploads` are the objects that this `up` will add."""
    with credentials.storage_client(stack.project) as client:
        regions = bucket_regions(stack, client)
        exists = stack.bucket in regions
        if not stack.settings.pod:
            return PreflightResult(exists)
        paths = _inputs(stack, uploads)
        found = check_other_buckets(stack, client, regions, paths)
        data = [] if stack.sample else stack.job.data.paths()
        gone = may_be_gone(stack)
        raw = sum(raw_bytes(stack, p, p in data, exists) for p in paths if p not in gone)
        require_little_raw_data(stack, raw)
        records = Records(stack.bucket, stack.names.pod)
        state = records.state()[0] if exists else protocol.ControllerState()
        sample_hash = samples.job_hash(stack, paths, state.finished) if stack.sample else None
        spec = specs.job(stack, "", sample_hash)
        ended, hub = decisions.has_ended(spec, state), models.Lookups(exists, preview)
        warnings = [] if ended else check_job(stack, exists, uploads, hub, {})
        with Sources(hub, uploads, exists, {}) as sources:
            warnings += [] if ended else PostTrainingChecks(sources).of_stack(stack)
        if exists and not ended and spec.config and state.account.job_hash != spec.job_hash:
            warnings += check_change(stack, load_job(spec.config))
        return dataclasses.replace(
            found,
            has_format_1_hosts=exists and upgrade.has_format_1_hosts(stack),
            job_has_ended=ended,
            sample_hash=sample_hash,
            own_nodes=_own_nodes(stack, ended, stack.names.control_bucket in regions),
            downloads=hub.downloads,
            warnings=(*warnings, *hub.warnings),
        )


def bucket_regions(target: StackTarget, client: Any) -> dict[str, str]:
    """Of the project's buckets. The stack's own must be in its region, if it exists."""
    # Listing, unlike a look-up by name, cannot mistake a stranger's bucket for ours.
    regions = {bucket.name: bucket.location.lower() for bucket in client.list_buckets()}
    _check_bucket(target, regions)
    return regions


def check_other_buckets(
    target: StackTarget, client: Any, regions: Mapping[str, str], paths: Iterable[str]
) -> PreflightResult:
    read = sorted({gcs.split(path)[0] for path in paths} - {target.bucket})
    for name in read:
        if not re.fullmatch(BUCKET_NAME, name):
            raise UserError(f"gs://{name} is not a bucket. The stack's own is {OWN_BUCKET}.")
        _check_region(target, name, regions.get(name) or _region_of(client, name))
    return PreflightResult(
        bucket_exists=target.bucket in regions,
        other_buckets=tuple(name for name in read if name in regions),
        foreign_buckets=tuple(name for name in read if name not in regions),
    )


def _check_bucket(stack: StackTarget, regions: Mapping[str, str]) -> None:
    region = regions.get(stack.bucket)
    if stack.settings.bucket:
        if region is None:
            raise UserError(
                f"The project {stack.project} has no bucket {stack.bucket}. `pulumi stack output "
                "bucket` names a stack's; without the bucket setting, this stack makes its own."
            )
        _check_region(stack, stack.bucket, region)
    elif region not in (None, stack.region):
        raise UserError(
            f"This stack's bucket, gs://{stack.bucket}, is in {region}, and a bucket cannot move. "
            f"Choose a zone in {region}, or make a new stack for {stack.zone} and copy the run."
        )


def _region_of(client: Any, bucket: str) -> str | None:
    try:
        return client.get_bucket(bucket).location.lower()
    except Forbidden:  # as for most public buckets
        return None
    except NotFound:
        raise UserError(f"The job reads gs://{bucket}, and there is no such bucket.") from None


def _check_region(stack: StackTarget, bucket: str, region: str | None) -> None:
    if region != stack.region and not stack.settings.allow_other_regions:
        raise UserError(
            f"gs://{bucket} is in {region or 'a region that you may not look up'}, and the pod in "
            f"{stack.region}: every byte between regions is billed. Copy what the job needs to "
            "the stack's own bucket, or set allow_other_regions: true."
        )


def _inputs(stack: Stack, uploads: Mapping[str, Any]) -> list[str]:
    """The paths that must be there already."""
    paths: list[str] = []

    def note(path: str) -> str:
        paths.append(path)
        return path

    move_inputs(stack.job, stack.sample, note)
    if stack.sample and not stack.sample.model:
        paths.append(stack.run)
    return [path for path in paths if not will_be_uploaded(stack, path, uploads)]


def will_be_uploaded(stack: StackTarget, path: str, uploads: Mapping[str, Any]) -> bool:
    folders = {"/".join(name.split("/")[:2]) for name in uploads}
    return path.startswith(tuple(f"gs://{stack.bucket}/{folder}/" for folder in folders))


def raw_bytes(target: StackTarget, path: str, is_data: bool, bucket_exists: bool) -> int:
    """Refuses a path that is not there. Returns how much of it the pod would have to tokenize."""
    try:
        if gcs.split(path)[0] == target.bucket and not bucket_exists:
            raise UserError(f"The job reads {path}, and that bucket does not exist yet.")
        if is_data:
            corpus = files.locate(path)
            return 0 if corpus.prefixes else corpus.size
        files.expand(path)
    except UserError as error:
        raise UserError(
            f"{error.message} Data comes before the pod: run `pulumi up` with pod: false, "
            f"then `meshpod push --stack {target.name} PATH`."
        ) from None
    return 0


def require_little_raw_data(target: StackTarget, size: int) -> None:
    if size > MOST_RAW_BYTES:
        raise UserError(
            f"The job's data is {size / 1e9:.1f} GB of raw files, which the pod would tokenize at "
            f"${target.dollars_per_hour:,.0f} per hour. Run `trainer prepare` here or add a "
            "`prepare` job, and name the prefix that it writes."
        )


def check_job(
    stack: Stack,
    bucket_exists: bool,
    uploads: Mapping[str, Any],
    hub: models.Lookups,
    to_come: Mapping[str, ModelConfig | None],
) -> list[str]:
    """What the trainer would refuse on the pod, as far as that needs no tokenizer or data.

    `to_come` has the paths that earlier jobs will write, with their models. Returns warnings.
    """
    ids = hub_ids(stack)
    if stack.sample:
        for name in ids:
            hub.model(stack, name)
        return []
    job, history = stack.job, _history(stack, bucket_exists, uploads, to_come)
    run, stored = history.run, history.stored
    earlier = run.job() if stored else None
    # A run that resumes has its own weights and tokenizer, and a branch has its parent's.
    resumed = earlier if history.step else None
    model, has_tokenizer, warning = None, False, None
    if job.init_from and resumed and resumed.init_from == job.init_from:
        job, warning = resumable(job, run)
        model, has_tokenizer = resumed.model, True
    elif job.init_from in ids:
        model, has_tokenizer = hub.model(stack, job.init_from)
    elif job.init_from and job.init_from in to_come:
        model, has_tokenizer = to_come[job.init_from], True
    elif job.init_from:
        source = open_source(on_this_machine(job.init_from, uploads))
        model, has_tokenizer = source.model, source.tokenizer() is not None
    has_tokenizer |= bool(resumed and resumed.tokenizer == job.tokenizer)
    if job.tokenizer in ids and not has_tokenizer:
        hub.tokenizer(stack, job.tokenizer)
    template = job.data.chat_template
    if template and template in ids and not (resumed and resumed.data.chat_template == template):
        hub.tokenizer(stack, template)
    if model:
        job = sizing.with_model(job, model)
    if stack.job.init_from and sizing.is_known_offline(job):
        require_fit(job, stack)
    if stored and earlier and sizing.is_known_offline(job):
        job = sizing.sized(job, earlier.model.vocab_size or 1)
        history.require_same_job(job, _batch(stack, job, history))
        if job.batch_per_device == earlier.batch_per_device is not None:  # it keeps its batch
            require_fit(job, stack, stored["batch"])
    batch, epoch = _batch(stack, job, history), (stored or {}).get("epoch")
    if epoch or not bucket_exists or to_come.keys() & job.data.train:
        job = job.with_epoch(epoch)
    else:
        job = length.from_headers(job)
    history.require_length(job, batch)
    warnings = [warning]
    if job.branch_from and job.knows_length:
        warnings.append(changes.missed_cooldown(job, batch))
        if earlier and history.is_new_branch:
            warnings.append(changes.rate_jump(earlier, job, batch, history.step))
    return [text for text in warnings if text] + tracking.check_wandb(stack)


def _history(
    stack: Stack, bucket_exists: bool, uploads: Mapping[str, Any], to_come: Collection[str]
) -> History:
    """As the trainer will find it, unless an earlier job has yet to write a branch's parent."""
    parent = stack.job.branch_from
    if parent and not (bucket_exists and Run(stack.run).checkpoints()):
        if parent in to_come:
            return History(stack.run)
        parent = on_this_machine(parent, uploads)
    if bucket_exists:
        return find_history(Run(stack.run), parent)
    return of_parent(*named_checkpoint(parent)) if parent else History(stack.run)


def _batch(stack: Stack, job: Job, history: History) -> int:
    """With the same `batch_per_device`, a run keeps its batch on any pod."""
    stored = history.stored
    if stored and job.batch_per_device == stored["job"].get("batch_per_device") is not None:
        return stored["batch"]
    return global_batch(job, stack.accelerator.devices)


def may_be_gone(stack: Stack) -> set[str | None]:
    """A branch needs only its parent, and only until it has saved. `check_job` sees to that."""
    is_branch = stack.job.branch_from and not stack.sample
    return {stack.job.init_from, stack.job.branch_from} if is_branch else set()


def check_change(stack: Stack, job: Job) -> list[str]:
    """Refuses a new job that would leave its run as it is. `job` is as the hosts get it."""
    run = Run(stack.run)
    stored, step = run.description(), max(run.checkpoints(), default=0)
    job = job.with_epoch((stored or {}).get("epoch"))
    if not (stored and step and job.knows_length):
        return []
    if step >= job.total_steps(stored["batch"]):
        problem = changes.nothing_to_train(stack.run, step, run.job(), job)
        raise UserError(f"{problem} No pod was rented.")
    jump = changes.rate_jump(run.job(), job, stored["batch"], step)
    return [jump] if jump else []


def _own_nodes(stack: Stack, ended: bool, is_deployed: bool) -> tuple[str, ...] | None:
    """Pulumi creates the first pod, and then declares only the nodes that are still those.

    The program cannot see whether a refresh or an interrupted `up` has left a node out of the
    state, so declaring any other could collide with a live one, or rent a pod for nothing.
    """
    if stack.settings.has_queue:
        return ()
    control = Objects(stack.names.control_bucket)
    pod = control.load(protocol.PodSpec, protocol.POD)[0] if is_deployed else None
    has_job = is_deployed and control.read(protocol.JOB)[0]
    live = {}
    if pod and pod.backend == "tpu":
        from infra.runtime.tpu import TpuBackend

        live = TpuBackend(pod).nodes()
    if not live:
        return () if ended or has_job else None
    declared = json.loads(control.read(DECLARED)[0] or "{}").get("nodes", [])
    ours = {protocol.CREATOR_LABEL: "pulumi", protocol.SPEC_LABEL: machines.fingerprint(stack)}
    own = {name for name, node in live.items() if ours.items() <= dict(node.labels).items()}
    return tuple(name for name in declared if name in own)
