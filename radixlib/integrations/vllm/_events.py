"""The events of the `leases` manager, in vLLM's format and under vLLM's hashes, so that its consumers see no change."""

from typing import Any

from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys

from radixlib import CacheManager, events
from radixlib.integrations.vllm._keys import extra_keys_of

_ONLY_GROUP = 0


class EventTranslator:
    """Moves the manager's events to the queue of vLLM's block pool."""

    def __init__(self, manager: CacheManager, pool: Any) -> None:
        self._manager, self._pool = manager, pool
        self._block_size = manager.cache.page_size
        self._published_as: dict[int, Any] = {}

    def translate(self, request: Any = None, committed_blocks: int = 0) -> None:
        """Call it after each commit, with its request: the pages that were stored are the last that it committed."""
        taken = self._manager.take_events()
        stored = [own for event in taken if isinstance(event, events.BlockStored) for own in event.block_hashes]
        for event in taken:
            if isinstance(event, events.AllBlocksCleared):  # vLLM's pool announces that itself
                self._published_as.clear()
            elif isinstance(event, events.BlockRemoved):
                gone = [self._published_as.pop(own) for own in event.block_hashes if own in self._published_as]
                self._pool.kv_event_queue.append(BlockRemoved(gone, self._pool.medium, group_idx=_ONLY_GROUP))
        if stored:
            published = self._stored_event(request, committed_blocks - len(stored), committed_blocks)
            self._published_as.update(zip(stored, published.block_hashes, strict=True))
            self._pool.kv_event_queue.append(published)

    def report_hit(self, request: Any, blocks: int) -> None:
        if getattr(request, "kv_cache_report_mode", None) == "full":
            self._pool.kv_event_queue.append(self._stored_event(request, 0, blocks))

    def _stored_event(self, request: Any, first: int, end: int) -> Any:
        size, adapter = self._block_size, request.lora_request
        return BlockStored(
            block_hashes=list(map(maybe_convert_block_hash, request.block_hashes[first:end])),
            parent_block_hash=maybe_convert_block_hash(request.block_hashes[first - 1]) if first else None,
            token_ids=request.all_token_ids[first * size : end * size],
            block_size=size,
            lora_id=adapter.adapter_id if adapter else None,
            medium=self._pool.medium,
            lora_name=adapter.name if adapter else None,
            extra_keys=to_event_extra_keys(list(extra_keys_of(request, size, first, end))),
            group_idx=_ONLY_GROUP,
            session_id=request.session_id,
        )
