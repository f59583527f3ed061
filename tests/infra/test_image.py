"""The image's tag, build and push. A rehearsal with containers builds the real Dockerfile."""

import re
import socket
import tomllib

import pytest

from infra import image, registry
from infra.rehearsal.containers import containers
from infra.rehearsal.server import Response, Server
from tests.stacks import IMAGE, ROOT, stack, tool
from trainer.errors import UserError

DIGEST = "sha256:" + "d" * 64


class TokenRegistry(Server):
    """Holds team/trainer:v1, and asks even anonymous readers for a token, as public ones do."""

    def __init__(self):
        manifest = ("GET", r"/v2/(.+)/manifests/(.+)", self.manifest)
        super().__init__([manifest, ("GET", "/token", lambda request: {"token": "granted"})])
        self._listener.RequestHandlerClass = type(
            "Heads", (handler := self._listener.RequestHandlerClass,), {"do_HEAD": handler.respond}
        )

    def answer(self, request):
        request.method = "GET"
        return super().answer(request)

    def manifest(self, request, name, tag):
        if request.headers["Authorization"] != "Bearer granted":
            challenge = f'Bearer realm="{self.url}/token",scope="repository:{name}:pull"'
            return Response(status=401, headers={"WWW-Authenticate": challenge})
        found = (name, tag) == ("team/trainer", "v1")
        return Response(status=200 if found else 404, headers={"Docker-Content-Digest": DIGEST})


@pytest.fixture
def host(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with TokenRegistry() as server:
        yield server.address


def tag(place, **changed):
    arguments = image.build_arguments(place)
    return image.content_tag(image.context(arguments["PLATFORM"]) | changed, arguments)


def test_the_tag_follows_the_content_and_nothing_else():
    same = {tag(stack("v3-8")), tag(stack("v6e-16", max_hours=2))}
    others = [stack("a100-8"), stack(build={"base": "other"}), stack(build={"platform": "cpu"})]
    assert len(same) == 1
    assert len({*same, *map(tag, others), tag(stack(), **{"trainer/cli.py": b""})}) == 5


def test_the_context_has_what_the_dockerfile_copies_and_no_more():
    files = image.context("cuda")
    dockerfile = files["images/Dockerfile"].decode().replace("${PLATFORM}", "cuda")
    copied = re.findall(r"^COPY (\S+)", dockerfile, re.MULTILINE)
    assert all(any(name.startswith(source) for name in files) for source in copied)
    assert [name for name in files if not name.startswith(tuple(copied))] == ["images/Dockerfile"]
    sources = {path for path in (ROOT / "trainer").rglob("*.*") if "__pycache__" not in path.parts}
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= files.keys()


@pytest.mark.parametrize(
    ("platform", "plugin"), [("cpu", "jaxlib"), ("tpu", "libtpu"), ("cuda", "jax-cuda12-plugin")]
)
def test_the_pins_cover_the_trainer_and_the_controller(platform, plugin):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["controller"]
    pins = (ROOT / f"images/requirements-{platform}.txt").read_text()
    pinned = set(re.findall(r"^([\w-]+)==", pins, re.MULTILINE))
    assert {plugin, *(re.match(r"[\w-]+", name)[0] for name in wanted)} <= pinned
    assert not pinned & {"pulumi", "tensorflow", "torch"}


def test_a_ready_image_is_deployed_by_its_digest(host):
    assert image.image_for(stack(image=IMAGE), "unused", False) == IMAGE
    found = image.image_for(stack(image=f"{host}/team/trainer:v1"), "unused", False)
    assert found == f"{host}/team/trainer@{DIGEST}"
    with pytest.raises(UserError, match="There is no image"):
        image.image_for(stack(image=f"{host}/team/trainer"), "unused", True)


def test_only_a_build_needs_an_engine(host):
    assert image.image_for(stack(), f"{host}/new", preview=True).endswith(image.NOT_BUILT)
    with pytest.raises(UserError, match="needs a container engine"):
        image.image_for(stack(), f"{host}/new", preview=False)


def test_googles_token_goes_only_to_google(monkeypatch):
    monkeypatch.setattr(registry.google, "access_token", lambda: "token")
    assert registry.credentials("us-central1-docker.pkg.dev/a/b") == ("oauth2accesstoken", "token")
    for name in ("x.pkg.dev.invalid/a", "notgcr.io/a", "registry.invalid/a.pkg.dev/b"):
        assert registry.credentials(name) is None


@pytest.mark.slow
def test_a_real_engine_builds_once_and_its_failures_are_seen(tmp_path, monkeypatch, capsys):
    for program in [tool("podman"), tool("docker-registry")]:
        (tmp_path / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(tmp_path))  # so that the machine's own Docker is left alone
    settings = tmp_path / "containers.conf"
    settings.write_text('[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(settings))
    files = {"images/Dockerfile": b"FROM scratch\nCOPY words /\n", "words": b"first"}
    monkeypatch.setattr(image, "context", lambda platform: files)
    with containers(tmp_path) as found, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        def deploy(preview=False):
            return image.image_for(stack(), f"{found.registry}/stack", preview)

        first = deploy()
        assert deploy() == deploy(preview=True) == first and image.NOT_BUILT not in first
        assert capsys.readouterr().err.count("Building") == 1
        files["words"] = b"second"
        assert deploy() != first
        with pytest.raises(UserError, match="Pushing the image failed"):
            image.build_and_push(f"127.0.0.1:{deaf.getsockname()[1]}/a", "tag", files, {})
        del files["words"]
        with pytest.raises(UserError, match="Building the image failed"):
            deploy()
