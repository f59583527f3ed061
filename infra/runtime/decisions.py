"""What the controller does, as a pure function of what it sees."""

import copy
import dataclasses

from infra.runtime import attempts
from infra.runtime.protocol import Account, Host, Job, Outcome, Request, Slice, State
from infra.runtime.turn import Observation, Turn

# Patience, in ticks of five seconds.
GAP_TICKS = 12  # a longer pause in observations is our own absence, or the bucket's
SILENT_TICKS = 60  # a host that reported, and does so no more
BOOT_TICKS = 180  # a host that has never reported
REPAIR_TICKS = 360  # a slice that is neither well nor dead
JOBLESS_TICKS = 60  # the gap while Pulumi replaces the job, or until it first writes it
RELEASE_TICKS = 150  # hosts saving their last checkpoint
FIRST_RETRY_TICKS, LONGEST_RETRY_TICKS = 6, 120  # between requests for a slice

_BILLED = ("ready", "busy")
_HELD = ("finished", "failed", "diverged", "stalled")
_FINISHED_KEPT = 100


def decide(seen: Observation, before: State) -> Turn:
    """The next state, and the slices to create and to delete. `before` is left as it is."""
    turn = Turn(seen, copy.deepcopy(before))
    state, job = turn.state, seen.job
    if seen.now - before.updated > GAP_TICKS * seen.tick:
        state.watching_since = seen.now
    if job and seen.revision != state.revision:
        _take_up(turn, job)
    _follow_slices(turn)
    _count_cost(turn, before)
    if job:
        state.jobless_since = None
        _obey(turn, seen.request)
        _follow_progress(turn, job)
    else:
        _wait_for_job(turn)
    hosts = _live_hosts(turn)
    if job:
        _enforce_limits(turn, job, hosts)
    attempts.supervise(turn, hosts, abandoned=_is_abandoned(turn))
    _rent_or_release(turn)
    if state.outcome and state.outcome.kind == "finished":
        others = [work for work in state.finished if work != state.account.work]
        state.finished = [*others, state.account.work][-_FINISHED_KEPT:]
    state.updated, state.zone = seen.now, seen.pod.zone
    return turn


def has_ended(job: Job, state: State) -> bool:
    """Whether `job`, were it written now, would get no pod."""
    account = state.account if state.account.work == job.work else Account()
    return job.work in state.finished or _limit_reached(job, account) is not None


def _take_up(turn: Turn, job: Job) -> None:
    state = turn.state
    state.revision, state.run = turn.seen.revision, job.run
    if state.account.work != job.work:
        state.account, state.outcome = Account(job.work), None
    for piece in state.slices:
        piece.doomed, piece.requests = False, 0
    if job.work in state.finished:
        turn.end("finished", "The job had already finished.")
    else:
        _start_afresh(turn)
        turn.say(f"Taking up the job for {job.run}.")


def _start_afresh(turn: Turn) -> None:
    state = turn.state
    state.outcome, state.started, state.idle_seconds, state.failures = None, turn.seen.now, 0, 0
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


def _follow_slices(turn: Turn) -> None:
    state, now = turn.state, turn.seen.now
    remembered = {piece.name: piece for piece in state.slices}
    state.slices = []
    for found in turn.seen.slices:
        old = remembered.get(found.name) or Slice(found.name, "absent", since=now)
        is_another = bool(old.identity and found.identity) and found.identity != old.identity
        changed = is_another or found.condition != old.condition
        piece = dataclasses.replace(
            old,
            condition=found.condition,
            # Why a request was refused is known only from its answer, so that is kept.
            detail=found.detail or ("" if changed else old.detail),
            outdated=found.outdated,
            identity=found.identity,
            since=now if changed else old.since,
            doomed=old.doomed and found.condition != "absent" and not is_another,
            requests=0 if found.condition == "ready" else old.requests,
        )
        if changed or piece.detail != old.detail:
            turn.say(f"{piece.name} is {piece.condition}. {piece.detail}".strip())
        taken = old.condition in _BILLED and piece.condition not in _BILLED and not old.doomed
        if taken and turn.is_active and state.started != now:
            state.account.preemptions += 1
            state.failures = 0  # the hosts may have failed before the API knew why
        state.slices.append(piece)


