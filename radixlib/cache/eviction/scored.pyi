from typing import Self, final

from radixlib.cache.eviction.policy import EvictionPolicy
from radixlib.cache.eviction.ranked import HeapOrder

@final
class ScoredOrder(HeapOrder):
    def __new__(cls, policy: EvictionPolicy) -> Self: ...
