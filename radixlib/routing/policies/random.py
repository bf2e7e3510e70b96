"""Uniform choice."""

from dataclasses import dataclass

from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import load
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("random")
@dataclass(frozen=True, kw_only=True)
class Random(RoutingPolicy):
    """Any eligible worker, with equal chances."""

    def _selector(self, role: Role) -> Selector:
        return load.Random()
