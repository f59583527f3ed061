"""One turn of the controller: what it saw, and what it makes of it."""

import dataclasses
from typing import Any

from infra.runtime.protocol import Ending, Host, Job, Outcome, Pod, Request, Slice, State


@dataclasses.dataclass(frozen=True)
class Observation:
    now: float
    tick: float
    pod: Pod
    slices: list[Slice]
    job: Job | None
    revision: str | None
    hosts: list[Host]  # in the order of their ranks
    run_status: dict[str, Any]
    request: Request | None


@dataclasses.dataclass
class Turn:
    seen: Observation
    state: State
    create: list[str] = dataclasses.field(default_factory=list)
    delete: list[str] = dataclasses.field(default_factory=list)
    remarks: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_active(self) -> bool:
        """Whether there is a job that wants a pod."""
        return self.seen.job is not None and self.state.outcome is None

    def waited(self, since: float, ticks: int) -> bool:
        """Only time under watch counts: when the bucket was away, nobody could report."""
        return self.seen.now - max(since, self.state.watching_since) > ticks * self.seen.tick

    def say(self, remark: str) -> None:
        self.remarks.append(remark)

    def end(self, kind: Ending, cause: str) -> None:
        """The first cause stands, unless the job finishes after all."""
        outcome = self.state.outcome
        if outcome is None or (kind == "finished" and outcome.kind != kind):
            self.state.outcome = Outcome(kind, cause, self.seen.now)
            self.say(cause)

    def doom(self, piece: Slice, reason: str) -> None:
        if not piece.doomed:
            piece.doomed = True
            self.say(f"Deleting {piece.name}: {reason}.")
