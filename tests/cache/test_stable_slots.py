"""By default, a lease's block table is append-only."""

import pytest

from radixlib import CacheManager, CapacityError
from tests.support.cache.kinds import SHARING_KINDS, settle


def test_a_duplicate_stays_the_leases_own_while_its_later_pages_are_shared():
    manager = CacheManager(64, 4)
    first, second = manager.acquire(range(8)), manager.acquire(range(12))
    table = second.slots.tolist()
    first.commit(8)
    assert second.commit(12).tolist() == [] and second.slots.tolist() == table
    with manager.acquire(range(13)) as third:
        assert third.slots.tolist()[:3] == [*first.slots, table[2]]
    with manager.acquire([99] * manager.available_size) as rest:
        assert set(rest.slots).isdisjoint(table)
    first.release()
    second.release()
    assert (manager.cache.total_size, manager.free_size) == (12, 52)


def test_truncate_keeps_the_pages():
    with CacheManager(64, 4).acquire(range(4), lookahead=8) as lease:
        table = lease.slots.tolist()
        lease.truncate(4)
        assert (lease.room, lease.slots.tolist()) == (4, table)
        assert len(lease.reserve(8)) == 0 and len(lease.reserve(1)) == 1


@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
@pytest.mark.parametrize("length", [8, 300])
def test_a_request_that_fits_is_not_refused_for_its_own_duplicates(kind, length):
    """Prompt logprobs recompute a cached prompt. Both copies together would fill the pool."""
    manager = kind.manager(2 * length, host_size=4 * length)
    for _ in range(2):
        settle(manager)
        with manager.acquire(range(length), max_cached=0) as lease:
            table = lease.slots.tolist()
            lease.commit(length, checkpoint=kind.recurrent)
            settle(manager)
            table += lease.reserve(length).tolist()
            assert lease.slots.tolist() == table and len(set(table)) == 2 * length
            manager.check()
    with manager.acquire(range(length + 1)) as lease:
        assert lease.slots.tolist()[:length] == table[:length]


def test_nor_when_it_recomputes_in_chunks():
    manager = CacheManager(160, 4)
    for _ in range(2):
        with manager.acquire(range(150), max_cached=0, allocate=16) as lease:
            table = lease.slots.tolist()
            while lease.committed < 150:
                lease.commit(lease.room)
                table += lease.reserve(min(16, 150 - lease.room)).tolist()
            assert lease.slots.tolist() == table
            manager.check()


def test_nor_for_its_duplicates_of_window_kv():
    manager = CacheManager(64, window=4, window_capacity=8)
    for _ in range(2):
        with manager.acquire(range(4), max_cached=0) as lease:
            table = lease.window_slots.tolist()
            lease.commit(4)
            lease.reserve(4)
            assert lease.window_slots.tolist()[:4] == table
            manager.check()


def test_a_refusal_leaves_both_copies():
    manager = CacheManager(16)
    with manager.acquire(range(8)) as first:
        first.commit(8)
    with manager.acquire(range(8), max_cached=0) as second:
        second.commit(8)
        with pytest.raises(CapacityError):
            second.reserve(9)
        assert manager.free_size == 0


def test_a_page_that_another_lease_reads_keeps_its_slot():
    manager = CacheManager(16)
    with manager.acquire(range(8)) as first, manager.acquire(range(8)) as second:
        first.commit(8)
        second.commit(8)
        with pytest.raises(CapacityError):
            second.reserve(1)
        first.release()
        assert len(second.reserve(8)) == 8


def test_a_session_goes_on_from_the_trees_pages():
    manager = CacheManager(64, 4)
    with manager.acquire(range(10)) as first, manager.acquire(range(10), session="s") as second:
        first.commit(10)
        second.commit(10)
        expected = [*first.slots[:2], second.slots[2]]
    with manager.acquire(range(11), session="s") as lease:
        assert (lease.cached_len, lease.slots.tolist(), manager.free_size) == (10, expected, 52)
