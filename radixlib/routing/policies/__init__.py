"""The built-in routing policies. Importing them registers their names."""

from radixlib.routing.policies.adaptive_load import AdaptiveLoad
from radixlib.routing.policies.bucket import Bucket
from radixlib.routing.policies.cache_aware import CacheAware
from radixlib.routing.policies.consistent_hashing import ConsistentHashing
from radixlib.routing.policies.kv_cost import KvCost
from radixlib.routing.policies.least_delay import LeastDelay
from radixlib.routing.policies.least_load import LeastLoad
from radixlib.routing.policies.load_balanced_cache_aware import LoadBalancedCacheAware
from radixlib.routing.policies.manual import Manual
from radixlib.routing.policies.power_of_two import PowerOfTwo
from radixlib.routing.policies.prefix_hash import PrefixHash
from radixlib.routing.policies.random import Random
from radixlib.routing.policies.round_robin import RoundRobin

__all__ = [
    "AdaptiveLoad",
    "Bucket",
    "CacheAware",
    "ConsistentHashing",
    "KvCost",
    "LeastDelay",
    "LeastLoad",
    "LoadBalancedCacheAware",
    "Manual",
    "PowerOfTwo",
    "PrefixHash",
    "Random",
    "RoundRobin",
]
