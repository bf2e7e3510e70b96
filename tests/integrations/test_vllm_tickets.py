"""The vLLM advisor's records of freed blocks, on stand-ins for vLLM's blocks. tests/hosts/vllm has the real ones."""

import hashlib
from types import SimpleNamespace

import pytest

from radixlib.integrations._vllm_tickets import Tickets, tree_key

HASHES = [hashlib.sha256(bytes([number])).digest() for number in range(40)]


class Pool:
    def __init__(self, ranked):
        self.blocks = [SimpleNamespace(block_id=i, block_hash=None, prev_free_block=None) for i in range(100)]
        self.tickets, self.serving = Tickets(self.blocks, 2), {}
        self.issued = self.tickets.offer(ranked)
        self.tickets.issue(tree_key(HASHES[:ranked]), 0)

    def free(self, block_id, position, group=0):
        """Returns the ids of the blocks that are of no use."""
        block = self.blocks[block_id]
        block.block_hash, block.prev_free_block = HASHES[position] + group.to_bytes(4, "big"), True
        self.serving.setdefault(block.block_hash, block)
        return [block.block_id for block in self.tickets.record([block], self.serving.get)]

    def evict(self):
        return [block.block_id for block in self.tickets.redeem(self.issued)]


def test_victims_blocks_come_before_their_parents_in_every_group():
    pool = Pool(30)
    assert not any(pool.free(2 * position + group, position, group) for position in range(30) for group in (0, 1))
    assert len(pool.tickets) == 30
    assert pool.evict() == [2 * position + group for position in reversed(range(30)) for group in (0, 1)]
    assert len(pool.tickets) == 0
    assert pool.free(70, 0) == [70]


def test_a_block_that_was_hit_or_used_again_is_no_victim():
    pool = Pool(4)
    for position in range(4):
        pool.free(position, position)
    pool.blocks[0].prev_free_block = None
    assert pool.free(1, 20) == [1]
    assert pool.free(2, 2, group=1) == []
    assert pool.evict() == [3, 2]


@pytest.mark.parametrize("freed_first", [1, 2])
def test_of_two_copies_the_one_that_serves_is_kept(freed_first):
    pool = Pool(1)
    pool.serving[HASHES[0] + bytes(4)] = pool.blocks[1]
    assert pool.free(freed_first, 0) + pool.free(3 - freed_first, 0) == [2]
    assert pool.evict() == [1]


def test_what_vllm_never_gives_is_refused():
    pool = Pool(1)
    with pytest.raises(ValueError, match="only 3 bytes"):
        tree_key([b"abc"])
    with pytest.raises(ValueError, match="group 2"):
        pool.free(0, 0, group=2)
    with pytest.raises(ValueError, match="not issued"):
        pool.tickets.redeem([10**6])
