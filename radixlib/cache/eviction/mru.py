from radixlib.cache.eviction._orders.ranked import RankedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("mru")
class MostRecentlyUsed(EvictionPolicy):
    """The leaf that was used last goes first, which suits a loop over more than fits."""

    def _new_order(self) -> RankedOrder:
        return RankedOrder("last_access", descending=True)
