"""Serves the rules to the Pulumi engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pulumi_policy as policy
from pulumi_policy.proxy import UnknownValueError

from infra.policy import rules


def serve(folder: Path) -> None:
    def declared(resource: Any) -> rules.Declared:
        return rules.Declared(resource.resource_type, resource.name, _known(resource.props))

    def for_resources(rule: Callable[[rules.Declared], Iterator[str]]) -> policy.Policy:
        return _policy(policy.ResourceValidationPolicy, rule, lambda args: rule(declared(args)))

    def cost(args: policy.ResourceValidationArgs) -> Iterator[str]:
        stack = args.urn.removeprefix("urn:pulumi:").partition("::")[0]
        return rules.cost_ceiling(declared(args), rules.ceiling(folder, stack))

    def regions(args: policy.StackValidationArgs) -> Iterator[str]:
        return rules.one_region([declared(resource) for resource in args.resources])

    policy.PolicyPack(
        name="meshpod",
        enforcement_level=policy.EnforcementLevel.MANDATORY,
        policies=[
            *map(for_resources, rules.RESOURCE_RULES),
            _policy(policy.ResourceValidationPolicy, rules.cost_ceiling, cost),
            _policy(policy.StackValidationPolicy, rules.one_region, regions),
        ],
    )


def _policy(kind: Any, rule: Any, check: Callable[[Any], Iterator[str]]) -> Any:
    def validate(args: Any, report: Callable[[str], None]) -> None:
        for message in check(args):
            report(message)

    return kind(rule.__name__.replace("_", "-"), rule.__doc__, validate)


def _known(value: Any) -> Any:
    """Reading an unknown value would make the engine skip the whole policy for this resource."""
    if isinstance(value, str) or not isinstance(value, Mapping | Sequence):
        return value
    known = {}
    for key in value if isinstance(value, Mapping) else range(len(value)):
        try:
            known[key] = _known(value[key])
        except UnknownValueError:
            continue
    return known if isinstance(value, Mapping) else list(known.values())
