"""The cache workload's timed loops. One loop serves our cache and the peers', each behind a thin driver."""

from typing import Any, Protocol

import numpy as np

from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import BLOCK_TOKENS, CACHE_CAPACITY, cache_workload
from radixlib import CacheManager, RadixCache


class Driver(Protocol):
    """`make_key` and `make_slots` build a cache's preferred input, and are never timed."""

    page_size: int
    tokens_per_slot: int
    size: int
    matched_slots: Any
    freed: list

    def make_key(self, tokens: np.ndarray) -> Any: ...
    def make_slots(self, slots: np.ndarray) -> Any: ...
    def match(self, key: Any) -> int: ...
    def lock(self) -> None: ...
    def evict(self, tokens: int) -> None: ...
    def insert(self, key: Any, slots: Any, matched: int) -> None: ...
    def unlock(self) -> None: ...


class Ours:
    """`RadixCache`, given both tokens and slots as `form`: "list" or a NumPy integer type."""

    def __init__(self, page_size: int, form: str = "int32", eviction: str = "lru") -> None:
        self._cache = RadixCache(page_size=page_size, eviction=eviction)
        self._form = form
        self.page_size = self.tokens_per_slot = page_size
        self.freed: list = []

    @property
    def size(self) -> int:
        return self._cache.total_size

    def make_key(self, tokens: np.ndarray) -> Any:
        return tokens.tolist() if self._form == "list" else tokens.astype(self._form)

    make_slots = make_key

    def match(self, key: Any) -> int:
        match = self._cache.match_prefix(key)
        self._node = match.node
        self.matched_slots = match.slots
        return match.length

    def lock(self) -> None:
        self._lock = self._cache.inc_lock_ref(self._node)

    def evict(self, tokens: int) -> None:
        self.freed = [self._cache.evict(tokens).slots]

    def insert(self, key: Any, slots: Any, matched: int) -> None:
        self._cache.insert(key, slots)

    def unlock(self) -> None:
        self._cache.dec_lock_ref(self._node, self._lock.to_dec_params())


class FreeSlots:
    """The engine's allocator: the slots that were evicted last are used first."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots = slots
        self._used = 0

    def __len__(self) -> int:
        return len(self._slots) - self._used

    def take(self, count: int) -> np.ndarray:
        self._used += count
        return self._slots[self._used - count : self._used]

    def give(self, slots: np.ndarray) -> None:
        self._used -= len(slots)
        self._slots[self._used : self._used + len(slots)] = slots


def replay(cache: Driver, free: FreeSlots) -> tuple[list[float], list[int]]:
    """Match with slots, lock, evict the shortfall, insert and unlock. Gives each request's µs and matched tokens."""
    capacity = len(free) * cache.tokens_per_slot
    costs, matches = [], []
    for tokens in cache_workload().arrays():
        length = len(tokens) - len(tokens) % cache.page_size
        key = cache.make_key(tokens[:length])
        excess = length - len(free) * cache.tokens_per_slot

        start = now()
        matched = cache.match(key)
        cache.lock()
        if excess > matched:
            cache.evict(excess - matched)
        cost = now() - start

        if excess > matched:
            for slots in cache.freed:
                free.give(np.asarray(slots))
        new_slots = free.take((length - matched) // cache.tokens_per_slot)
        slots = cache.make_slots(np.concatenate([np.asarray(cache.matched_slots), new_slots]))

        start = now()
        cache.insert(key, slots, matched)
        cache.unlock()
        costs.append((cost + now() - start) / 1e3)
        matches.append(matched)
    if cache.size + len(free) * cache.tokens_per_slot != capacity:
        raise AssertionError(f"slots went missing: {cache.size} tokens are cached and {len(free)} slots are free")
    return costs, matches


def empty_pool(cache: Driver) -> FreeSlots:
    return FreeSlots(np.arange(CACHE_CAPACITY // cache.tokens_per_slot, dtype=np.int32))


def cache_cycles(cache: Driver) -> Sample:
    costs, matches = replay(cache, empty_pool(cache))
    return Sample(costs, cache_workload().percent(sum(matches)))


def _complete_transfers(manager: CacheManager) -> None:
    for transfer in manager.take_transfers():
        transfer.complete()


def lease_cycles(page_size: int, form: str = "int32", **options: Any) -> Sample:
    """Acquire, read the slots, commit and release, on a `CacheManager` with these options.

    A host tier also loads back and ends its transfers. Recurrent state is checkpointed where the prompt left the cached
    KV, and at its last whole block, where the trace's next turn resumes.
    """
    manager = CacheManager(capacity=CACHE_CAPACITY, page_size=page_size, **options)
    tiered, recurrent = "host" in options, "recurrent" in options
    workload, costs, hits = cache_workload(), [], 0
    for tokens in workload.prompts(form):
        length = len(tokens)
        start = now()
        while tiered and manager.load_back(tokens):
            _complete_transfers(manager)
        with manager.acquire(tokens) as lease:
            hits += lease.cached_len
            _ = lease.slots
            if recurrent:
                for position in (lease.branch_len, length - length % BLOCK_TOKENS):
                    if position > lease.committed:
                        lease.commit(position, checkpoint=True)
            lease.commit(length)
        if tiered:
            _complete_transfers(manager)
        costs.append((now() - start) / 1e3)
    manager.check()
    return Sample(costs, workload.percent(hits))
