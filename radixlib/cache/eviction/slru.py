from radixlib._core.arguments import check_int, check_number
from radixlib.cache.eviction._orders.segmented import SegmentedOrder
from radixlib.cache.eviction.policy import EvictionPolicy, register_eviction_policy


@register_eviction_policy("slru")
class SegmentedLeastRecentlyUsed(EvictionPolicy):
    """LRU in two segments: a node is protected from `protected_threshold` hits, and unprotected ones go first.

    When an eviction starts with more than `protected_fraction` of the cache protected, the oldest protected pages
    become the newest unprotected ones, until their next hit.
    """

    def __init__(self, *, protected_threshold: int = 2, protected_fraction: float = 0.8) -> None:
        self._threshold = check_int(protected_threshold, "protected_threshold", 1)
        self._fraction = check_number(protected_fraction, "protected_fraction", 0, 1)

    def _new_order(self) -> SegmentedOrder:
        return SegmentedOrder(self._threshold, self._fraction)