def _count_cost(turn: Turn, before: State) -> None:
    seen, state = turn.seen, turn.state
    if not seen.job or seen.revision != before.revision:
        return  # `destroy` and a later `up` may lie between the two observations
    billed = {piece.name for piece in before.slices if piece.condition in _BILLED}
    seconds = max(0, seen.now - before.updated) if billed else 0
    state.account.seconds += seconds
    share = len(billed) / len(seen.pod.names)
    state.account.dollars += seconds / 3600 * seen.job.dollars_per_hour * share
    if state.watching_since != seen.now:
        state.idle_seconds += seconds


def _follow_progress(turn: Turn, job: Job) -> None:
    state, status = turn.state, turn.seen.run_status
    # Sampling has no steps: any output is its sign of life.
    progress = status.get("step") if job.config else sum(h.output_bytes for h in turn.seen.hosts)
    if progress is not None and progress > (state.progress or 0):
        state.idle_seconds = 0
    if (status.get("checkpoint") or 0) > (state.checkpoint or 0):
        state.failures = 0
    state.progress, state.checkpoint = progress, status.get("checkpoint")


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


def _live_hosts(turn: Turn) -> list[Host]:
    """The hosts that can be counted on. A slice that is short of them for too long is doomed."""
    pod, live = turn.seen.pod, []
    for index, piece in enumerate(turn.state.slices[: len(pod.names)]):
        if piece.condition in ("absent", "pending"):
            continue
        hosts = [host for host in turn.seen.hosts if host.slice == index]
        if piece.condition == "ready":  # older statuses may be those of the slice before it
            hosts = [host for host in hosts if host.updated >= piece.since]
        silent = [host for host in hosts if turn.waited(host.updated, SILENT_TICKS)]
        live += [host for host in hosts if host not in silent]
        short = len(hosts) - len(silent) < pod.hosts_per_slice
        if piece.condition == "ready" and short and turn.is_active:
            if silent:
                turn.doom(piece, f"{silent[0].name} has gone silent")
            elif turn.waited(max(piece.since, turn.state.started), BOOT_TICKS):
                turn.doom(piece, f"only {len(hosts)} of its {pod.hosts_per_slice} hosts came up")
    return live


def _enforce_limits(turn: Turn, job: Job, hosts: list[Host]) -> None:
    state = turn.state
    if limit := _limit_reached(job, state.account):
        turn.end("limit", limit)
    for host in hosts:
        if host.problem_since and turn.waited(max(host.problem_since, state.started), BOOT_TICKS):
            turn.end("failed", f"{host.name} cannot prepare the job. {host.problem}")
    if state.idle_seconds > job.stall_minutes * 60:
        turn.end(
            "stalled",
            f"The job made no progress for stall_minutes={job.stall_minutes:g}. "
            "See `meshpod logs`, and raise the setting if it was only slow.",
        )


def _limit_reached(job: Job, account: Account) -> str | None:
    if job.max_hours is not None and account.seconds >= job.max_hours * 3600:
        return f"The job reached max_hours={job.max_hours:g}. Raise it to go on."
    if job.max_dollars is not None and account.dollars >= job.max_dollars:
        return f"The job reached max_dollars={job.max_dollars:g}. Raise it to go on."
    return None


def _rent_or_release(turn: Turn) -> None:
    seen, state = turn.seen, turn.state
    for piece in state.slices:
        if piece.condition == "absent":
            if turn.is_active and piece.name in seen.pod.names and _may_ask(turn, piece):
                piece.requests, piece.requested = piece.requests + 1, seen.now
                turn.create.append(piece.name)
                turn.say(f"Asking for {piece.name}.")
            continue
        if piece.condition == "deleting":
            continue
        if reason := _reason_to_delete(turn, piece):
            turn.doom(piece, reason)
        if piece.doomed:
            turn.delete.append(piece.name)


def _may_ask(turn: Turn, piece: Slice) -> bool:
    if not piece.requests:
        return True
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
    if piece.outdated and not state.attempt:
        return "the stack asks for another kind"
    if outcome is None or (state.attempt and not turn.waited(outcome.time, RELEASE_TICKS)):
        return None
    return None if _is_held(turn, job, outcome, piece) else "the job has ended"


def _is_held(turn: Turn, job: Job, outcome: Outcome, piece: Slice) -> bool:
    return (
        outcome.kind in _HELD
        and piece.condition in _BILLED
        and turn.seen.now - outcome.time < job.hold_minutes * 60
        and not _limit_reached(job, turn.state.account)
    )
