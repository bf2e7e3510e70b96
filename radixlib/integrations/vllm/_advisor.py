"""The `advisor` manager: vLLM keeps its blocks, hashes and reference counts, and is told which block to reuse."""

from typing import Any, NamedTuple

from radixlib import IncLockRefResult, Node
from radixlib.integrations._advice import Advice
from radixlib.integrations._gain_log import GainLog
from radixlib.integrations.vllm._checkpoints import Checkpoints
from radixlib.integrations.vllm._endings import Endings
from radixlib.integrations.vllm._ranking import WORDS
from radixlib.integrations.vllm._requests import logger, priority_of, was_preempted
from radixlib.integrations.vllm._victims import Victims


class _Hold(NamedTuple):
    """A running request's lock on the ranking."""

    node: Node
    lock: IncLockRefResult


class Advisor:
    """Follows requests through vLLM's `KVCacheManager`, and ranks their prefixes."""

    def __init__(self, manager: Any, eviction: Any, endings: Endings) -> None:
        self.advice = Advice("the order of eviction", logger)
        self._pool, self._groups = manager.block_pool, manager.coordinator.single_type_managers
        self._endings = endings
        self._victims = Victims(self._pool, [group.block_size for group in self._groups], eviction, self.advice)
        self.ranking = self._victims.ranking
        self._checkpoints = Checkpoints(self._groups, self._pool)
        self._gain_log = GainLog(logger, self._gain_tokens)
        self._holds: dict[str, _Hold] = {}
        self._arriving: tuple[Any, int] | None = None
        self._stock_allocate_slots, manager.allocate_slots = manager.allocate_slots, self._allocate_slots
        self._stock_reset, self._pool.reset_prefix_cache = self._pool.reset_prefix_cache, self._reset
        self.advice.before(self._pool.free_block_queue, "popleft_n", self._admit)
        self.advice.before(manager, "free", self._leave)
        self.advice.before(manager, "pop_blocks_for_free", self._leave)

    def _allocate_slots(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.request_id in self._holds:
            return self._stock_allocate_slots(request, *args, **kwargs)

        # A request counts only once it is admitted, yet its prefix must be locked before room is made for it. So it is
        # admitted when vLLM asks for its first block, if it gets that far.
        self._arriving = request, kwargs.get("num_new_computed_tokens", 0)
        try:
            blocks = self._stock_allocate_slots(request, *args, **kwargs)
            if blocks is not None:
                self.advice.attempt(self._admit)
        finally:
            self._arriving = None
        return blocks

    def _admit(self, _count: int = 0) -> None:
        """The whole prompt is ranked at once, since its windows and states are freed while it is still computed."""
        if self._arriving is None:
            return
        (request, hit), self._arriving = self._arriving, None
        is_new = not request.num_preemptions
        node = self.ranking.match(request.block_hashes, count=is_new)
        node = self.ranking.add(request.block_hashes, node, priority_of(request))
        self._holds[request.request_id] = _Hold(node, self.ranking.tree.inc_lock_ref(node))
        self._victims.limit_ranking()
        if is_new:
            self._victims.give_up(sorted(self._checkpoints.left_behind(request, hit)))
            self._gain_log.count(request.num_prompt_tokens)

    def _leave(self, request: Any) -> None:
        if (hold := self._holds.pop(request.request_id, None)) is None:
            return
        computed = request.num_computed_tokens
        if was_preempted(request):
            blocks = [block for group in self._groups for block in group.req_to_blocks.get(request.request_id, ())]
            unwritten = {block.block_id for block in blocks if (block.block_hash_num_tokens or 0) > computed}
            self._pool.evict_blocks(unwritten)
        hashes = request.block_hashes[: computed // self._pool.hash_block_size]
        self.ranking.add(hashes, hold.node, priority_of(request), **self._endings.of(request)._asdict())
        self.ranking.tree.dec_lock_ref(hold.node, hold.lock.to_dec_params())

    def _gain_tokens(self) -> int | None:
        gain = self.ranking.tree.stats().gain_tokens
        return None if gain is None else gain // WORDS * int(self._pool.hash_block_size)

    def _reset(self) -> bool:
        if not self._stock_reset():
            return False
        self._holds.clear()
        self._checkpoints.clear()
        self.advice.attempt(self._victims.clear)
        return True
