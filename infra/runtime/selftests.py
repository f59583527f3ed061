"""The self-test that comes before the job on a new slice, and whom to blame when it fails."""

from infra.runtime.protocol import Attempt, Host
from infra.runtime.turn import GAP_TICKS, Turn
from trainer.errors import Exit

# For a host that hangs too hard for the test's own timeouts, which are in seconds too.
TIMEOUT_SECONDS = 900


def is_due(turn: Turn, hosts: list[Host]) -> bool:
    if all(piece.tested for piece in turn.state.slices[: len(turn.seen.pod.names)]):
        return False
    if not all(host.runs_selftest for host in hosts):
        _accept(turn, "Skipping the self-test: the hosts' agent is older than it.")
        return False
    return True


def judge(turn: Turn, attempt: Attempt, members: list[Host]) -> None:
    """Orders the attempt to end once there is a result, or once there can be none."""
    job = turn.seen.job
    ended = [host for host in members if host.attempt == attempt.id and host.exit_code is not None]
    is_fair = (
        job is not None
        and job.selftest_launch == attempt.launch
        and turn.is_active
        and turn.pod_is_sound
        and len(members) == len(attempt.boots)
        and not any(host.leaving for host in members)
    )
    if is_fair and [host.exit_code for host in ended] == [Exit.FINISHED] * len(members):
        _accept(turn, f"The self-test passed on {len(members)} hosts.")
    elif is_fair and any(_lacks_command(host) for host in ended):
        _accept(turn, "Skipping the self-test: the image has no `trainer selftest`.")
    elif not is_fair or (turn.follows_outage and any(host.exit_code for host in ended)):
        turn.say("The self-test was interrupted, and does not count.")
    elif blamed := _blame(turn, attempt, members, ended):
        _fail(turn, *blamed)
    else:
        return
    attempt.order = "kill"


def _lacks_command(host: Host) -> bool:
    return host.exit_code == Exit.MISTAKE and "No such command" in host.last_words


def _blame(
    turn: Turn, attempt: Attempt, members: list[Host], ended: list[Host]
) -> tuple[list[Host], str] | None:
    """The hosts at fault and the cause, once that can be told."""
    failed = [host for host in ended if host.exit_code != Exit.FINISHED]
    faulty = [host for host in failed if host.exit_code == Exit.HOST_FAILED] or [
        host for host in failed if host.exit_code != Exit.PEER_FAILED and not host.lost_peer
    ]
    if faulty:
        return faulty, _cause(faulty[0])
    if failed:
        attempt.waiting_since = attempt.waiting_since or turn.seen.now
    hanging = [host for host in members if host not in ended]
    if not hanging:
        return members, f"No single host is at fault. {_cause(failed[0])}"
    if attempt.waiting_since:  # the other hosts that only wait are about to give up too
        is_overdue = turn.waited(attempt.waiting_since, 2 * GAP_TICKS)
    else:
        is_overdue = turn.waited(attempt.started, TIMEOUT_SECONDS / turn.seen.tick)
    # One that has also stopped reporting may have been preempted, which the API will tell.
    if is_overdue and not any(turn.waited(host.updated, GAP_TICKS) for host in hanging):
        return hanging, "It hangs, and has given no result."
    return None


def _cause(host: Host) -> str:
    """The test's own message is its last line. A crash may need all the lines there are."""
    if host.exit_code in (Exit.HOST_FAILED, Exit.PEER_FAILED) and "Error: " in host.last_words:
        return host.last_words[host.last_words.index("Error: ") :].removeprefix("Error: ")
    return f"It exited with status {host.exit_code}: {host.last_words}"


def _accept(turn: Turn, remark: str) -> None:
    turn.say(remark)
    for piece in turn.state.slices:
        piece.tested, piece.failed_tests = True, 0


def _fail(turn: Turn, hosts: list[Host], cause: str) -> None:
    names = ", ".join(host.name for host in hosts[:4])
    names += f" and {len(hosts) - 4} more" if len(hosts) > 4 else ""
    failure = f"The self-test failed on {names}. {cause}"
    turn.say(failure)
    pieces = [turn.state.slices[index] for index in sorted({host.slice for host in hosts})]
    for piece in pieces:
        piece.failed_tests += 1
    if again := [piece.name for piece in pieces if piece.failed_tests > 1]:
        turn.end(
            "failed",
            f"{failure}\n{again[0]} had been replaced once already, so the pod is released. "
            "See `meshpod logs`; `meshpod resume` tries again.",
        )
        pieces = turn.state.slices  # a pod that does not work is not worth holding
    for piece in pieces:
        turn.doom(piece, "the self-test failed")
