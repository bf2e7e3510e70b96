"""Block hashes in the order of an eviction policy."""

from typing import Any

from radixlib import Node, RadixCache
from radixlib.integrations._vllm_tickets import Tickets, tree_key

# The tree's page for one block is the first 64 bits of its hash, which covers the adapter, the salt and the media.
WORDS = 2


class Ranking:
    """A `RadixCache` of prefixes' hashes.

    vLLM holds a block for each hash in each KV group, at times several or none, and may drop any of them. So the tree's
    slots are not block ids but tickets that stand for hashes.
    """

    def __init__(self, eviction: Any, blocks: list[Any], groups: int) -> None:
        self.tree = RadixCache(WORDS, eviction)
        self._blocks, self._groups = blocks, groups
        self.tickets = Tickets(blocks, groups)

    def match(self, hashes: list[bytes], *, count: bool) -> Node:
        return self.tree.match_prefix(tree_key(hashes), count=count).node

    def add(self, hashes: list[bytes], after: Node, priority: int, **ending: Any) -> Node:
        """`hashes` are from the start of a request, and lead through `after`."""
        key = tree_key(hashes[after.depth // WORDS :])
        result = self.tree.insert(key, self.tickets.offer(len(key) // WORDS), priority=priority, after=after, **ending)
        self.tickets.issue(key[result.prefix_len :], (after.depth + result.prefix_len) // WORDS)
        return result.node

    def evict(self, count: int) -> list[Any] | None:
        """The free blocks of so many victims, or None if there is no victim."""
        tickets = self.tree.evict(count * WORDS).slots
        return self.tickets.redeem(tickets) if len(tickets) else None

    def clear(self) -> None:
        self.tree.reset()
        self.tickets = Tickets(self._blocks, self._groups)
