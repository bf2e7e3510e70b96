from typing import final

from radixlib._types import Slots
from radixlib.cache._store.results import EvictResult

@final
class Transfer:
    """A copy for the engine to make: page `source[i]` to page `target[i]`, to the host if `to_host`, else from it.

    Both ends are pinned until exactly one of `complete` and `fail` is called.
    """
    @property
    def to_host(self) -> bool: ...
    @property
    def source(self) -> Slots: ...
    @property
    def target(self) -> Slots: ...
    def complete(self) -> EvictResult:
        """The bytes have arrived. Returns an `EvictResult` of what this frees, such as a write-back's device slots."""
    def fail(self) -> EvictResult:
        """The bytes did not arrive; the source stays cached. Returns an `EvictResult`, with a load's target slots."""
