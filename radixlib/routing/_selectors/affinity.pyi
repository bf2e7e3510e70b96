from typing import Self, final

from radixlib.routing._fleet.pool import Selector

@final
class CacheAware(Selector):
    def __new__(cls, block_size: int, max_size: int, policy: object) -> Self: ...

@final
class LoadBalancedCacheAware(Selector):
    def __new__(cls, block_size: int, max_size: int, policy: object) -> Self: ...

@final
class KvCost(Selector):
    def __new__(cls, block_size: int, max_size: int, policy: object) -> Self: ...
