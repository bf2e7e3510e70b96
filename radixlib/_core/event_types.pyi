from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, final

from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens

_Tier: TypeAlias = Literal["gpu", "cpu", "disk", "external"]

class KVEvent: ...

@disjoint_base
class BlockEvent(KVEvent):
    @property
    def block_hashes(self) -> list[int]: ...
    @property
    def tier(self) -> _Tier: ...
    @property
    def group(self) -> int | None: ...

@final
class BlockStored(BlockEvent):
    def __new__(
        cls,
        block_hashes: Sequence[int | bytes],
        parent_block_hash: int | bytes | None = None,
        token_ids: Tokens = (),
        block_size: int = 0,
        *,
        namespace: Namespace = None,
        tier: _Tier = "gpu",
        group: int | None = None,
        full_attention: bool = True,
    ) -> Self: ...
    @property
    def parent_block_hash(self) -> int | None: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def block_size(self) -> int: ...
    @property
    def namespace(self) -> Namespace: ...
    @property
    def full_attention(self) -> bool: ...

@final
class BlockRemoved(BlockEvent):
    def __new__(cls, block_hashes: Sequence[int | bytes], *, tier: _Tier = "gpu", group: int | None = None) -> Self: ...

@final
class AllBlocksCleared(KVEvent): ...

def rebuild(kind: type[KVEvent], fields: dict[str, Any]) -> KVEvent: ...
def check_events(events: Iterable[KVEvent]) -> list[KVEvent]: ...
