"""The ceilings on a hit rate: eviction by furthest next use, and a cache that never evicts."""

import heapq

import numpy as np

from radixlib.replay.trace import Trace


class Future:
    """For each request, which later requests are the next to use its blocks.

    Whoever uses a block uses all before it, so along a prompt the next use only gets later. A prompt is thus a few
    runs of blocks with the same next user, and evicting by furthest next use takes leaves first without a tree.
    """

    def __init__(self, trace: Trace) -> None:
        never = len(trace)
        self._lengths: list[int] = (trace.input_lengths // trace.block_size).tolist()
        self._runs: list[list[tuple[int, int]]] = [[] for _ in range(never)]  # (next user, where the run ends)
        next_user = np.full(int(trace._ids.max()) + 1, never)
        for index in reversed(range(never)):
            blocks = trace._key(index)[:-1]
            users = next_user[blocks]
            next_user[blocks] = index
            start = 0
            while start < len(users) and (user := int(users[start])) != never:
                start = int(users.searchsorted(user, "right"))
                self._runs[index].append((user, start))

    def hit_blocks(self, capacity: int, warmup: int) -> list[int]:
        """The blocks that each request hits in a cache of `capacity` blocks.

        Nothing is kept for the first `warmup` requests: their hits do not count, and a policy that spent the room on
        later ones would pass the ceiling.
        """
        kept_for = [0] * len(self._lengths)  # cached blocks, by their next user
        furthest: list[int] = []  # a heap of negated users
        size = 0
        for index, (length, runs) in enumerate(zip(self._lengths, self._runs, strict=True)):
            # Like the real cache, this one holds the running prompt, or as much of it as fits.
            length = min(length, capacity)
            size -= kept_for[index]
            while size + length > capacity:
                user = -furthest[0]
                evicted = min(kept_for[user], size + length - capacity)
                kept_for[user] -= evicted
                size -= evicted
                if not kept_for[user]:
                    heapq.heappop(furthest)
            start = 0
            for user, end in runs:
                if user >= warmup and (count := min(end, length) - start) > 0:
                    if not kept_for[user]:
                        heapq.heappush(furthest, -user)
                    kept_for[user] += count
                    size += count
                start = end
        return kept_for
