"""The prefix cache and cache-aware router of LLM serving."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from radixlib import events as events
from radixlib import gateway as gateway
from radixlib import integrations as integrations
from radixlib._types import Namespace, Outcome, Role, Tokens
from radixlib.cache._layers.transfers import Transfer
from radixlib.cache._store.node import Node
from radixlib.cache._store.results import EvictResult, InsertResult, MatchResult
from radixlib.cache.eviction import EvictionPolicy, register_eviction_policy
from radixlib.cache.eviction.policy import EvictionSpec
from radixlib.cache.eviction.return_model import ReturnModel, Visit
from radixlib.cache.host_tier import HostTier
from radixlib.cache.lease import Lease
from radixlib.cache.locks import DecLockRefParams, DecLockRefResult, IncLockRefResult
from radixlib.cache.manager import CacheManager
from radixlib.cache.media import with_media
from radixlib.cache.radix_cache import RadixCache
from radixlib.cache.scheduling import longest_prefix_first
from radixlib.cache.stats import CacheStats
from radixlib.cache.view import CacheView
from radixlib.cache.work_queue import WorkQueue
from radixlib.errors import (
    CapacityError,
    ConfigError,
    EventError,
    LockError,
    NoWorkerError,
    RadixError,
    StaleNodeError,
    TraceError,
    UpdateError,
)
from radixlib.routing._fleet.route import Route
from radixlib.routing._fleet.worker import Worker
from radixlib.routing.breaker import CircuitBreaker
from radixlib.routing.event_index import EventIndex
from radixlib.routing.fair_share import FairShare
from radixlib.routing.policy import RoutingPolicy, RoutingPolicySpec, RoutingRequest, register_routing_policy
from radixlib.routing.prefix_index import PrefixIndex
from radixlib.routing.queue import RouteQueue, Ticket
from radixlib.routing.registry import PolicyRegistry
from radixlib.routing.results import Candidate, RouterStats, WorkerStats
from radixlib.routing.router import Router

__version__ = "0.3.0"

__all__ = [
    "CacheManager",
    "CacheStats",
    "CacheView",
    "Candidate",
    "CapacityError",
    "CircuitBreaker",
    "ConfigError",
    "DecLockRefParams",
    "DecLockRefResult",
    "EventError",
    "EventIndex",
    "EvictResult",
    "EvictionPolicy",
    "EvictionSpec",
    "FairShare",
    "HostTier",
    "IncLockRefResult",
    "InsertResult",
    "Lease",
    "LockError",
    "MatchResult",
    "Namespace",
    "NoWorkerError",
    "Node",
    "Outcome",
    "PolicyRegistry",
    "PrefixIndex",
    "RadixCache",
    "RadixError",
    "ReturnModel",
    "Role",
    "Route",
    "RouteQueue",
    "Router",
    "RouterStats",
    "RoutingPolicy",
    "RoutingPolicySpec",
    "RoutingRequest",
    "StaleNodeError",
    "Ticket",
    "Tokens",
    "TraceError",
    "Transfer",
    "UpdateError",
    "Visit",
    "WorkQueue",
    "Worker",
    "WorkerStats",
    "longest_prefix_first",
    "register_eviction_policy",
    "register_routing_policy",
    "with_media",
]

if TYPE_CHECKING:
    from radixlib import replay as replay
else:

    def __getattr__(name: str) -> object:
        """`radixlib.replay` loads when it is first named, since an engine or a router has no use for it."""
        if name == "replay":
            return _import_module("radixlib.replay")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
