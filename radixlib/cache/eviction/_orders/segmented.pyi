from typing import Self, final

from radixlib.cache.eviction._orders.ranked import HeapOrder

@final
class SegmentedOrder(HeapOrder):
    def __new__(cls, threshold: int, fraction: float) -> Self: ...
