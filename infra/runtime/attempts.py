"""The controller's decisions about the hosts: they start together, and they stop together."""

from infra.runtime.protocol import Attempt, Host, Job
from infra.runtime.turn import Turn
from trainer.errors import Exit

MOST_FAILURES = 6  # in a row, with no checkpoint between them
_FIRST_RETRY_TICKS = 2


def supervise(turn: Turn, hosts: list[Host], abandoned: bool) -> None:
    """`hosts` are those that are alive, in the order of their ranks."""
    if attempt := turn.state.attempt:
        members = [host for host in hosts if host.boot in attempt.boots]
        _judge(turn, attempt, members, abandoned)
        if attempt.order != "run" and not any(host.running for host in members):
            _close(turn, attempt)
    elif turn.seen.job and turn.is_active and _can_start(turn, turn.seen.job, hosts):
        _start(turn, turn.seen.job, hosts)


def _can_start(turn: Turn, job: Job, hosts: list[Host]) -> bool:
    """Waiting for every image keeps an uneven pull from outlasting JAX's own patience."""
    state, pod = turn.state, turn.seen.pod
    pause = _FIRST_RETRY_TICKS * 2 ** (state.failures - 1) * turn.seen.tick if state.failures else 0
    return (
        _pod_is_sound(turn)
        and turn.seen.now - state.failed >= pause
        and len(hosts) == pod.hosts_per_slice * len(pod.names)
        and all(
            host.prepared == job.launch and not (host.running or host.leaving) for host in hosts
        )
    )


def _pod_is_sound(turn: Turn) -> bool:
    slices = turn.state.slices[: len(turn.seen.pod.names)]
    return all(s.condition == "ready" and not (s.doomed or s.outdated) for s in slices)


def _start(turn: Turn, job: Job, hosts: list[Host]) -> None:
    turn.state.account.attempts += 1
    turn.state.attempt = Attempt(
        id=f"{turn.seen.now:.3f}",
        launch=job.launch,
        boots=[host.boot for host in hosts],
        coordinator=f"{hosts[0].address}:{hosts[0].port}",
        slices=len(turn.seen.pod.names),
    )
    turn.say(f"Starting attempt {turn.state.account.attempts} on {len(hosts)} hosts.")


def _judge(turn: Turn, attempt: Attempt, members: list[Host], abandoned: bool) -> None:
    job = turn.seen.job
    # A verdict stands even if the host that gave it has died since.
    ended = [h for h in turn.seen.hosts if h.attempt == attempt.id and h.exit_code is not None]
    if job and job.launch == attempt.launch:
        _take_verdict(turn, ended)
    crashed = [host for host in ended if host.exit_code not in (Exit.FINISHED, Exit.STOPPED)]
    if crashed and attempt.order == "run" and not any(host.leaving for host in members):
        attempt.failure = _last_words(crashed[0])
    # With a peer gone, nobody can save, and the rest would only wait for it.
    if crashed or len(members) < len(attempt.boots):
        cause = _last_words(crashed[0]) if crashed else "A host is gone."
        if attempt.order != "kill":
            turn.say(f"Ending the attempt on all hosts. {cause}")
        attempt.order = "kill"
    elif attempt.order == "run" and (
        abandoned
        or (job and (turn.state.outcome or job.launch != attempt.launch))
        or not _pod_is_sound(turn)
        or any(host.leaving for host in members)
        or any(host.exit_code == Exit.STOPPED for host in ended)
    ):
        attempt.order = "stop"
        turn.say("Stopping all hosts.")


def _take_verdict(turn: Turn, ended: list[Host]) -> None:
    for host in ended:
        if host.exit_code == Exit.FINISHED and host.rank == 0:
            turn.end("finished", "The job finished.")
        elif host.exit_code == Exit.MISTAKE:
            turn.end("failed", _last_words(host))
        elif host.exit_code == Exit.DIVERGED:
            turn.end("diverged", _last_words(host))


def _close(turn: Turn, attempt: Attempt) -> None:
    state = turn.state
    state.attempt = None
    if attempt.failure and _pod_is_sound(turn):
        state.failures, state.failed = state.failures + 1, turn.seen.now
        if state.failures >= MOST_FAILURES:
            turn.end("failed", f"{state.failures} attempts in a row failed. {attempt.failure}")


def _last_words(host: Host) -> str:
    return f"Host {host.rank} exited with status {host.exit_code}: {host.last_words}"
