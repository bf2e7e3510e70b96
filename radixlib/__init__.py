"""The prefix cache and cache-aware router of LLM serving."""

from radixlib._core.prefix_index import PrefixIndex
from radixlib._core.route import Route
from radixlib._core.worker import Worker
from radixlib.errors import (
    CapacityError,
    ConfigError,
    EventError,
    LockError,
    NoWorkerError,
    RadixError,
    StaleNodeError,
    TraceError,
)
from radixlib.routing.breaker import CircuitBreaker
from radixlib.routing.event_index import EventIndex
from radixlib.routing.policy import RoutingPolicy, RoutingRequest, register_routing_policy
from radixlib.routing.registry import PolicyRegistry
from radixlib.routing.results import Candidate, RouterStats
from radixlib.routing.router import Router

__all__ = [
    "Candidate",
    "CapacityError",
    "CircuitBreaker",
    "ConfigError",
    "EventError",
    "EventIndex",
    "LockError",
    "NoWorkerError",
    "PolicyRegistry",
    "PrefixIndex",
    "RadixError",
    "Route",
    "Router",
    "RouterStats",
    "RoutingPolicy",
    "RoutingRequest",
    "StaleNodeError",
    "TraceError",
    "Worker",
    "register_routing_policy",
]
