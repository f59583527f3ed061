"""Buckets and their objects, in memory, with Cloud Storage's generations and preconditions."""

import base64
import dataclasses
import datetime
import hashlib
import threading
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c

from infra.rehearsal.server import ApiError


@dataclasses.dataclass(frozen=True)
class Object:
    content: bytes
    resource: dict[str, Any]  # what the JSON API says of it

    @property
    def hashes(self) -> str:
        return f"crc32c={self.resource['crc32c']},md5={self.resource['md5Hash']}"


class Bucket:
    def __init__(self, name: str, location: str, **properties: Any) -> None:
        self.name = name
        self.resource = {
            "kind": "storage#bucket",
            "id": name,
            "name": name,
            "location": location.upper(),
            "locationType": "region" if "-" in location else "multi-region",
            "storageClass": "STANDARD",
            "metageneration": "1",
            **properties,
        }
        self.objects: dict[str, Object] = {}
        self._lock = threading.Lock()
        self._generation = 0

    def get(self, name: str, conditions: Mapping[str, str] | None = None) -> Object:
        item, conditions = self.objects.get(name), conditions or {}
        generation = item and item.resource["generation"]
        if item is None or conditions.get("generation", generation) != generation:
            raise ApiError(404, f"No such object: {self.name}/{name}")
        self._require(name, conditions, unchanged=304)
        return item

    def put(
        self,
        name: str,
        content: bytes,
        conditions: Mapping[str, str] | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> Object:
        given = given or {}
        checksums = {
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
        }
        for kind, checksum in checksums.items():
            if (given.get(kind) or checksum) != checksum:
                raise ApiError(400, f"Provided {kind} doesn't match calculated {kind}.")
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        with self._lock:
            self._require(name, conditions or {})
            self._generation = max(self._generation + 1, time.time_ns() // 1000)
            resource = {
                "kind": "storage#object",
                "id": f"{self.name}/{name}/{self._generation}",
                "bucket": self.name,
                "name": name,
                "size": str(len(content)),
                "generation": str(self._generation),
                "metageneration": "1",
                "etag": str(self._generation),
                "contentType": given.get("contentType") or "application/octet-stream",
                "storageClass": "STANDARD",
                "timeCreated": now,
                "updated": now,
                **checksums,
                **({"metadata": given["metadata"]} if given.get("metadata") else {}),
            }
            item = self.objects[name] = Object(content, resource)
        return item

    def delete(self, name: str, conditions: Mapping[str, str] | None = None) -> None:
        with self._lock:
            self.get(name, conditions)
            del self.objects[name]

    def below(self, prefix: str) -> dict[str, Object]:
        with self._lock:
            found = {name: item for name, item in self.objects.items() if name.startswith(prefix)}
        return dict(sorted(found.items()))

    def listing(self, query: Mapping[str, str]) -> dict[str, Any]:
        """One page of objects.list."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries: dict[str, Object | None] = {}  # None for a folder
        for name, item in self.below(prefix).items():
            if query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                entries[name if cut < 0 else name[: cut + 1]] = item if cut < 0 else None
        names = [name for name in entries if name > query.get("pageToken", "")]
        page = names[: min(1000, int(query.get("maxResults", 1000)))]
        listing = {
            "kind": "storage#objects",
            "items": [entry.resource for name in page if (entry := entries[name])],
            "prefixes": [name for name in page if entries[name] is None],
            "nextPageToken": len(page) < len(names) and page[-1],
        }
        return {key: value for key, value in listing.items() if value}

    def _require(self, name: str, conditions: Mapping[str, str], unchanged: int = 412) -> None:
        item = self.objects.get(name)
        generation = item.resource["generation"] if item else "0"
        if conditions.get("ifGenerationMatch", generation) != generation:
            raise ApiError(412, "At least one of the pre-conditions you specified did not hold.")
        if conditions.get("ifGenerationNotMatch") == generation:
            raise ApiError(unchanged, "The object has that generation.")
