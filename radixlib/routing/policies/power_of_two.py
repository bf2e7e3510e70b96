"""The lighter of two random workers."""

from dataclasses import dataclass

from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import load
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("power_of_two")
@dataclass(frozen=True, kw_only=True)
class PowerOfTwo(RoutingPolicy):
    """The lighter of two distinct random workers.

    They are compared in KV usage if both have reported it lately, else in reported tokens, else in open routes.
    """

    def _selector(self, role: Role) -> Selector:
        return load.PowerOfTwo()
