from radixlib.cache.eviction._adaptive.order import AdaptiveOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("adaptive")
class Adaptive(EvictionPolicy):
    """Learns which kinds of prefix come back and when, and evicts what promises the fewest hits for its stay."""

    def _new_order(self) -> AdaptiveOrder:
        return AdaptiveOrder()
