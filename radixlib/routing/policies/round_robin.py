"""Taking turns."""

from dataclasses import dataclass

from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import load
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("round_robin")
@dataclass(frozen=True, kw_only=True)
class RoundRobin(RoutingPolicy):
    """The eligible worker whose last turn is longest ago."""

    def _selector(self, role: Role) -> Selector:
        return load.RoundRobin()
