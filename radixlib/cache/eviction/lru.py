from radixlib.cache.eviction._orders.ranked import RankedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("lru")
class LeastRecentlyUsed(EvictionPolicy):
    """The leaf that was used longest ago goes first."""

    def _new_order(self) -> RankedOrder:
        return RankedOrder("last_access")
