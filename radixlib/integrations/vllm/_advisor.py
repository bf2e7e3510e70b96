"""The `advisor` manager: vLLM keeps its blocks, hashes and reference counts, and is told which block to reuse.

A `RadixCache` ranks the block hashes. Only a block in vLLM's free queue is ever handed out, and vLLM evicts it in its
usual way, so a wrong ranking costs hits and never output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib import IncLockRefResult, Node, RadixCache
from radixlib.integrations.vllm._requests import answer_len_of, outcome_of, priority_of, was_preempted

# The tree's page for one block is the first 64 bits of its hash, which covers the adapter, the salt and the media.
_WORDS = 2


class Ranking:
    """Block hashes in the order of an eviction policy.

    vLLM may hold several blocks with one hash, and drop any of them. So the tree's slots are not block ids but
    tickets that stand for hashes, and a victim is looked up in vLLM's own table when it is needed.
    """

    def __init__(self, eviction: Any) -> None:
        self.tree = RadixCache(_WORDS, eviction)
        self.hashes: set[bytes] = set()
        self._hash_of_ticket: dict[int, bytes] = {}
        self._unused_tickets: list[int] = []

    def add(self, hashes: Sequence[bytes], after: Node, priority: int, **ending: Any) -> Node:
        unused = self._unused_tickets
        issued = len(self._hash_of_ticket) + len(unused)
        unused.extend(range(issued, issued + len(hashes) - len(unused)))
        first = len(unused) - len(hashes)
        tickets = unused[first:]
        result = self.tree.insert(_key(hashes), tickets, priority=priority, after=after, **ending)
        known = result.prefix_len // _WORDS
        del unused[first + known :]
        self._hash_of_ticket.update(zip(tickets[known:], hashes[known:], strict=True))
        self.hashes.update(hashes[known:])
        return result.node

    def evict(self, count: int) -> list[bytes]:
        tickets = self.tree.evict(count * _WORDS).slots.tolist()
        hashes = list(map(self._hash_of_ticket.pop, tickets))
        self.hashes.difference_update(hashes)
        self._unused_tickets += tickets
        return hashes

    def clear(self) -> None:
        self.tree.reset()
        self.hashes.clear()
        self._hash_of_ticket.clear()
        self._unused_tickets.clear()


@dataclass(slots=True)
class _Hold:
    """A running request's lock on the tree."""

    node: Node
    lock: IncLockRefResult
    prompt_ranked: bool = False


