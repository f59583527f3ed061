"""Finding a stack's quota among a service's metrics, which Google names in no regular way."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from infra.stack import Place

# Patterns for a metric's name and dimensions, in lower case and without punctuation.
_GENERATIONS = {
    "v2": "v2",
    "v3": "v3",
    "v4": "v4",
    "v5litepod": "v5lite|v5e",
    "v5p": "v5p(?!od)|ct5p",
    "v6e": "v6e|ct6e",
    "tpu7x": "7x",
    "a100-40gb": "a100(?!80)",
    "a100": "a10080",
    "h100": "h100(?!mega)",
}


def needed(place: Place) -> int:
    """The Cloud TPU API counts what a type's name counts; Compute Engine counts chips."""
    accelerator = place.accelerator
    if place.backend == "compute":
        return accelerator.chips
    return int(accelerator.name.rpartition("-")[2]) * accelerator.slices


def limit(place: Place, metrics: Iterable[Mapping[str, Any]]) -> float | None:
    """The most generous of the metrics that fit this pod; None if none does."""
    limits = [found for metric in metrics if (found := _limit(place, metric)) is not None]
    return max(limits, default=None)


def _limit(place: Place, metric: Mapping[str, Any]) -> float | None:
    """All of a metric's limits hold at once, and in each the most specific bucket applies."""
    values = []
    for quota in metric.get("consumerQuotaLimits", []):
        if buckets := list(_applicable(place, metric, quota.get("quotaBuckets", []))):
            bucket = max(buckets, key=lambda bucket: len(bucket.get("dimensions", {})))
            value = int(bucket.get("effectiveLimit", 0))
            values.append(math.inf if value < 0 else value)
    return min(values, default=None)


def _applicable(
    place: Place, metric: Mapping[str, Any], buckets: Iterable[Mapping[str, Any]]
) -> Iterator[Mapping[str, Any]]:
    for bucket in buckets:
        dimensions = dict(bucket.get("dimensions", {}))
        here = dimensions.pop("zone", place.zone), dimensions.pop("region", place.region)
        words = "".join([metric.get("displayName", ""), *dimensions.values()])
        if here == (place.zone, place.region) and _fits(place, re.sub(r"[\W_]", "", words.lower())):
            yield bucket


def _fits(place: Place, name: str) -> bool:
    generation = place.accelerator.generation
    if generation in ("v2", "v3") and ("pod" in name) != (place.accelerator.hosts > 1):
        return False
    return (
        bool(re.search(_GENERATIONS.get(generation, generation), name))
        and "serving" not in name
        and ("preemptible" in name) == (place.tariff in ("spot", "flex-start"))
        and bool(re.search("reserved|committed", name)) == (place.tariff == "reserved")
    )
