"""Eviction policies. Each built-in one is a file here that configures a compiled order."""

from radixlib.cache.eviction import adaptive, fifo, filo, lfu, lru, mru, priority, slru  # noqa: F401  (they register themselves)
from radixlib.cache.eviction.policy import EvictionPolicy, order_for, register_eviction_policy

__all__ = ["EvictionPolicy", "order_for", "register_eviction_policy"]
