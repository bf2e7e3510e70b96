from radixlib.cache.eviction._orders.ranked import RankedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("priority")
class LowestPriority(EvictionPolicy):
    """The leaf with the lowest priority goes first; so do its window KV, state and host copy."""

    def _new_order(self) -> RankedOrder:
        return RankedOrder("priority", grades=True)
