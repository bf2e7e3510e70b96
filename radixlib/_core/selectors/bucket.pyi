from typing import Self, final

from radixlib._core.pool import Selector

@final
class Buckets(Selector):
    def __new__(cls, abs_threshold: float, rel_threshold: float, interval: float) -> Self: ...
