from radixlib.cache.eviction._orders.ranked import RankedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("fifo")
class FirstInFirstOut(EvictionPolicy):
    """The leaf that was stored first goes first."""

    def _new_order(self) -> RankedOrder:
        return RankedOrder("created")
