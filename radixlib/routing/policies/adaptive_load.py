"""Random choice by free KV memory, as in LightLLM."""

from dataclasses import dataclass

from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._selectors import load
from radixlib.routing.policy import RoutingPolicy, register_routing_policy


@register_routing_policy("adaptive_load")
@dataclass(frozen=True, kw_only=True)
class AdaptiveLoad(RoutingPolicy):
    """A random worker, with a chance in proportion to `max(1 - KV usage, 0.02)`.

    Without a fresh report, usage is the prompts of its open routes over its capacity, or 0 if that is unknown.
    """

    def _selector(self, role: Role) -> Selector:
        return load.AdaptiveLoad()
