"""How a command ends. A supervisor reads the exit status to decide whether to try again."""

import difflib
import enum
from collections.abc import Iterable

import click


class Exit(enum.IntEnum):
    FINISHED = 0
    FAILED = 1  # worth another try
    MISTAKE = 2  # the same command would fail the same way
    DIVERGED = 65  # the loss is not finite
    PEER_FAILED = 69  # the self-test found nothing wrong here, and another host did not follow
    HOST_FAILED = 70  # the self-test found a fault on this host
    STOPPED = 75  # asked to stop, and saved first


class UserError(click.ClickException):
    """A mistake that the user can fix. It is shown as one message, with no traceback."""

    exit_code = Exit.MISTAKE


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or all of them when none is near."""
    known = sorted(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."
