"""Calls on short keys, where the fixed cost of a call and the size of the tree show."""

from functools import partial

import numpy as np

from benchmarks.cache.cycles import Driver
from benchmarks.harness.measure import now, time_batches
from benchmarks.harness.rows import Sample

LEAF_TOKENS = 16
_KEYS_AT_ONCE = 10_000
_SCRAMBLE = 2_654_435_761


def leaf_keys(numbers: np.ndarray, half: int = LEAF_TOKENS) -> np.ndarray:
    """A row for each number: `half` tokens that all rows share, then `half` of its own."""
    keys = np.tile(np.arange(2 * half, dtype=np.int32), (len(numbers), 1))
    # An odd multiplier keeps the first tokens distinct, but out of the order in which a hash table would like them.
    keys[:, half] = numbers.astype(np.int64) * _SCRAMBLE % 2**31
    return keys


def grow_leaves(cache: Driver, count: int, half: int = LEAF_TOKENS) -> None:
    """Give `cache`, whose pages are single tokens, `count` leaves under one shared node."""
    slots, matched = np.arange(2 * half, dtype=np.int32), 0
    own_slots = slots[half:]
    for numbers in np.array_split(np.arange(count), count // _KEYS_AT_ONCE + 1):
        for key in leaf_keys(numbers, half):
            cache.insert(cache.make_key(key), cache.make_slots(slots), matched)
            own_slots += half
            matched = half


def cached_key(cache: Driver, length: int) -> object:
    """A key that `cache` holds in full, over two nodes, among a thousand like it."""
    grow_leaves(cache, 1_000, length // 2)
    return cache.make_key(leaf_keys(np.array([500]), length // 2)[0])


def matches(cache: Driver) -> Sample:
    key = cached_key(cache, 256)
    costs = time_batches(partial(cache.match, key), batches=100, calls=200)
    return Sample(costs, len(cache.matched_slots))


def evictions(cache: Driver, leaves: int = 100_000, calls: int = 200) -> Sample:
    grow_leaves(cache, leaves)
    before = cache.size
    costs = time_batches(partial(cache.evict, LEAF_TOKENS), batches=calls, calls=1)
    return Sample(costs, before - cache.size)


def churn(cache: Driver, leaves: int, steps: int = 20_000) -> Sample:
    """Match a leaf at random, insert a new one and evict the oldest, so that the tree keeps its size."""
    grow_leaves(cache, leaves)
    # The first `steps` leaves are the ones that will be evicted.
    resident = leaf_keys(np.random.default_rng(0).integers(steps, leaves, steps))
    fresh = leaf_keys(np.arange(leaves, leaves + steps))
    slots = np.arange(2 * LEAF_TOKENS, dtype=np.int32)
    slots[LEAF_TOKENS:] += leaves * LEAF_TOKENS
    costs, matched = [], 0
    for old, new in zip(resident, fresh, strict=True):
        start = now()
        matched += cache.match(old)
        cache.insert(new, slots, LEAF_TOKENS)
        cache.evict(LEAF_TOKENS)
        costs.append((now() - start) / 1e3)
        slots[LEAF_TOKENS:] = cache.freed[0]
    return Sample(costs, matched / steps)
