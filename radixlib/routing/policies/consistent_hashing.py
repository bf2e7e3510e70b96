"""A hash ring over routing keys."""

from dataclasses import dataclass

from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import keyed
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("consistent_hashing")
@dataclass(frozen=True, kw_only=True)
class ConsistentHashing(RoutingPolicy):
    """The worker that `routing_key` hashes to, on a ring that is the same in every process. No key: the lightest."""

    def _selector(self, role: Role) -> Selector:
        return keyed.ConsistentHashing()
