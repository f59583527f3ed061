"""What the controller does, as a pure function of what it sees."""

import copy
import dataclasses

from infra.runtime import attempts, progress, slices, spending
from infra.runtime.protocol import BILLED, Host, Job, Outcome, Request, Slice, State, same_output
from infra.runtime.turn import (
    BLIND_TICKS,
    BOOT_TICKS,
    JOBLESS_TICKS,
    REPAIR_TICKS,
    Observation,
    Turn,
)

FIRST_RETRY_TICKS, LONGEST_RETRY_TICKS = 6, 120  # between requests for a slice

_HELD = ("finished", "failed", "diverged", "stalled")
_FINISHED_KEPT = 100


def decide(seen: Observation, before: State) -> Turn:
    """The next state, and the slices to create and to delete. `before` is left as it is."""
    turn = Turn(seen, copy.deepcopy(before))
    state, job = turn.state, seen.job
    turn.note_pause()
    slices.follow(turn)
    progress.count(turn, spending.charge(turn, before))
    if job:
        state.jobless_since = None
        if seen.revision != state.revision:
            _take_up(turn, job)
        _obey(turn, seen.request)
        progress.follow(turn, job)
    else:
        _wait_for_job(turn)
    hosts = slices.live_hosts(turn)
    if job:
        _enforce_limits(turn, job, hosts)
    attempts.supervise(turn, hosts, abandoned=_is_abandoned(turn))
    _rent_or_release(turn)
    if state.outcome and state.outcome.kind == "finished":
        others = [work for work in state.finished if not same_output(work, state.account.work)]
        state.finished = [*others, state.account.work][-_FINISHED_KEPT:]
    state.updated, state.zone = seen.now, seen.pod.zone
    return turn


def has_ended(job: Job, state: State) -> bool:
    """Whether `job`, were it written now, would get no pod."""
    limit = spending.limit_reached(job, spending.account_of(job, state))
    return job.work in state.finished or limit is not None


def _take_up(turn: Turn, job: Job) -> None:
    state = turn.state
    if state.account.work != job.work:
        state.outcome = None
    spending.open_account(job, state)
    state.revision, state.run = turn.seen.revision, job.run
    for piece in state.slices:
        piece.doomed, piece.requests = False, 0
    if job.work in state.finished:
        turn.end("finished", "The job had already finished.")
    else:
        _start_afresh(turn)
        turn.say(f"Taking up the job for {job.run}.")


def _start_afresh(turn: Turn) -> None:
    state = turn.state
    state.outcome, state.started = None, turn.seen.now
    progress.reset(state)
    for piece in state.slices:
        piece.failed_tests = 0
    if state.attempt:
        state.attempt.failure = None


def _obey(turn: Turn, request: Request | None) -> None:
    state = turn.state
    if not request or request.id == state.request or request.revision != state.revision:
        return
    state.request = request.id
    if request.action == "resume":
        state.finished = [work for work in state.finished if work != state.account.work]
        _start_afresh(turn)
        turn.say("Resuming, as asked.")
    elif state.outcome:
        state.outcome = dataclasses.replace(state.outcome, time=0)  # which ends its hold
    else:
        turn.end("stopped", "Stopped by `meshpod stop`. `meshpod resume` starts it again.")


def _wait_for_job(turn: Turn) -> None:
    state = turn.state
    conditions = {piece.condition for piece in state.slices}
    # Pulumi writes the job only once the last slice that it creates is there.
    arriving = "pending" in conditions and not (turn.seen.pod.queued or state.attempt)
    if state.jobless_since is None or arriving or conditions == {"absent"}:
        state.jobless_since = turn.seen.now


def _is_abandoned(turn: Turn) -> bool:
    since = turn.state.jobless_since
    return since is not None and turn.waited(since, JOBLESS_TICKS)


def _enforce_limits(turn: Turn, job: Job, hosts: list[Host]) -> None:
    state = turn.state
    if turn.seen.state_lost:
        turn.end(
            "failed",
            "The controller's state.json was damaged, so what the job has cost is unknown. "
            "`meshpod resume` goes on, and counts from zero.",
        )
    if limit := spending.limit_reached(job, state.account):
        turn.end("limit", limit)
    for host in hosts:
        if host.problem_since and turn.waited(max(host.problem_since, state.started), BOOT_TICKS):
            turn.end("failed", f"{host.name} cannot prepare the job. {host.problem}")
    if stall := progress.stall(job, state):
        turn.end("stalled", stall)


def _rent_or_release(turn: Turn) -> None:
    seen, state = turn.seen, turn.state
    for piece in state.slices:
        if seen.problem and piece.condition not in BILLED:
            if _is_unwanted_unseen(turn, piece):
                turn.delete.append(piece.name)
        elif piece.condition == "absent":
            if turn.is_active and piece.name in seen.pod.names and _may_ask(turn, piece):
                piece.requests, piece.requested = piece.requests + 1, seen.now
                turn.create.append(piece.name)
                turn.say(f"Asking for {piece.name}.")
        elif piece.condition != "deleting":
            if reason := _reason_to_delete(turn, piece):
                turn.doom(piece, reason)
            if piece.doomed:
                turn.delete.append(piece.name)


def _is_unwanted_unseen(turn: Turn, piece: Slice) -> bool:
    """Without the API, a slice that was absent or on its way may be billed by now."""
    state = turn.state
    has_ended = bool(turn.seen.job and state.outcome) or _is_abandoned(turn)
    is_lost = turn.waited(state.problem_since or turn.seen.now, BLIND_TICKS)
    return has_ended or is_lost or piece.doomed or piece.condition in ("broken", "deleting")


def _may_ask(turn: Turn, piece: Slice) -> bool:
    if not (turn.seen.may_create and piece.requests):
        return turn.seen.may_create
    ticks = min(FIRST_RETRY_TICKS * 2 ** min(piece.requests - 1, 10), LONGEST_RETRY_TICKS)
    return turn.seen.now - max(piece.requested, piece.since) >= ticks * turn.seen.tick


def _reason_to_delete(turn: Turn, piece: Slice) -> str | None:
    state, job, outcome = turn.state, turn.seen.job, turn.state.outcome
    if not job:  # until it is abandoned, the pod may be in Pulumi's hands
        return "there is no job" if _is_abandoned(turn) and not state.attempt else None
    if piece.condition == "broken":
        return "it is dead"
    if piece.condition == "busy" and turn.waited(piece.since, REPAIR_TICKS):
        return "it has not recovered"
    if state.attempt:  # its hosts may be saving, for which they have only so long
        return None
    if piece.outdated:
        return "the stack asks for another kind"
    return None if not outcome or _is_held(turn, job, outcome, piece) else "the job has ended"


def _is_held(turn: Turn, job: Job, outcome: Outcome, piece: Slice) -> bool:
    return (
        outcome.kind in _HELD
        and piece.condition in BILLED
        and turn.seen.now - outcome.time < job.hold_minutes * 60
        and not spending.limit_reached(job, turn.state.account)
    )
