"""What a pod's hosts are, in each back end's own terms. Nothing here depends on the job."""

import hashlib
import json
from typing import Any

from infra.stack import Place

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]  # the grants set the real limits

_LONGEST_FLEX_START_SECONDS = 7 * 24 * 3600
_LARGEST_COMPACT_GROUP = 150  # hosts


def fingerprint(place: Place) -> str:
    """Changes exactly when the pod has to be replaced."""
    hosts = tpu_node(place) if place.backend == "tpu" else instance_template(place)
    facts = [hosts, place.zone, place.names.nodes, place.accelerator.name, place.queued]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def tpu_node(place: Place) -> dict[str, Any]:
    """A `Node` of the Cloud TPU API, without its metadata and labels."""
    return {
        "acceleratorType": place.accelerator.name,
        "runtimeVersion": place.offer.runtime_version,
        "networkConfig": {
            "network": place.network,
            "subnetwork": place.subnetwork,
            "enableExternalIps": False,
        },
        "serviceAccount": {"email": place.names.trainer_account, "scope": SCOPES},
        "schedulingConfig": {
            "spot": place.tariff == "spot",
            "reserved": place.tariff == "reserved",
        },
        "tags": [place.names.prefix],
    }


def instance_template(place: Place) -> dict[str, Any]:
    """The arguments of an `InstanceTemplate`, without its name, metadata and labels."""
    accelerator, offer = place.accelerator, place.offer
    image_project, _, family = (offer.os_image or "").partition("/")
    template: dict[str, Any] = {
        "machine_type": (offer.machine_type or "").format(
            chips=accelerator.chips // accelerator.hosts
        ),
        "disks": [
            {
                "boot": True,
                "source_image": f"projects/{image_project}/global/images/family/{family}",
                "disk_type": offer.disk_type,
                "disk_size_gb": 100,
            }
        ],
        "network_interfaces": [{"subnetwork": place.subnetwork, "nic_type": "GVNIC"}],
        "service_account": {"email": place.names.trainer_account, "scopes": SCOPES},
        "scheduling": {"on_host_maintenance": "TERMINATE", **_scheduling(place)},
        "tags": [place.names.prefix],
    }
    if reservation := place.settings.reservation:
        named = {"key": "compute.googleapis.com/reservation-name", "values": [reservation]}
        affinity = {"type": "SPECIFIC_RESERVATION", "specific_reservation": named}
        template["reservation_affinity"] = affinity
    elif place.tariff == "flex-start":
        template["reservation_affinity"] = {"type": "NO_RESERVATION"}
    return template


def placement(place: Place) -> dict[str, Any]:
    """The arguments of the `ResourcePolicy` that keeps a slice's hosts together, if it has one."""
    accelerator, close = place.accelerator, {"type": "HIGH_THROUGHPUT"}
    if place.hosts_per_slice == 1:
        return {}
    if accelerator.platform == "tpu":
        return {"workload_policy": close | {"accelerator_topology": accelerator.topology}}
    if not accelerator.generation.startswith("a100"):
        return {"workload_policy": close}
    # A2 machines take only the older kind, which flex-start and reservations have no use for.
    if accelerator.hosts <= _LARGEST_COMPACT_GROUP and place.tariff in ("on-demand", "spot"):
        return {"group_placement_policy": {"collocation": "COLLOCATED", "max_distance": 2}}
    return {}


def _scheduling(place: Place) -> dict[str, Any]:
    if place.tariff == "spot":
        return {
            "provisioning_model": "SPOT",
            "preemptible": True,
            "automatic_restart": False,
            "instance_termination_action": "STOP",
        }
    if place.tariff == "flex-start":
        return {
            "provisioning_model": "FLEX_START",
            "automatic_restart": False,
            "instance_termination_action": "DELETE",
            "max_run_duration": {"seconds": _LONGEST_FLEX_START_SECONDS},
        }
    return {"provisioning_model": "STANDARD", "automatic_restart": True}
