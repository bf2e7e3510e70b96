"""Chooses which of vLLM's free blocks is used next.

Only a block in vLLM's free queue is ever handed out, and vLLM evicts it in its usual way. So a wrong ranking costs hits
and never output.
"""

from collections import OrderedDict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from radixlib.integrations._advice import Advice
from radixlib.integrations.vllm._ranking import Ranking

_GROUP_BYTES = 4
# Window and recurrent groups have blocks for few hashes. Beyond this many for each block, the ranking drops the rest.
_HASHES_PER_BLOCK = 16
_ID_OF = attrgetter("block_id")


def key_of(block_hash: bytes, group: int) -> bytes:
    """A block's name in vLLM's table."""
    return block_hash + group.to_bytes(_GROUP_BYTES, "big")


class Victims:
    """Puts itself around a `BlockPool`'s free queue. When a prefix goes, its blocks of all KV groups go together."""

    def __init__(self, pool: Any, block_sizes: Iterable[int], eviction: Any, advice: Advice) -> None:
        self._pool, self._queue, self._advice = pool, pool.free_block_queue, advice
        sizes = [block_size // pool.hash_block_size for block_size in block_sizes]
        self.ranking = Ranking(eviction, pool.blocks, len(sizes))
        self._most_hashes = _HASHES_PER_BLOCK * max(sizes) * pool.num_gpu_blocks
        # Free blocks that go before any victim, each with the key that it had when it was given up.
        self._spare: OrderedDict[int, tuple[Any, bytes]] = OrderedDict()
        self._stock_popleft_n, self._queue.popleft_n = self._queue.popleft_n, self._popleft_n
        advice.after(self._queue, "append_n", self._sort_freed)
        if hasattr(self._queue, "insert_before_cached"):  # from 0.35, vLLM gives up old states by itself
            advice.after(self._queue, "insert_before_cached", self._give_up_blocks)

    def give_up(self, keys: Iterable[bytes]) -> None:
        """The free blocks of these names go next."""
        blocks = map(self._pool.cached_block_hash_to_block.get_one_block, keys)
        self._give_up_blocks([block for block in blocks if block is not None and block.prev_free_block is not None])

    def limit_ranking(self) -> None:
        if (surplus := len(self.ranking.tickets) - self._most_hashes) > 0:
            self._give_up_blocks(self.ranking.evict(surplus) or [])

    def clear(self) -> None:
        self.ranking.clear()
        self._spare.clear()

    def _sort_freed(self, blocks: list[Any]) -> None:
        if self._spare:  # a hit has revived those that are freed again
            for revived in self._spare.keys() & map(_ID_OF, blocks):
                del self._spare[revived]
        self._give_up_blocks(self.ranking.tickets.record(blocks, self._pool.cached_block_hash_to_block.get_one_block))

    def _give_up_blocks(self, blocks: list[Any]) -> None:
        self._spare.update([(block.block_id, (block, block.block_hash)) for block in blocks])

    def _popleft_n(self, count: int) -> list[Any]:
        """Empty blocks, then spare ones, then the policy's victims, and at last whatever vLLM would take."""
        taken: list[Any] = self._stock_popleft_n(self._count_empty(count))
        if len(taken) < count:
            self._advice.attempt(self._take, taken, count)
        # The ranking runs dry when a running request locks a hash while it reads a second copy of the block.
        if len(taken) < count:
            taken += self._stock_popleft_n(count - len(taken))
        return taken

    def _take(self, taken: list[Any], count: int) -> None:
        spare, remove = self._spare, self._queue.remove
        blocks: list[Any] | None
        while len(taken) < count:
            if spare:
                block, key = spare.popitem(last=False)[1]
                blocks = [block] if block.prev_free_block is not None and block.block_hash == key else []
            elif (blocks := self.ranking.evict(count - len(taken))) is None:
                return
            self._give_up_blocks(blocks[count - len(taken) :])
            for block in blocks[: count - len(taken)]:
                remove(block)
                taken.append(block)

    def _count_empty(self, most: int) -> int:
        """vLLM keeps the blocks that hold nothing at the front of its queue."""
        block = self._queue.fake_free_list_head
        for count in range(most):
            block = block.next_free_block
            if block.block_hash is not None:
                return count
        return most
