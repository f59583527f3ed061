"""The `docker` command on a rehearsed VM. It runs as a script, on the standard library alone.

With an engine, it passes each command on, fitted to a machine that many VMs share. Without one,
a container is a process of this Python.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

# What this machine may not have to give, and what only an accelerator needs.
_DROPPED = ("--ulimit", "--gpus", "--shm-size", "--privileged")


def main(folder: Path, verb: str, arguments: list[str]) -> None:
    vm = json.loads((folder / "vm.json").read_text())
    for option in arguments:  # JAX's coordinator would listen on every interface
        if option.startswith("--env=TRAINER_COORDINATOR="):
            vm["variables"]["JAX_COORDINATOR_BIND_ADDRESS"] = option.rpartition("=")[2]
    if verb == "login":
        _ask(f"{vm['url']}/login", token=sys.stdin.read().strip())
    elif verb == "pull":
        _ask(f"{vm['url']}/pull", image=arguments[-1])
        if vm["engine"]:
            sys.exit(subprocess.call([vm["engine"], verb, *arguments]))
    elif vm["engine"]:
        _pass_on(vm, verb, arguments)
    elif verb == "run":
        _run(vm, folder, arguments)
    else:
        _signal(folder, signal.SIGTERM if verb == "kill" else signal.SIGKILL)


def _ask(url: str, **query: str) -> None:
    try:
        urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(query)}", timeout=60)
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])


def _pass_on(vm: dict[str, Any], verb: str, arguments: list[str]) -> None:
    names = ("meshpod-trainer", "meshpod-controller")
    kept = [vm["container"] if a in names else a for a in arguments if not a.startswith(_DROPPED)]
    if verb == "run":
        image = kept.index("python") - 1
        kept[image:image] = [f"--env={key}={value}" for key, value in vm["variables"].items()]
    elif verb == "rm" and Path(vm["engine"]).name == "podman":
        kept.insert(0, "--time=0")  # as Docker does
    os.execv(vm["engine"], [vm["engine"], verb, *kept])


def _run(vm: dict[str, Any], folder: Path, arguments: list[str]) -> None:
    start = arguments.index("python")
    given = [option[6:] for option in arguments[:start] if option.startswith("--env=")]
    variables = dict(variable.split("=", 1) for variable in given if "=" in variable)
    module, *rest = arguments[start + 2 :]
    command = vm["trainer"] if module == "trainer" else [sys.executable, "-m", module]
    (folder / "container.pid").write_text(str(os.getpid()))
    os.chdir(folder)  # away from the agent's own copy of the package
    os.execve(command[0], [*command, *rest], os.environ | variables | vm["variables"])


def _signal(folder: Path, number: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        process = int((folder / "container.pid").read_text())
        if os.getpgid(process) == os.getpgrp():  # and not a stranger that got its number
            os.kill(process, number)
            return
    sys.exit("No such container.")


if __name__ == "__main__":
    main(Path(os.environ["MESHPOD_REHEARSED_VM"]), sys.argv[1], sys.argv[2:])
