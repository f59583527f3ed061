"""meshpod installed outside the checkout, from the files as they stand, committed or not."""

import site
import subprocess
import sys
import venv

from tests.manual import ROOT

PIP = sys.executable, "-m", "pip"


def from_wheel(folder):
    _run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return _install(folder / "environment", *folder.glob("*.whl"))


def with_dependencies(folder, extra):
    """A real install of the wheel, by the pip that this Python ships."""
    _run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    venv.create(folder / "environment", symlinks=True, with_pip=True)
    [wheel], programs = folder.glob("*.whl"), folder / "environment/bin"
    _run(programs / "pip", "install", "--quiet", "--no-compile", f"{wheel}[{extra}]")
    return programs


def from_git_url(folder):
    repository = folder / "meshpod.git"
    _run("git", "init", "--bare", repository)
    git = "git", f"--git-dir={repository}", f"--work-tree={ROOT}"
    _run(*git, "add", "--all", ROOT)
    _run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "All")
    return _install(folder / "environment", f"git+{repository.as_uri()}")


def _install(folder, source):
    """Returns the folder of its programs."""
    venv.create(folder, symlinks=True)
    _run(*PIP, "--python", folder / "bin/python", "install", "--no-deps", source)
    # The dependencies are this environment's; its link to the clone is a .pth, which is not read.
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return folder / "bin"


def _run(*command):
    subprocess.run(command, check=True, timeout=600)
