"""Long runs of consecutive slots are stored packed. No call may be able to tell."""

import contextlib

import numpy as np
import pytest

from radixlib import CacheManager, HostTier, RadixCache
from radixlib._core.memory import fail_allocation


def slots_in_runs(rng, count, mean_run, first):
    """Distinct slots from `first` on, in runs that are shuffled."""
    cuts = np.flatnonzero(rng.random(count) < 1 / mean_run)
    runs = np.split(np.arange(first, first + count), cuts)
    return np.concatenate([runs[i] for i in rng.permutation(len(runs))])


@pytest.mark.parametrize("mean_run", [1, 8, 40, 300, 10**6])
@pytest.mark.parametrize("seed", range(4))
def test_slots_come_back_as_given_through_splits_and_trims(mean_run, seed):
    rng = np.random.default_rng(seed)
    count = int(rng.choice([255, 256, 321, 5000, 70_000]))
    slots = slots_in_runs(rng, count, mean_run, first=2**31 - count if seed % 2 else 0)
    cache = RadixCache()
    cache.insert(range(count), slots)
    while count:
        cut = int(rng.integers(count + 1))
        assert np.array_equal(cache.match_prefix(range(cut)).slots, slots[:cut])
        assert len(cache.insert(range(count), slots[:count]).duplicates) == 0
        freed = cache.evict(int(rng.integers(1, count // 3 + 2))).slots
        assert np.array_equal(np.sort(freed), np.sort(slots[count - len(freed) : count]))
        count -= len(freed)
        cache.check()


def test_chunks_of_a_lease_merge_and_travel_to_the_host_with_their_slots():
    manager = CacheManager(4096, host=HostTier(4096))
    with manager.acquire(range(3000)) as lease:
        slots = lease.slots
        for done in 1000, 2000, 3000:
            lease.commit(done)
            (transfer,) = manager.take_transfers()
            assert np.array_equal(transfer.source, slots[done - 1000 : done])
            transfer.complete()
    assert manager.cache.node_count == 1
    with manager.acquire(range(3001)) as lease:
        assert np.array_equal(lease.slots[:3000], slots)
    manager.check()


@pytest.mark.parametrize("allocations", range(16))
def test_a_failed_allocation_loses_no_packed_slot(allocations):
    manager = CacheManager(4096)
    with manager.acquire(range(3000)) as lease:
        fail_allocation(allocations)
        try:
            with contextlib.suppress(MemoryError):
                lease.commit(1000)
                lease.commit(3000)
        finally:
            fail_allocation(-1)
        lease.commit(3000)
    manager.check()
    assert manager.cache.peek(range(3000)) == 3000
