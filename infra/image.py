"""The container image: tagged by its content, built and pushed only if the registry lacks it."""

import hashlib
import io
import json
import sys
import tarfile
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import trainer
from infra import registry
from infra.project import PACKAGE
from infra.stack import Place
from trainer.errors import UserError

NOT_BUILT = "sha256:" + "0" * 64  # stands for the digest in a preview


def image_for(place: Place, repository: str, preview: bool) -> str:
    """The stack's image, by digest. `repository` is the address of the stack's registry."""
    if ready := place.settings.image:
        name, version = registry.split(ready)
        digest = version if version.startswith("sha256:") else registry.digest(name, version)
        if digest is None:
            raise UserError(f"There is no image {ready}. Push it, or remove the image setting.")
        return f"{name}@{digest}"
    name, arguments = f"{repository}/trainer", build_arguments(place)
    files = context(arguments["PLATFORM"])
    tag = content_tag(files, arguments)
    digest = registry.digest(name, tag)
    if digest is None and not preview:
        build_and_push(name, tag, files, arguments)
        digest = registry.digest(name, tag)
        if digest is None:
            raise UserError(f"{name}:{tag} was pushed, yet the registry lacks it. Run `up` again.")
    return f"{name}@{digest or NOT_BUILT}"


def build_arguments(place: Place) -> dict[str, str]:
    build = place.settings.build
    platform = build.platform or ("cuda" if place.accelerator.platform == "gpu" else "tpu")
    return {**build.args, "BASE": build.base, "PLATFORM": platform}


def context(platform: str) -> dict[str, bytes]:
    """The build's files by name. They come from the package, so no clone is needed."""
    in_wheel = PACKAGE / "images"
    images = in_wheel if in_wheel.is_dir() else PACKAGE.parent / "images"
    names = ("Dockerfile", f"requirements-{platform}.txt")
    files = {f"images/{name}": images / name for name in names}
    files["infra/__init__.py"] = PACKAGE / "__init__.py"
    for folder in (Path(trainer.__file__).parent, PACKAGE / "runtime"):
        for file in folder.rglob("*"):
            if file.suffix in (".py", ".yaml", ".sh", ".html", ".css", ".js"):
                files[file.relative_to(PACKAGE.parent).as_posix()] = file
    return {name: files[name].read_bytes() for name in sorted(files)}


def content_tag(files: Mapping[str, bytes], arguments: Mapping[str, str]) -> str:
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return hashlib.sha256(json.dumps([sums, arguments], sort_keys=True).encode()).hexdigest()[:24]


def build_and_push(
    name: str, tag: str, files: Mapping[str, bytes], arguments: Mapping[str, str]
) -> None:
    import docker
    import requests

    try:
        engine = docker.from_env(timeout=3600).api
    except docker.errors.DockerException as error:
        raise UserError(
            f"Building the image needs a container engine, and none answered ({error}). Start "
            "Docker, point DOCKER_HOST at Podman's socket, or name a ready image with `image`."
        ) from None
    try:
        print(f"Building {name}:{tag}", file=sys.stderr)
        steps = engine.build(
            fileobj=_archive(files),
            custom_context=True,
            dockerfile="images/Dockerfile",
            tag=f"{name}:{tag}",
            buildargs=dict(arguments),
            platform="linux/amd64",
            network_mode="host",
            forcerm=True,
            decode=True,
        )
        _follow("Building the image", steps)
        print(f"Pushing {name}:{tag}", file=sys.stderr)
        login = registry.credentials(name)
        auth = {"username": login[0], "password": login[1]} if login else None
        _follow("Pushing the image", engine.push(name, tag, True, auth, decode=True))
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise UserError(f"The container engine failed: {error}. No pod was rented.") from None


def _archive(files: Mapping[str, bytes]) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    buffer.seek(0)
    return buffer


def _follow(doing: str, events: Iterable[Mapping[str, Any]]) -> None:
    """The engine answers 200 and then reports a failure inside its stream."""
    recent: deque[str] = deque(maxlen=15)
    for event in events:
        if error := event.get("error") or event.get("errorDetail", {}).get("message"):
            raise UserError(f"{doing} failed: {error.strip()}\n{''.join(recent)}".strip())
        if "stream" in event:
            recent.append(event["stream"])
