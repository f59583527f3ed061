"""The controller's decisions about the hosts: they start together, and they stop together."""

import math

from infra.runtime import selftests
from infra.runtime.protocol import Attempt, Host, Job
from infra.runtime.turn import RELEASE_TICKS, Turn
from trainer.errors import Exit

MOST_FAILURES = 6  # in a row, with no checkpoint between them
_FIRST_RETRY_TICKS = 2


def supervise(turn: Turn, hosts: list[Host], abandoned: bool) -> None:
    """`hosts` are those that are alive, in the order of their ranks."""
    if attempt := turn.state.attempt:
        members = [host for host in hosts if host.boot in attempt.boots]
        if attempt.order != "run":  # only now is it certain that the hosts can read the order
            attempt.ending_since = attempt.ending_since or turn.seen.now
        if not attempt.selftest:
            _judge(turn, attempt, members, abandoned)
        elif attempt.order == "run" and (turn.seen.hosts_known or not turn.is_active):
            selftests.judge(turn, attempt, members)
        if attempt.order != "run":
            _await_end(turn, attempt, members)
    elif turn.seen.job and turn.is_active and _can_start(turn, turn.seen.job, hosts):
        _start(turn, turn.seen.job, hosts)


def _can_start(turn: Turn, job: Job, hosts: list[Host]) -> bool:
    """Waiting for every image keeps an uneven pull from outlasting JAX's own timeout."""
    state, pod = turn.state, turn.seen.pod
    pause = _FIRST_RETRY_TICKS * 2 ** (state.failures - 1) * turn.seen.tick if state.failures else 0
    return (
        turn.pod_is_sound
        and turn.seen.now - state.failed >= pause
        and len(hosts) == pod.hosts_per_slice * len(pod.names)
        and all(
            host.prepared == job.launch and not (host.running or host.leaving) for host in hosts
        )
    )


def _start(turn: Turn, job: Job, hosts: list[Host]) -> None:
    selftest = selftests.is_due(turn, hosts)
    turn.state.attempt = Attempt(
        id=f"{turn.seen.now:.3f}",
        launch=job.selftest_launch if selftest else job.launch,
        boots=[host.boot for host in hosts],
        coordinator=f"{hosts[0].address}:{hosts[0].port}",
        slices=len(turn.seen.pod.names),
        selftest=selftest,
    )
    if selftest:
        turn.say(f"Starting the self-test on {len(hosts)} hosts.")
    else:
        turn.state.account.attempts += 1
        turn.say(f"Starting attempt {turn.state.account.attempts} on {len(hosts)} hosts.")


def _judge(turn: Turn, attempt: Attempt, members: list[Host], abandoned: bool) -> None:
    job = turn.seen.job
    # A verdict stands even if the host that gave it has died since.
    ended = [h for h in turn.seen.hosts if h.attempt == attempt.id and h.exit_code is not None]
    if job and job.launch == attempt.launch:
        _take_verdict(turn, ended)
    crashed = [host for host in ended if host.exit_code not in (Exit.FINISHED, Exit.STOPPED)]
    crashed.sort(key=lambda host: host.lost_peer)  # the cause before its consequences
    if crashed and attempt.order == "run" and not any(host.leaving for host in members):
        attempt.failure = _last_words(crashed[0])
    # With a peer gone, nobody can save, and the rest would only wait for it.
    if crashed or (turn.seen.hosts_known and len(members) < len(attempt.boots)):
        cause = _last_words(crashed[0]) if crashed else "A host is gone."
        if attempt.order != "kill":
            turn.say(f"Ending the attempt on all hosts. {cause}")
        attempt.order = "kill"
    elif attempt.order == "run" and (
        abandoned
        or (job and (turn.state.outcome or job.launch != attempt.launch))
        or not turn.pod_is_sound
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


def _await_end(turn: Turn, attempt: Attempt, members: list[Host]) -> None:
    """The hosts have the same time for their last save, whatever is asked for meanwhile."""
    running = [host for host in members if host.running]
    if turn.seen.hosts_known and not running and _have_answered(attempt, members):
        _close(turn, attempt)
    elif attempt.ending_since and turn.waited(attempt.ending_since, RELEASE_TICKS):
        for host in running:
            turn.doom(turn.state.slices[host.slice], f"the trainer on {host.name} does not end")
        _close(turn, attempt)


def _have_answered(attempt: Attempt, members: list[Host]) -> bool:
    """A status from before the order may be that of a host that has started since, and saves."""
    since = attempt.ending_since or math.inf
    return attempt.order == "kill" or all(
        host.attempt == attempt.id or host.updated >= since for host in members
    )


def _close(turn: Turn, attempt: Attempt) -> None:
    state = turn.state
    state.attempt = None
    if not attempt.selftest and attempt.started >= state.started:
        state.unsaved_attempts += 1
    if attempt.failure and turn.pod_is_sound:
        state.failures, state.failed = state.failures + 1, turn.seen.now
        if state.failures >= MOST_FAILURES:
            turn.end("failed", f"{state.failures} attempts in a row failed. {attempt.failure}")


def _last_words(host: Host) -> str:
    return f"Host {host.rank} exited with status {host.exit_code}: {host.last_words}"
