"""`trainer chat`."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from trainer import api
from trainer.cli import options
from trainer.cli.inference import model_arguments
from trainer.errors import Exit, UserError
from trainer.inference.options import REPLY_TOKENS, Sampling
from trainer.io.console import say

if TYPE_CHECKING:
    from trainer.data.chat.template import Conversation
    from trainer.inference.session import InferenceSession

_CLEAR = "/clear"


@click.command()
@model_arguments
@click.option("--system", metavar="TEXT", help="A system message. Default: the template's own.")
@options.section_options(
    Sampling, samples=None, max_tokens={"default": REPLY_TOKENS, "help": "The longest reply."}
)
@options.placement_options
def chat(system: str | None, sampling: Sampling, **model: Any) -> None:
    """Talk to MODEL, whose replies appear as it writes them. Each line is one message.

    MODEL is a run, an export, or a Hugging Face folder or id. Ctrl-C stops a reply, /clear forgets
    the conversation, and Ctrl-D ends it.
    """
    from trainer.data.chat.prompts import as_prompt
    from trainer.inference.chat import Responder

    session = api.load(**model, exit_process=os._exit).session
    with session.running():
        Responder.of(session)
        typed = session.cluster.from_leader("terminal", sys.stdin.isatty)
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (with it, `input` can edit and recall lines)
        session.say(f"Ctrl-C stops a reply, {_CLEAR} forgets the conversation, and Ctrl-D ends it.")
    if not session.cluster.is_leader:  # the leader decides for all what Ctrl-C does
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    history: list[dict[str, Any]] = []
    while (line := _next_line(session, typed)) is not None:
        if line.strip() == _CLEAR:
            history.clear()
        elif line.strip():
            question = {"role": "user", "content": line}
            try:
                text, stopped = _answer(session, as_prompt([*history, question], system), sampling)
            except UserError as error:
                if not typed:
                    raise
                session.say(f"Error: {error.message}")
                continue
            if stopped and not typed:
                sys.exit(Exit.STOPPED)
            history += [question, {"role": "assistant", "content": text}]


def _next_line(session: "InferenceSession", typed: bool) -> str | None:
    """None at the end. No timeout runs meanwhile, since this operation expects nothing."""
    with session.running():
        return session.cluster.from_leader("message", _read_typed if typed else _read_piped)


def _read_typed() -> str | None:
    """Ctrl-C drops the line, as in a shell."""
    while True:
        try:
            if sys.stdout.isatty():
                return input("> ")
            click.echo("> ", nl=False, err=True)
            return input()
        except EOFError:
            say("")
            return None
        except KeyboardInterrupt:
            say("\nCtrl-D ends the chat.")


def _read_piped() -> str | None:
    try:
        line = sys.stdin.buffer.readline().decode("utf-8-sig")
    except UnicodeError:
        line = "\0"
    if "\0" in line:
        raise UserError("The standard input is not UTF-8 text. Convert it, as with iconv.")
    return line.rstrip("\r\n") if line else None


def _answer(
    session: "InferenceSession", conversation: "Conversation", sampling: Sampling
) -> tuple[str, bool]:
    """Prints the reply. Returns it, and whether Ctrl-C has stopped it."""
    from trainer.inference.chat import Responder

    pieces, text, stopped = Responder.of(session).reply(conversation, sampling), "", False
    with _noting_ctrl_c() as pressed, session.running():
        session.watchdog.expect("a reply")
        for piece in pieces:
            session.watchdog.expect("a reply")
            text += piece
            _show(session, piece)
            if stopped := session.cluster.from_leader("stop", pressed.is_set):
                break
        _show(session, "\n")
    return text, stopped


def _show(session: "InferenceSession", text: str) -> None:
    if session.cluster.is_leader:
        click.echo(text.encode(), nl=False)


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[threading.Event]:
    """An exception would strike between two tokens on one process, and within one on another."""
    pressed = threading.Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
