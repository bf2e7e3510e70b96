from typing import Self, final

from typing_extensions import disjoint_base

from radixlib.cache._store.store import Order

@disjoint_base
class HeapOrder(Order): ...

@final
class RankedOrder(HeapOrder):
    def __new__(cls, field: str, descending: bool = False, grades: bool = False) -> Self: ...
