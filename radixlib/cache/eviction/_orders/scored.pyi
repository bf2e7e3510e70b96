from typing import Self, final

from radixlib.cache.eviction._orders.ranked import HeapOrder
from radixlib.cache.eviction.policy import EvictionPolicy

@final
class ScoredOrder(HeapOrder):
    def __new__(cls, policy: EvictionPolicy) -> Self: ...
