from typing import Self, final

from radixlib.routing._fleet.pool import Selector

@final
class Random(Selector): ...

@final
class RoundRobin(Selector): ...

@final
class FewestRoutes(Selector): ...

@final
class PowerOfTwo(Selector): ...

@final
class AdaptiveLoad(Selector): ...

@final
class LeastLoad(Selector):
    def __new__(cls, kv_pressure_weight: float, throughput: float, mean_prefill_tokens: float) -> Self: ...
