"""What a first `pulumi up` still lacks: an engine, credentials, billing, permissions, quota."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import requests

from infra import credentials
from infra.project import Project
from infra.setup import quota
from infra.stack import CI_STACK, Place, place
from trainer.errors import UserError

# One for each service in which `up` creates something.
PERMISSIONS = (
    "artifactregistry.repositories.create",
    "compute.instances.create",
    "compute.networks.create",
    "iam.roles.create",
    "iam.serviceAccounts.actAs",
    "iam.serviceAccounts.create",
    "resourcemanager.projects.setIamPolicy",
    "serviceusage.services.enable",
    "storage.buckets.create",
    "tpu.nodes.create",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "missing", "unknown"]
    text: str


class Refused(Exception):
    """Google did not answer the question."""


def places(project: Project, stacks: Sequence[str]) -> list[Place]:
    found = []
    for stack in stacks:
        try:
            found += [] if stack == CI_STACK else [place(stack, project.config(stack))]
        except UserError as error:
            raise UserError(f"Stack {stack}: {error.message}") from None
    return found


def findings(project: str, stacks: Sequence[Place]) -> Iterator[Finding]:
    if any(not stack.settings.image for stack in stacks):
        yield _engine()
    try:
        permissions = _asking("permissions", lambda: [_permissions(project)])
    except UserError as error:
        yield Finding("missing", error.message)
        yield Finding("unknown", "billing, permissions and quota, until there are credentials")
        return
    yield Finding("ok", "credentials")
    yield from permissions
    yield from _asking("billing", lambda: [_billing(project)])
    yield from _asking("quota", lambda: _quota(project, stacks))


def _asking(subject: str, check: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return check()
    except Refused as refusal:
        return [Finding("unknown", f"{subject}: {refusal}")]


def _engine() -> Finding:
    import docker

    try:
        docker.from_env(timeout=10).close()  # it asks for the engine's version
    except docker.errors.DockerException:
        return Finding(
            "missing",
            "a container engine, to build the image. Start Docker, point DOCKER_HOST at Podman's "
            "socket, or set a stack's `image`.",
        )
    return Finding("ok", "a container engine")


def _permissions(project: str) -> Finding:
    path = f"v1/projects/{project}:testIamPermissions"
    held = _call("cloudresourcemanager", path, {"permissions": PERMISSIONS}).get("permissions", [])
    if lacking := [permission for permission in PERMISSIONS if permission not in held]:
        return Finding(
            "missing", f"permissions: {', '.join(lacking)}. Ask an owner of {project} for them."
        )
    return Finding("ok", "permissions")


def _billing(project: str) -> Finding:
    if _call("cloudbilling", f"v1/projects/{project}/billingInfo").get("billingEnabled"):
        return Finding("ok", "billing")
    return Finding(
        "missing", f"billing. Run `gcloud billing projects link {project} --billing-account ID`."
    )


def _quota(project: str, stacks: Sequence[Place]) -> list[Finding]:
    metrics = {service: _metrics(project, service) for service in {s.backend for s in stacks}}
    enough, short, unlisted = [], [], []
    for stack in stacks:
        needed, limit = quota.needed(stack), quota.limit(stack, metrics[stack.backend])
        if limit is None:
            unlisted.append(stack.name)
        elif limit < needed:
            short.append(f"{stack.name} ({limit:g} of {needed} in {stack.zone})")
        else:
            enough.append(stack.name)
    page = f"https://console.cloud.google.com/iam-admin/quotas?project={project}"
    found = [
        (enough, Finding("ok", f"quota for {', '.join(enough)}")),
        (short, Finding("missing", f"quota for {', '.join(short)}. Ask for more at {page}")),
        (unlisted, Finding("unknown", f"quota for {', '.join(unlisted)}. Look at {page}")),
    ]
    return [finding for names, finding in found if names]


def _metrics(project: str, service: str) -> list[dict[str, Any]]:
    path = f"v1beta1/projects/{project}/services/{service}.googleapis.com/consumerQuotaMetrics"
    metrics, token = [], None
    while True:
        page = _call("serviceusage", path, view="FULL", pageToken=token)
        metrics += page.get("metrics", [])
        if not (token := page.get("nextPageToken")):
            return metrics


def _call(api: str, path: str, body: Any = None, **query: str | None) -> dict[str, Any]:
    """The variable that moves an API's address is the one that gcloud reads."""
    variable = f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}"
    root = os.environ.get(variable, f"https://{api}.googleapis.com/")
    headers = {"Authorization": f"Bearer {credentials.access_token()}"}
    try:
        answer = requests.request(
            "POST" if body else "GET",
            root + path,
            params=query,
            json=body,
            headers=headers,
            timeout=30,
        )
        document = answer.json()
    except requests.RequestException as error:
        raise Refused(f"{root} did not answer ({type(error).__name__}).") from None
    if answer.status_code == 401:
        raise UserError(f"Google refuses the credentials. {credentials.LOGIN}")
    if not answer.ok:
        raise Refused(document.get("error", {}).get("message", answer.reason))
    return document
