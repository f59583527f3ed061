"""The documents through which Pulumi, the controller, the hosts and the user talk.

Each has one writer. docs/operations.md draws the whole. The hosts import this module, so it keeps
to the standard library of Python 3.10.
"""

import dataclasses
import hashlib
import json
import os
import types
import typing
from typing import Any, Literal, TypeVar

FORMAT = 1

# Objects in the control bucket, which only Pulumi writes.
JOB = "job.json"
POD = "pod.json"
AGENT = "agent.json"

# Keys in a VM's metadata.
CONTROL_BUCKET_KEY = "meshpod-control-bucket"
SLICE_KEY = "meshpod-slice"
IMAGE_KEY = "meshpod-image"

# A Google token goes to these registries, and to no other.
GOOGLE_REGISTRY = r"[a-z0-9-]+\.pkg\.dev|([a-z]+\.)?gcr\.io"

# Labels on a TPU node.
CREATOR_LABEL = "meshpod-creator"
SPEC_LABEL = "meshpod-spec"


def tick_seconds() -> float:
    """How often the agents and the controller look. Their every patience is a count of ticks."""
    return float(os.environ.get("MESHPOD_TICK_SECONDS", 5))


@dataclasses.dataclass(frozen=True)
class Folder:
    """The names of a pod's objects in the stack's bucket, where they outlive it."""

    pod: str

    @property
    def state(self) -> str:
        return f"pods/{self.pod}/state.json"

    @property
    def request(self) -> str:
        return f"pods/{self.pod}/request.json"

    @property
    def hosts(self) -> str:
        return f"pods/{self.pod}/hosts/"

    @property
    def logs(self) -> str:
        return f"pods/{self.pod}/logs/"

    def log(self, time: float, source: str) -> str:
        """A piece of a log, since an object cannot be appended to. Names sort by time."""
        return f"{self.logs}{time:017.6f}-{source}.log"


@dataclasses.dataclass(frozen=True)
class Pod:
    """What to rent. Pulumi writes it."""

    name: str
    backend: Literal["tpu", "compute"]
    project: str
    zone: str
    bucket: str  # the stack's
    names: list[str]  # a TPU node or an instance group for each slice: NAME-0, NAME-1...
    hosts_per_slice: int
    queued: bool = False
    # Each slice's Node, as the TPU API takes it, with SPEC_LABEL. Compute Engine has none.
    nodes: list[dict[str, Any]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Job:
    """What to run, and within which limits. Pulumi writes it, last of all."""

    pod: str
    project: str
    bucket: str
    image: str  # by digest
    arguments: list[str]  # of `trainer`: ["run"], or ["sample", MODEL, ...]
    config: dict[str, Any] | None  # for `run`; the agent puts it in a file, and adds that argument
    run: str  # gs://BUCKET/FOLDER
    devices: int  # over all slices
    dollars_per_hour: float
    gpus: bool = False
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    secrets: dict[str, str] = dataclasses.field(default_factory=dict)  # variable: secret's name
    max_hours: float | None = None
    max_dollars: float | None = None
    stall_minutes: float = 60
    hold_minutes: float = 0

    @property
    def work(self) -> str:
        """Names what is to be done. Once that is finished, no new image or limit redoes it."""
        return _digest(self.arguments, self.config)

    @property
    def launch(self) -> str:
        """Names what the containers are given. When it changes, they restart."""
        return _digest(self.work, self.image, self.environment, self.secrets, self.devices)


@dataclasses.dataclass(frozen=True)
class Host:
    """One host's status. Its agent rewrites it every few ticks."""

    name: str
    boot: str  # new at each start of the agent
    slice: int
    worker: int | None  # its place in the slice, where Google assigns one
    address: str
    port: int  # free, should this host become JAX's coordinator
    updated: float
    prepared: str | None = None  # the launch whose image and secrets it holds
    problem: str | None = None  # why it cannot prepare
    problem_since: float | None = None
    attempt: str | None = None  # the last that it took part in
    rank: int | None = None
    running: bool = False
    exit_code: int | None = None
    last_words: str = ""
    output_bytes: int = 0
    leaving: bool = False  # preempted, or shutting down


@dataclasses.dataclass
class Attempt:
    """One start of the trainer on all hosts. A host's rank is its place in `boots`."""

    id: str
    launch: str
    boots: list[str]
    coordinator: str
    slices: int
    order: Literal["run", "stop", "kill"] = "run"
    failure: str | None = None


# pending: asked for, and not billed yet. busy: under repair or between states.
Condition = Literal["absent", "pending", "ready", "busy", "broken", "deleting"]


@dataclasses.dataclass
class Slice:
    name: str
    condition: Condition
    detail: str = ""  # in Google's words
    outdated: bool = False  # made to another specification
    identity: str = ""  # tells it from an earlier slice of this name
    # The rest is the controller's memory of it.
    since: float = 0
    doomed: bool = False
    requests: int = 0  # since it was last ready
    requested: float = 0


Ending = Literal["finished", "failed", "diverged", "stalled", "limit", "stopped"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    kind: Ending
    cause: str
    time: float


@dataclasses.dataclass
class Account:
    """What one piece of work has cost and met with, through restarts, `destroy` and `up`."""

    work: str = ""
    seconds: float = 0
    dollars: float = 0
    preemptions: int = 0
    attempts: int = 0


@dataclasses.dataclass
class State:
    """All that the controller knows and orders. It keeps nothing else."""

    updated: float = 0
    watching_since: float = 0  # the end of the last gap in its observations
    problem: str | None = None  # why it cannot see Google's API in this turn
    zone: str | None = None
    slices: list[Slice] = dataclasses.field(default_factory=list)
    revision: str | None = None  # the job object's generation
    request: str | None = None  # the last that it obeyed
    run: str | None = None
    started: float = 0
    jobless_since: float | None = None
    account: Account = dataclasses.field(default_factory=Account)
    attempt: Attempt | None = None
    progress: int | None = None
    checkpoint: int | None = None
    idle_seconds: float = 0  # billed since the last progress
    failures: int = 0  # since the last checkpoint
    failed: float = 0
    outcome: Outcome | None = None
    finished: list[str] = dataclasses.field(default_factory=list)  # work


@dataclasses.dataclass(frozen=True)
class Request:
    """`meshpod stop` or `meshpod resume`. It lapses when the job object is written again."""

    id: str
    action: Literal["stop", "resume"]
    revision: str


class NewerFormat(Exception):
    pass


Document = TypeVar("Document")


def dumps(document: Any) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(document)}, indent=1, sort_keys=True)


def loads(kind: type[Document], text: str | bytes) -> Document:
    """Unknown keys are passed over, so that a field can be added within a format."""
    values = json.loads(text)
    if values["format"] > FORMAT:
        raise NewerFormat(
            f"The {kind.__name__.lower()} has format {values['format']}, and this release reads "
            f"up to {FORMAT}. Upgrade meshpod."
        )
    return _build(kind, values)


def _build(kind: Any, value: Any) -> Any:
    origin = typing.get_origin(kind)
    if value is not None and origin in (types.UnionType, typing.Union):
        return _build(typing.get_args(kind)[0], value)
    if origin is list:
        return [_build(typing.get_args(kind)[0], item) for item in value]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {field.name: field.type for field in dataclasses.fields(kind)}
        return kind(**{key: _build(fields[key], value[key]) for key in value if key in fields})
    return value


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
