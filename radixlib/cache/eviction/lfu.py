from radixlib.cache.eviction._orders.ranked import RankedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("lfu")
class LeastFrequentlyUsed(EvictionPolicy):
    """The leaf that the fewest requests used goes first."""

    def _new_order(self) -> RankedOrder:
        return RankedOrder("hit_count")
