from typing import Self, final

from radixlib.routing._fleet.pool import Selector

@final
class LeastDelay(Selector):
    def __new__(cls, block_size: int, max_size: int, prefill_rate: float, decode_weight: float) -> Self: ...
