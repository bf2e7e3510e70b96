"""The built-in routing policies. Importing them registers their names."""

from radixlib.routing.policies import (
    adaptive_load,
    bucket,
    cache_aware,
    consistent_hashing,
    kv_cost,
    least_delay,
    least_load,
    load_balanced_cache_aware,
    manual,
    power_of_two,
    prefix_hash,
    random,
    round_robin,
)

__all__ = [
    "adaptive_load",
    "bucket",
    "cache_aware",
    "consistent_hashing",
    "kv_cost",
    "least_delay",
    "least_load",
    "load_balanced_cache_aware",
    "manual",
    "power_of_two",
    "prefix_hash",
    "random",
    "round_robin",
]
