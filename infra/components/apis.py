"""The project's APIs. All its stacks share them, so destroying one leaves them on."""

from collections.abc import Iterable

import pulumi_gcp as gcp

from infra.components import Component


class Apis(Component):
    def __init__(self, project: str, services: Iterable[str]) -> None:
        super().__init__("apis")
        enabled = {
            service: gcp.projects.Service(
                service,
                project=project,
                service=f"{service}.googleapis.com",
                disable_on_destroy=False,
                opts=self.child(retain_on_delete=True),
            )
            for service in services
        }
        if "tpu" in enabled:
            # Google gives its agent the role that it needs.
            gcp.projects.ServiceIdentity(
                "tpu-agent",
                project=project,
                service="tpu.googleapis.com",
                opts=self.child(enabled["tpu"], retain_on_delete=True),
            )
        self.register_outputs({})
