"""The `leases` manager: a `CacheManager` in the place of vLLM's `KVCacheManager`."""

from typing import Any
from weakref import WeakKeyDictionary

from radixlib import CacheManager, Lease, RadixError
from radixlib._core.ids import token_array
from radixlib.integrations._gain_log import GainLog
from radixlib.integrations._vllm_steps import NO_BLOCKS, BlockIds, Running, Steps
from radixlib.integrations.vllm._endings import Endings
from radixlib.integrations.vllm._events import EventTranslator
from radixlib.integrations.vllm._keys import is_text, key_of, namespace_of
from radixlib.integrations.vllm._requests import QUEUED, logger, priority_of, was_preempted


class LeaseManager(Steps):
    """The part of `KVCacheManager` that a scheduler without connectors calls. The methods mean what they do there.

    The stock manager stays behind it, with no block in use: it describes the KV cache to the engine, and keeps the
    statistics and the queue of events.
    """

    empty_kv_cache_blocks = NO_BLOCKS

    def __init__(self, stock: Any, eviction: Any, endings: Endings) -> None:
        self._stock = stock
        self._endings = endings
        self.coordinator = stock.coordinator
        self.prefix_cache_lookup_enabled = stock.prefix_cache_lookup_enabled
        self.record_prefix_cache_stats = stock.record_prefix_cache_stats
        self.make_prefix_cache_stats = stock.make_prefix_cache_stats
        self._block_size: int = stock.coordinator.single_type_managers[0].block_size
        super().__init__(self._block_size, stock.max_model_len, stock.watermark_blocks, QUEUED)
        # Block 0 is vLLM's null block. A worker's block table is append-only, so no slot of a lease may ever change.
        self.manager = CacheManager(
            (stock.kv_cache_config.num_blocks - 1) * self._block_size,
            self._block_size,
            eviction,
            first_slot=1,
            sharing=bool(stock.enable_caching),
            events=bool(stock.enable_kv_cache_events),
        )
        self._events = EventTranslator(self.manager, stock.block_pool) if stock.enable_kv_cache_events else None
        self._gain_log = GainLog(logger, lambda: self.manager.cache.stats().gain_tokens)
        self._waiting_keys: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._to_zero = [] if stock.kv_cache_config.needs_kv_cache_zeroing else None

    @property
    def usage(self) -> float:
        return 1 - self.manager.available_size / self.manager.capacity

    def get_computed_blocks(self, request: Any, max_cache_hit_length: int | None = None) -> tuple[BlockIds, int, int]:
        """Only the length of the hit: its blocks come with the lease."""
        hit = self.get_num_cached_tokens(request)
        for limit in (max_cache_hit_length, getattr(request, "prefix_cache_hit_limit", None)):
            if limit is not None:
                hit = min(hit, self._round_down(limit))
        if hit and self._events is not None:
            self._events.report_hit(request, hit // self._block_size)
        return NO_BLOCKS, hit, 0

    def get_num_cached_tokens(self, request: Any) -> int:
        return self._peek(request)

    def extend_cached_prefix(self, request: Any, num_tokens: int) -> int:
        return max(num_tokens, self._peek(request))

    def _peek(self, request: Any) -> int:
        if not self.prefix_cache_lookup_enabled(request):
            return 0
        cached = self.manager.cache.peek(self._key_of_waiting(request), namespace_of(request))
        return min(cached, self._round_down(request.num_tokens - 1))  # the last token is always computed

    def _key_of_waiting(self, request: Any) -> Any:
        """Reading a list costs its whole length, and a prompt is looked up many times while it waits."""
        key = self._waiting_keys.get(request)
        if key is None or len(key) != request.num_tokens:  # a token can be sampled after its request was preempted
            key = self._waiting_keys[request] = token_array(key_of(request, self._block_size))
        return key

    def _admit(self, request: Any, hit: int, room: int, headroom: int) -> Running:
        lease = self.manager.acquire(
            self._key_of_waiting(request),
            namespace_of(request),
            priority=priority_of(request),
            count=not request.num_preemptions,
            max_cached=hit,
            allocate=room - hit,
            lookahead=max(0, room - request.num_tokens),
            headroom=headroom,
        )
        del self._waiting_keys[request]
        if lease.cached_len != hit or request.num_computed_tokens:
            lease.release(finished=False)
            raise RadixError(f"request {request.request_id} is to skip tokens whose KV the cache does not have")
        is_plain = self._events is None and is_text(request) and not request.resumable
        running = self._running[request.request_id] = Running(lease, room, hit + self._block_size, is_plain)
        if not request.num_preemptions:
            self._gain_log.count(request.num_prompt_tokens)
        return running

    def _share(self, request: Any, lease: Lease, end: int) -> None:
        if lease.length < end:
            lease.extend(key_of(request, self._block_size, lease.length, end))
        lease.commit(end)
        if self._events is not None:
            self._events.translate(request, end // self._block_size)

    def free(self, request: Any) -> None:
        self._waiting_keys.pop(request, None)
        running = self._running.pop(request.request_id, None)
        if running is None:
            return
        lease = running.lease
        if was_preempted(request) and lease.committed > request.num_computed_tokens:
            self.manager.invalidate(lease.slots[request.num_computed_tokens // self._block_size :])
        outcome, answer_len = self._endings.of(request)
        lease.release(outcome, answer_len=answer_len, finished=answer_len is not None)

    def reset_prefix_cache(self) -> bool:
        if self._running:
            return False
        if self._events is not None:
            self._events.translate()
        self.manager.reset()
        return bool(self._stock.reset_prefix_cache())

    def take_events(self) -> list[Any]:
        if self._events is None:
            return []
        self._events.translate()
        return list(self._stock.take_events())

    def get_blocks(self, request_id: str) -> BlockIds:
        running = self._running.get(request_id)
        return BlockIds(running.lease.slots.tolist()) if running is not None else NO_BLOCKS

    def get_block_ids(self, request_id: str) -> tuple[list[int]] | None:
        return self.get_blocks(request_id).get_block_ids()

    def estimate_cached_tokens(self, request: Any) -> int:
        running = self._running.get(request.request_id)
        return running.lease.committed if running is not None and self._stock.enable_caching else 0

    def take_new_block_ids(self) -> list[int]:
        if not self._to_zero:
            return []
        taken, self._to_zero = self._to_zero, []
        return taken

    # The scheduler calls these on every step, but only hybrid models have a use for them.

    def new_step_starts(self) -> None:
        pass

    def defers_hit(self, blocks: BlockIds) -> bool:
        return False

    def take_mamba_prefill_checkpoints(self) -> tuple[dict[int, Any], list[Any]]:
        return {}, []

    def take_boundary_state_offloads(self) -> dict[str, Any]:
        return {}

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        return [], []

    def _round_down(self, tokens: int) -> int:
        return tokens - tokens % self._block_size
