from typing import Self, final

from radixlib.routing._fleet.pool import Selector

@final
class Buckets(Selector):
    def __new__(cls, abs_threshold: float, rel_threshold: float, interval: float) -> Self: ...
