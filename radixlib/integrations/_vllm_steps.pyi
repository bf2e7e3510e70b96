from typing import Any, Self, final

from typing_extensions import disjoint_base

from radixlib.cache.lease import Lease

@final
class BlockIds:
    def __new__(cls, ids: list[int]) -> Self: ...
    @property
    def ids(self) -> list[int]: ...
    def get_block_ids(self, allow_none: bool = False) -> tuple[list[int]] | None: ...

NO_BLOCKS: BlockIds

@final
class Running:
    def __new__(cls, lease: Lease, room: int, next_block_end: int, is_plain: bool) -> Self: ...
    @property
    def lease(self) -> Lease: ...

@disjoint_base
class Steps:
    _to_zero: list[int] | None
    def __init__(
        self, block_size: int, max_model_len: int, watermark_blocks: int, queued: tuple[object, ...]
    ) -> None: ...
    @property
    def _running(self) -> dict[str, Running]: ...
    def allocate_slots(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: BlockIds | None = None,
        num_lookahead_tokens: int = 0,
        num_external_computed_tokens: int = 0,
        delay_cache_blocks: bool = False,
        num_encoder_tokens: int = 0,
        full_sequence_must_fit: bool = False,
        reserved_blocks: int = 0,
        has_scheduled_reqs: bool = True,
        skip_zeroing_group_ids: tuple[int, ...] = ...,
    ) -> BlockIds | None: ...
    def cache_blocks(self, request: Any, num_computed_tokens: int) -> None: ...
