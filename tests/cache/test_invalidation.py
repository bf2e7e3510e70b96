"""Pages whose KV turned out to be wrong."""

import pytest

from radixlib import CacheManager, EventIndex, RadixCache, StaleNodeError
from tests.support.cache.kinds import SHARING_KINDS, settle, store


@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
def test_a_page_takes_all_below_it_out_of_every_tier(kind):
    cache = kind.cache()
    store(cache, kind, range(4))
    end = store(cache, kind, range(8), 10).node
    settle(cache)
    assert sorted(cache.invalidate([15, 999]).slots) == [15, 16, 17]
    found = cache.match_prefix(range(8))
    assert (found.length, found.host_length, found.branch_len) == (4 if kind.recurrent else 5, 0, 5)
    assert cache.stats().evicted_tokens == 0
    with pytest.raises(StaleNodeError):
        _ = end.depth
    cache.check()


def test_a_slot_deep_in_a_long_run_is_found():
    cache = RadixCache()
    cache.insert(range(5000), range(5000))
    assert cache.invalidate([4999, 3000, 7000]).slots.tolist() == list(range(3000, 5000))


@pytest.mark.parametrize("whole_prompt", [False, True])
def test_what_a_reader_adds_to_invalid_pages_is_never_matched(whole_prompt):
    cache = RadixCache()
    node = cache.insert([1, 2, 3], [10, 11, 12]).node
    cache.inc_lock_ref(node)
    assert cache.invalidate([11]).num_tokens == 0
    assert node.slots.tolist() == [10, 11, 12] and cache.peek([1, 2, 3]) == 1
    assert cache.insert([1, 2, 3], [10, 21, 22]).prefix_len == 1  # another request computes them again

    added = cache.insert([1, 2, 3, 4], [10, 11, 12, 13]) if whole_prompt else cache.insert([4], [13], after=node)
    assert len(added.duplicates) == 0 and cache.match_prefix([1, 2, 3, 4]).slots.tolist() == [10, 21, 22]
    cache.dec_lock_ref(node)
    cache.inc_lock_ref(added.node)
    assert cache.evict(0).num_tokens == 0
    cache.dec_lock_ref(added.node)
    assert cache.evictable_size == 6 and sorted(cache.evict(1).slots) == [11, 12, 13]
    cache.check()


def test_a_locked_page_is_freed_with_its_last_reader():
    manager = CacheManager(64, 4)
    writer = manager.acquire(range(12))
    writer.commit(12)
    reader = manager.acquire(range(16))
    manager.invalidate(writer.slots[1:2])
    reader.commit(16)
    assert manager.cache.peek(range(16)) == 4
    writer.release()
    assert manager.free_size == 64 - 16
    reader.release()
    assert manager.free_size == 64 - 4


def test_a_page_that_is_not_committed_yet_is_never_shared():
    manager = CacheManager(64, 4)
    with manager.acquire(range(12)) as lease:
        manager.invalidate(lease.slots[1:2])
        lease.commit(12)
    assert manager.cache.peek(range(12)) == 4


def test_what_a_lease_computed_from_its_own_copy_goes_too():
    manager = CacheManager(64, 4, stable_slots=True)
    with manager.acquire(range(4)) as first, manager.acquire(range(12)) as second:
        first.commit(4)
        second.commit(12)
        manager.invalidate(second.slots[:1])
        assert manager.cache.peek(range(12)) == 4


def test_a_session_does_not_resume_from_an_invalid_partial_page():
    manager = CacheManager(64, 4)
    with manager.acquire(range(6), session="s") as lease:
        lease.commit(6)
        partial = lease.slots[1:]
    manager.invalidate(partial)
    with manager.acquire(range(8), session="s") as lease:
        assert lease.cached_len == 4


def test_events_say_so_at_once_and_spare_the_pages_that_replace_them():
    manager, index = CacheManager(64, 4, events=True), EventIndex()

    def announced():
        manager.check()
        index.apply("a", manager.take_events())
        return index.match(range(12))["a"]

    with manager.acquire(range(12)) as spoilt:
        spoilt.commit(12)
        assert announced() == 12
        manager.invalidate(spoilt.slots[1:])
        assert announced() == 4
        with manager.acquire(range(12)) as again:
            again.commit(12)
    assert announced() == 12
