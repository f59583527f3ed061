"""What Pulumi tells the controller and the hosts: the pod to rent and the job to run."""

import dataclasses
import hashlib
import posixpath

from infra.config import machines
from infra.config.job_settings import SampleSettings, as_flags
from infra.config.stack import Stack
from infra.config.target import StackTarget, choices
from infra.runtime import boot, protocol
from trainer.config.model import DROPOUTS
from trainer.errors import UserError

_CHECKPOINT_MINUTES = 15  # what a preemption may cost, unless the job says otherwise


def pod_with_fallbacks(target: StackTarget) -> protocol.PodSpec:
    if not target.settings.has_queue:
        return pod(target)
    own, *fallbacks = (
        dataclasses.replace(
            pod(each),
            has_queue=True,
            choice=each.choice,
            description=each.description,
            wait_minutes=each.settings.wait_minutes,
        )
        for each in choices(target)
    )
    return dataclasses.replace(own, fallbacks=fallbacks or None)


def pod(target: StackTarget) -> protocol.PodSpec:
    names = target.names
    labels = {protocol.SPEC_LABEL: machines.fingerprint(target)}
    nodes = [
        machines.tpu_node(target)
        | {"metadata": boot.host_metadata(names.control_bucket, index), "labels": labels}
        for index in range(len(names.nodes) if target.backend == "tpu" else 0)
    ]
    return protocol.PodSpec(
        name=names.pod,
        backend=target.backend,
        project=target.project,
        zone=target.zone,
        bucket=target.bucket,
        names=list(names.nodes),
        hosts_per_slice=target.hosts_per_slice,
        queued=target.queued,
        nodes=nodes,
    )


def job(stack: Stack, image: str, sample_hash: str | None = None) -> protocol.JobSpec:
    """`stack` has been staged: its paths are all in buckets."""
    spec = _job(stack, image)
    if stack.job.init_from and spec.config:
        return _with_hash(_with_only_overrides(stack, spec), _hash_of(stack, spec))
    return _with_hash(spec, sample_hash or spec.job_hash)


def _with_only_overrides(stack: Stack, spec: protocol.JobSpec) -> protocol.JobSpec:
    """The hosts read the config as a job file, in which a recipe's sizes would be overrides."""
    config = dict(spec.config or {})
    dropouts = {key: value for key, value in config.pop("model", {}).items() if key in DROPOUTS}
    model = dropouts | stack.job.overrides
    return dataclasses.replace(spec, config=config | ({"model": model} if model else {}))


def _hash_of(stack: Stack, spec: protocol.JobSpec) -> str:
    """With the recipe's sizes, as in the first release, so that a finished job keeps its hash."""
    if not stack.job.holds_overrides():
        config = {**(spec.config or {}), "overrides": stack.job.overrides}
        spec = dataclasses.replace(spec, config=config)
    return spec.job_hash


def _with_hash(spec: protocol.JobSpec, job_hash: str) -> protocol.JobSpec:
    if job_hash == spec.job_hash:
        return spec
    environment = spec.environment | {protocol.JOB_HASH_VARIABLE: job_hash}
    return dataclasses.replace(spec, environment=environment)


def _job(stack: Stack, image: str) -> protocol.JobSpec:
    settings = stack.settings
    return protocol.JobSpec(
        pod=stack.names.pod,
        project=stack.project,
        bucket=stack.bucket,
        image=image,
        arguments=_sample_arguments(stack, stack.sample) if stack.sample else ["run"],
        config=None if stack.sample else _config(stack),
        run=stack.run,
        devices=stack.accelerator.devices,
        dollars_per_hour=stack.dollars_per_hour,
        gpus=stack.accelerator.platform == "gpu",
        environment=settings.environment,
        secrets=settings.secrets,
        max_hours=settings.max_hours,
        max_dollars=settings.max_dollars,
        stall_minutes=settings.stall_minutes,
        hold_minutes=settings.hold_minutes,
    )


def _config(stack: Stack) -> dict[str, object]:
    """A host's disk is lost with the host, so the trainer keeps everything in the bucket."""
    job = stack.job
    changes = {
        "output": stack.run,
        "compilation_cache": _in_bucket(stack, job.compilation_cache or "compilation-cache"),
        "data.cache": job.data.cache and _in_bucket(stack, job.data.cache),
        "checkpoint.minutes": job.checkpoint.minutes or _CHECKPOINT_MINUTES,
    }
    # A key that a later release adds must not make a finished job look new, or an old image fail.
    return job.replace(changes).without_defaults()


def samples_file(stack: Stack, sample: SampleSettings) -> str:
    """By default, other settings give another name, so that no samples are overwritten."""
    digest = hashlib.sha256(f"{stack.run} {sample.model_dump_json(exclude_none=True)}".encode())
    return _in_bucket(stack, sample.output or f"samples/{digest.hexdigest()[:8]}.jsonl")


def _sample_arguments(stack: Stack, sample: SampleSettings) -> list[str]:
    options = sample.model_dump(exclude={"model"}, exclude_none=True)
    options["output"] = samples_file(stack, sample)
    return ["sample", sample.model or stack.run, *as_flags(options)]


def _in_bucket(stack: Stack, path: str) -> str:
    """Where the trainer is to write `path`, which may be relative to the bucket."""
    bucket = f"gs://{stack.bucket}"
    full = stack.in_bucket(path) if "://" in path else posixpath.join(bucket, path)
    if not full.startswith(f"{bucket}/") or ".." in full.split("/"):
        raise UserError(
            f"{path} is not in the stack's bucket, and the pod can write nowhere else. "
            "Write it as a relative path."
        )
    return full
