from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, final

from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens

_Tier: TypeAlias = Literal["gpu", "cpu", "disk", "external"]

class KVEvent:
    """A change to what one engine's KV cache holds."""

@disjoint_base
class BlockEvent(KVEvent):
    @property
    def block_hashes(self) -> list[int]:
        """The engine's names for the blocks, as unsigned 64-bit ints."""
    @property
    def tier(self) -> _Tier:
        """Where the blocks are: "gpu", "cpu", "disk" or "external"."""
    @property
    def group(self) -> int | None:
        """The KV cache group of a hybrid model's layers, or None."""

@final
class BlockStored(BlockEvent):
    """Consecutive blocks of `block_size` tokens were stored after the block `parent_block_hash`, or at the root.

    A hash is a 64-bit int, signed or not, or bytes. `token_ids` may be empty for a further copy of known blocks.
    `namespace` counts only at the root: later blocks take their parent's. `full_attention` says whether the layers
    of `group` keep every block of a prefix, as sliding-window and recurrent layers do not. `session_id` is
    that of the request which stored them.
    """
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
        session_id: str | None = None,
    ) -> Self: ...
    @property
    def parent_block_hash(self) -> int | None:
        """The hash of the block before the first, or None at the root."""
    @property
    def token_ids(self) -> list[int]:
        """The tokens of all the blocks, in order."""
    @property
    def block_size(self) -> int: ...
    @property
    def namespace(self) -> Namespace: ...
    @property
    def full_attention(self) -> bool: ...
    @property
    def session_id(self) -> str | None: ...

@final
class BlockRemoved(BlockEvent):
    """Blocks left one tier. They may still be in another."""
    def __new__(cls, block_hashes: Sequence[int | bytes], *, tier: _Tier = "gpu", group: int | None = None) -> Self: ...

@final
class AllBlocksCleared(KVEvent):
    """The engine holds nothing any more, in any tier."""

@final
class EventsMissed(KVEvent):
    """A subscriber's own word that it may have missed events, so that the engine may hold anything or nothing."""

def rebuild(kind: type[KVEvent], fields: dict[str, Any]) -> KVEvent: ...
def check_events(events: Iterable[KVEvent]) -> list[KVEvent]: ...
