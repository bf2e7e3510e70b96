"""The cache cycle in each hybrid kind of `RadixCache`, with the same prompts and calls for the plain one."""

from typing import Any

import numpy as np

from benchmarks.cache.cycles import FreeSlots
from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import BLOCK_TOKENS, CACHE_CAPACITY, cache_workload
from radixlib import RadixCache


class _Engine:
    """Each pool but the KV's is only counted: a page's window slot and a prompt's state reuse a KV slot's number."""

    def __init__(self, page_size: int, window_capacity: int = 0, state_capacity: int = 0, **options: Any) -> None:
        self.cache = RadixCache(page_size, **options)
        self.free = FreeSlots(np.arange(CACHE_CAPACITY // page_size, dtype=np.int32))
        self.page_size, self.window, self.tiered = page_size, options.get("window", 0), "host" in options
        self.window_capacity, self.state_capacity = window_capacity, state_capacity

    def serve(self, tokens: np.ndarray) -> tuple[float, int]:
        """The microseconds inside the cache, and the tokens that hit."""
        cache, free, page = self.cache, self.free, self.page_size
        room = len(free) * page
        window_excess = max(0, cache.window_size + self.window - self.window_capacity) if self.window else 0
        state_excess = int(cache.state_count >= self.state_capacity > 0)

        start = now()
        match = cache.match_prefix(tokens)
        node = match.host_node
        lock = cache.inc_lock_ref(node)
        evicted = cache.evict(
            max(0, len(tokens) - match.length - room), window_tokens=window_excess, states=state_excess
        )
        cost = now() - start
        free.give(evicted.slots)

        if match.host_length:
            target = free.take(match.host_length // page)
            start = now()
            cache.load_back(node, target)
            unused = cache.take_transfers()[0].complete()
            match = cache.match_prefix(tokens, count=False)
            cost += now() - start
            free.give(unused.slots)

        slots = np.concatenate([match.slots, free.take((len(tokens) - match.length) // page)])
        window_slots = slots[-(self.window // page) :] if self.window else None
        state = int(slots[-1]) if self.state_capacity else None
        start = now()
        added = cache.insert(tokens, slots, window_slots=window_slots, state=state)
        cache.dec_lock_ref(node, lock.to_dec_params())
        if self.tiered:
            for transfer in cache.take_transfers():
                transfer.complete()
        cost += now() - start
        free.give(added.duplicates)
        return cost / 1e3, match.length


def hybrid_cycles(page_size: int, **options: Any) -> Sample:
    """Prompts are cut to whole blocks, since a hybrid model can resume only where an earlier prompt ended."""
    engine, workload = _Engine(page_size, **options), cache_workload()
    prompts = (tokens[: len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS] for tokens in workload.arrays())
    costs, hits = zip(*(engine.serve(tokens) for tokens in prompts if len(tokens)), strict=True)
    if engine.cache.total_size + len(engine.free) * page_size != CACHE_CAPACITY:
        raise AssertionError("slots went missing")
    return Sample(costs, workload.percent(sum(hits)))
