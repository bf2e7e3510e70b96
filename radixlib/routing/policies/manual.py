"""Sticky routing keys."""

import copy
from dataclasses import dataclass
from typing import ClassVar, Self, cast

from radixlib._core.arguments import check_int, check_number
from radixlib._specs import unknown_name
from radixlib._types import Role
from radixlib.routing._fleet.pool import Selector
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker
from radixlib.routing._selectors import keyed
from radixlib.routing.policy import RoutingPolicy, RoutingPolicySpec, build_policy, register_routing_policy

MODES = ("random", "min_load", "min_group", "delegate")


@register_routing_policy("manual")
@dataclass(frozen=True, kw_only=True)
class Manual(RoutingPolicy):
    """A `routing_key` stays on its worker, whoever joins. While that worker is ineligible it stays on a second one.

    A new key goes to a random worker, to the one with the fewest open routes (`min_load`), to the one with the fewest
    keys (`min_group`), or to the choice of the `fallback` policy (`delegate`), as requests without a key always do.
    A key is forgotten after `max_idle_secs` unused, or as the oldest beyond `max_keys`.
    """

    assignment_mode: str = "random"
    max_idle_secs: float = 14_400
    max_keys: int = 100_000
    fallback: RoutingPolicySpec = "random"

    _peer_options: ClassVar = {"eviction_interval_secs": None}

    def __post_init__(self) -> None:
        if self.assignment_mode not in MODES:
            raise unknown_name("assignment_mode", self.assignment_mode, MODES)
        check_number(self.max_idle_secs, "max_idle_secs")
        check_int(self.max_keys, "max_keys", 1)
        object.__setattr__(self, "fallback", build_policy(self.fallback))

    def clone(self) -> Self:
        twin = copy.copy(self)
        object.__setattr__(twin, "fallback", self._fallback.clone())
        return twin

    def on_worker_added(self, worker: Worker) -> None:
        self._fallback.on_worker_added(worker)

    def on_worker_removed(self, worker: Worker) -> None:
        self._fallback.on_worker_removed(worker)

    def on_first_token(self, route: Route) -> None:
        self._fallback.on_first_token(route)

    def on_route_ended(self, route: Route) -> None:
        self._fallback.on_route_ended(route)

    @property
    def _fallback(self) -> RoutingPolicy:
        return cast(RoutingPolicy, self.fallback)

    def _listens_to(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Manual, hook) or self._fallback._listens_to(hook)

    def _selector(self, role: Role) -> Selector:
        return keyed.Manual(self._fallback._compile(role), self.assignment_mode, self.max_idle_secs, self.max_keys)