class Advisor:
    """Puts itself around a few methods of vLLM's `KVCacheManager` and of its free queue."""

    def __init__(self, manager: Any, eviction: Any, tool_calls: frozenset[int] = frozenset()) -> None:
        self.ranking = Ranking(eviction)
        self._tool_calls = tool_calls
        self._pool = manager.block_pool
        self._queue = self._pool.free_block_queue
        (self._group,) = manager.coordinator.single_type_managers
        self._holds: dict[str, _Hold] = {}
        self._arriving: Any = None
        self._unranked: dict[int, Any] = {}  # free blocks whose hash is not ranked, or is served by another block
        if not manager.enable_caching:
            return
        self._stock_allocate_slots, manager.allocate_slots = manager.allocate_slots, self._allocate_slots
        self._stock_popleft_n, self._queue.popleft_n = self._queue.popleft_n, self._popleft_n
        self._stock_append_n, self._queue.append_n = self._queue.append_n, self._append_n
        self._stock_reset, self._pool.reset_prefix_cache = self._pool.reset_prefix_cache, self._reset
        manager.free = self._leaving_first(manager.free)
        manager.pop_blocks_for_free = self._leaving_first(manager.pop_blocks_for_free)

    def _allocate_slots(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        hold = self._holds.get(request.request_id)
        if hold is not None and hold.prompt_ranked:
            return self._stock_allocate_slots(request, *args, **kwargs)

        # A request counts only once it is admitted, yet its prefix must be locked before room is made for it. So
        # `_popleft_n` admits it, if it gets that far.
        self._arriving = request if hold is None else None
        try:
            blocks = self._stock_allocate_slots(request, *args, **kwargs)
            if blocks is not None:
                self._admit()
                self._rank_prompt(request)
        finally:
            self._arriving = None
        return blocks

    def _admit(self) -> None:
        request, self._arriving = self._arriving, None
        if request is not None:
            tree = self.ranking.tree
            node = tree.match_prefix(_key(request.block_hashes), count=not request.num_preemptions).node
            self._holds[request.request_id] = _Hold(node, tree.inc_lock_ref(node))

    def _rank_prompt(self, request: Any) -> None:
        """As soon as it is whole: by the time that the answer ends, the policy has seen many other requests."""
        hashed = self._group.num_cached_block.get(request.request_id, 0)
        if hashed >= min(request.num_prompt_tokens // self._group.block_size, len(request.block_hashes)):
            hold, tree = self._holds[request.request_id], self.ranking.tree
            node = self._rank(request, hold)
            self._holds[request.request_id] = _Hold(node, tree.inc_lock_ref(node), prompt_ranked=True)
            tree.dec_lock_ref(hold.node, hold.lock.to_dec_params())

    def _rank(self, request: Any, hold: _Hold, **ending: Any) -> Node:
        blocks = self._group.req_to_blocks.get(request.request_id, ())[hold.node.depth // _WORDS :]
        hashes = list(takewhile(bool, [block.block_hash for block in blocks]))
        return self.ranking.add(hashes, hold.node, priority_of(request), **ending)

    def _leaving_first(self, stock_free: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def free(request: Any) -> Any:
            if (hold := self._holds.pop(request.request_id, None)) is not None:
                if was_preempted(request):
                    blocks = self._group.req_to_blocks.get(request.request_id, ())
                    unwritten = blocks[request.num_computed_tokens // self._group.block_size :]
                    self._pool.evict_blocks({block.block_id for block in unwritten if block.block_hash})
                outcome = outcome_of(request, self._tool_calls)
                self._rank(request, hold, outcome=outcome, answer_len=answer_len_of(request))
                self.ranking.tree.dec_lock_ref(hold.node, hold.lock.to_dec_params())
            return stock_free(request)

        return free

    def _append_n(self, blocks: list[Any]) -> None:
        self._stock_append_n(blocks)
        ranked, serving = self.ranking.hashes, self._pool.cached_block_hash_to_block.get_one_block
        for block in blocks:
            if (block_hash := block.block_hash) not in ranked or serving(block_hash) is not block:
                self._unranked[block.block_id] = block

    def _popleft_n(self, count: int) -> list[Any]:
        """Empty blocks, then unranked ones, then the policy's victims, and at last whatever vLLM would take."""
        self._admit()
        taken: list[Any] = self._stock_popleft_n(self._count_empty(count))
        serving, remove = self._pool.cached_block_hash_to_block.get_one_block, self._queue.remove
        while len(taken) < count and self._unranked:
            _, block = self._unranked.popitem()
            is_ranked = block.block_hash in self.ranking.hashes and serving(block.block_hash) is block
            if block.prev_free_block is not None and not is_ranked:
                remove(block)
                taken.append(block)
        while len(taken) < count and (victims := self.ranking.evict(count - len(taken))):
            free = [block for block in map(serving, victims) if block is not None and block.prev_free_block is not None]
            # As in vLLM, a block goes before its parent, and so do the events that announce it.
            free.sort(key=lambda block: block.block_hash_num_tokens or 0, reverse=True)
            for block in free:
                remove(block)
            taken += free
        # The tree runs dry when a running request locks a hash while it reads a second copy of the block.
        if len(taken) < count:
            taken += self._stock_popleft_n(count - len(taken))
        return taken

    def _count_empty(self, most: int) -> int:
        """vLLM keeps the blocks that hold nothing at the front of its queue."""
        block = self._queue.fake_free_list_head
        for count in range(most):
            block = block.next_free_block
            if block.block_hash is not None:
                return count
        return most

    def _reset(self) -> bool:
        if not self._stock_reset():
            return False
        self.ranking.clear()
        self._holds.clear()
        self._unranked.clear()
        return True


def _key(hashes: Sequence[bytes]) -> NDArray[np.uint32]:
    if not hashes:
        return np.empty(0, np.uint32)
    return np.frombuffer(b"".join(hashes), np.uint32).reshape(len(hashes), -1)[:, :_WORDS].ravel()
