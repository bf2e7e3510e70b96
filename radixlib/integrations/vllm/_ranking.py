"""Block hashes in the order of an eviction policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib import Node, RadixCache

# The tree's page for one block is the first 64 bits of its hash, which covers the adapter, the salt and the media.
WORDS = 2


class Ranking:
    """A `RadixCache` of prefixes' hashes.

    vLLM holds a block for each hash in each KV group, at times several or none, and may drop any of them. So the tree's
    slots are not block ids but tickets that stand for hashes, and a victim is looked up in vLLM's own table.
    """

    def __init__(self, eviction: Any) -> None:
        self.tree = RadixCache(WORDS, eviction)
        self.hashes: set[bytes] = set()
        self._hash_of_ticket: dict[int, bytes] = {}
        self._unused_tickets: list[int] = []

    def match(self, hashes: Sequence[bytes], *, count: bool) -> Node:
        return self.tree.match_prefix(_key(hashes), count=count).node

    def add(self, hashes: Sequence[bytes], after: Node, priority: int, **ending: Any) -> Node:
        """`hashes` are from the start of a request, and lead through `after`."""
        hashes = hashes[after.depth // WORDS :]
        unused = self._unused_tickets
        issued = len(self._hash_of_ticket) + len(unused)
        unused.extend(range(issued, issued + len(hashes) - len(unused)))
        first = len(unused) - len(hashes)
        tickets = unused[first:]
        result = self.tree.insert(_key(hashes), tickets, priority=priority, after=after, **ending)
        known = result.prefix_len // WORDS
        del unused[first + known :]
        self._hash_of_ticket.update(zip(tickets[known:], hashes[known:], strict=True))
        self.hashes.update(hashes[known:])
        return result.node

    def evict(self, count: int) -> list[bytes]:
        tickets = self.tree.evict(count * WORDS).slots.tolist()
        hashes = list(map(self._hash_of_ticket.pop, tickets))
        self.hashes.difference_update(hashes)
        self._unused_tickets += tickets
        return hashes

    def clear(self) -> None:
        self.tree.reset()
        self.hashes.clear()
        self._hash_of_ticket.clear()
        self._unused_tickets.clear()


def _key(hashes: Sequence[bytes]) -> NDArray[np.uint32]:
    if not hashes:
        return np.empty(0, np.uint32)
    return np.frombuffer(b"".join(hashes), np.uint32).reshape(len(hashes), -1)[:, :WORDS].ravel()
