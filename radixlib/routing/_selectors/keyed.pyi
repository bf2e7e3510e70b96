from typing import Self, final

from typing_extensions import disjoint_base

from radixlib.routing._fleet.pool import Selector

@disjoint_base
class Ring(Selector): ...

@final
class ConsistentHashing(Ring): ...

@final
class PrefixHash(Ring):
    def __new__(cls, prefix_tokens: int, load_factor: float) -> Self: ...

@final
class Manual(Selector):
    def __new__(cls, fallback: Selector, mode: str, max_idle: float, max_keys: int) -> Self: ...
