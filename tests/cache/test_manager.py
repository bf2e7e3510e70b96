"""Leases and sessions, case by case."""

import pytest

from radixlib import CacheManager, CapacityError, HostTier, LockError
from tests.support.cache.kinds import KINDS, POLICIES, SHARING_KINDS, books, settle


def serve(manager, tokens, **options):
    with manager.acquire(tokens, **options) as lease:
        lease.commit(lease.length)
    return lease.cached_len


def test_slots_are_consecutive_and_the_capacity_is_whole_pages():
    manager = CacheManager(15, page_size=4, first_slot=2**31 - 3)
    with manager.acquire(range(9)) as lease:
        assert lease.slots.tolist() == [2**31 - 3, 2**31 - 2, 2**31 - 1]
    assert manager.capacity == manager.free_size == 12


def test_a_lease_leaves_a_token_to_compute_and_obeys_max_cached():
    manager = CacheManager(64, page_size=2)
    assert [serve(manager, range(8), max_cached=most) for most in (None, None, 5, 0)] == [0, 6, 4, 0]


def test_only_committed_pages_are_shared_and_duplicates_are_swapped():
    manager = CacheManager(64, page_size=2, stable_slots=False)
    with manager.acquire(range(7)) as first, manager.acquire(range(7)) as second:
        assert second.cached_len == 0
        first.commit(5)
        assert manager.cache.peek(range(7)) == 4
        assert second.commit(7).tolist() == [0, 1]
        assert first.commit(7).tolist() == [2]
        assert (first.slots == second.slots).tolist() == [True, True, True, False]
        assert manager.free_size == 64 - 10


def test_a_second_release_frees_nothing():
    manager = CacheManager(4)
    first = manager.acquire(range(4))
    first.release()
    with manager.acquire(range(4)):
        first.release()
        assert manager.free_size == 0
        with pytest.raises(LockError, match="released"):
            first.commit(4)
    assert manager.free_size == 4


def test_a_lease_with_nothing_committed_gives_up_its_lock():
    manager = CacheManager(16)
    serve(manager, range(4))
    with manager.acquire(range(8)) as lease:
        assert manager.cache.protected_size == 4
        with pytest.raises(ValueError, match="-1"):
            lease.commit(-1)
    assert (manager.cache.protected_size, manager.cache.total_size, manager.free_size) == (0, 4, 12)


def test_an_error_in_the_block_releases_the_lease():
    manager = CacheManager(4)
    with pytest.raises(KeyboardInterrupt), manager.acquire(range(4)):
        raise KeyboardInterrupt
    assert manager.free_size == 4


def test_a_dropped_lease_warns_and_keeps_its_slots():
    manager = CacheManager(4)
    with pytest.warns(ResourceWarning, match="keeps its slots"):
        manager.acquire(range(3))
    manager.check()
    assert manager.available_size == 1
    manager.reset()
    assert manager.free_size == 4


def test_a_requests_own_match_is_no_room_for_it():
    manager = CacheManager(8)
    serve(manager, range(8))
    with pytest.raises(CapacityError):
        manager.acquire(range(9))
    assert manager.cache.total_size == manager.available_size == 8


def test_count_and_priority_reach_the_cache():
    manager = CacheManager(4, eviction="priority")
    serve(manager, [1, 1], priority=1)
    serve(manager, [2, 2], count=False)
    serve(manager, [3, 3])
    assert [manager.cache.peek([key, key]) for key in (1, 2, 3)] == [2, 0, 2]
    assert manager.cache.stats().requests == 2


def test_the_managers_view_cannot_change_the_cache():
    view = CacheManager(4).cache
    assert not any(hasattr(view, name) for name in ("insert", "evict", "match_prefix", "inc_lock_ref", "reset"))


def decode(manager, leases, transfers_take):
    """Decode 400 pages in each lease, with transfers that end `transfers_take` steps after they start."""
    flying, most = [], 0
    for length in range(1, 401):
        for lease in leases:
            lease.commit(length)
            lease.extend([length])
        flying.append(manager.take_transfers())
        if len(flying) > transfers_take:
            for transfer in flying.pop(0):
                transfer.complete()
        most = max(most, manager.cache.node_count)
    manager.check()
    for lease in leases:
        lease.release()
    return most


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
def test_committing_page_by_page_makes_no_long_chain(kind, policy):
    manager = kind.manager(1000, 1, policy, host_size=1000)
    assert decode(manager, [manager.acquire([0])], 0) <= 8


@pytest.mark.parametrize("transfers_take", [0, 1, 10])
@pytest.mark.parametrize("twins", [1, 2, 3])
@pytest.mark.parametrize("host_size", [50, 1000])
@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
def test_nor_do_slow_transfers_a_full_host_or_requests_that_decode_alike(kind, host_size, twins, transfers_take):
    for options in {"capacity": 1000, "stable_slots": False}, {"capacity": 1300}:  # each twin keeps its own pages
        manager = kind.manager(host_size=host_size, **options)
        assert decode(manager, [manager.acquire([0]) for _ in range(twins)], transfers_take) <= 12 + transfers_take


@pytest.mark.parametrize("kind", SHARING_KINDS, ids=str)
def test_nor_does_a_request_that_decodes_an_answer_that_is_cached(kind):
    manager = kind.manager(1000, host_size=1000)
    decode(manager, [manager.acquire([0])], 0)
    assert decode(manager, [manager.acquire([0])], 0) <= 12


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_session_keeps_its_partial_page_through_any_pressure(kind):
    manager = kind.manager(32, page_size=4)
    serve(manager, range(10), session="chat")
    for flood in range(100, 200, 20):
        settle(manager)
        manager.evict(32)
        settle(manager)
        serve(manager, range(flood, flood + 20))
    settle(manager)
    manager.evict(32)
    settle(manager)
    assert serve(manager, range(14), session="chat") == 10
    manager.release_session("chat")
    manager.release_session("unknown")
    settle(manager)
    assert manager.available_size == 32


@pytest.mark.parametrize(("edited_at", "kept"), [(9, 9), (8, 8), (6, 4), (0, 0)])
def test_an_edited_history_keeps_what_still_matches(edited_at, kept):
    manager = CacheManager(64, page_size=4)
    serve(manager, range(11), session="chat")
    assert serve(manager, [*range(edited_at), 99, 99, 99, 99], session="chat") == kept


@pytest.mark.parametrize(("edited_at", "kept"), [(9, 9), (8, 8), (7, 0)])
def test_an_edit_before_the_window_that_is_kept_starts_afresh(edited_at, kept):
    manager = CacheManager(64, page_size=2, window=2, window_capacity=64, sharing=False)
    serve(manager, range(9), session="chat")
    assert serve(manager, [*range(edited_at), 99], session="chat") == kept


def test_a_session_that_ends_during_its_turn_ends_with_the_lease():
    manager = CacheManager(16, page_size=4)
    with manager.acquire(range(6), session="chat") as lease:
        manager.release_session("chat")
        lease.commit(6)
        assert manager.available_size == 8
    assert manager.available_size == 16


@pytest.mark.parametrize("turn", [range(40), [0, 99] * 20], ids=["continued", "edited"])
def test_a_refused_turn_loses_nothing_of_its_session(turn):
    manager = CacheManager(16, page_size=4)
    serve(manager, range(6), session="chat")
    before = books(manager.cache), manager.free_size
    with pytest.raises(CapacityError):
        manager.acquire(turn, session="chat")
    assert (books(manager.cache), manager.free_size) == before
    assert serve(manager, range(7), session="chat") == 6


@pytest.mark.parametrize("history", [8, 10])
def test_a_turn_that_waits_for_a_write_back_keeps_its_history_safe(history):
    manager = CacheManager(24, page_size=4, host=HostTier(64, "write_back"))
    serve(manager, range(history), session="chat")
    serve(manager, range(100, 112))
    with pytest.raises(CapacityError, match="written back"):
        manager.acquire(range(20), session="chat")
    for _ in range(2):
        settle(manager)
        manager.evict(24)
    assert serve(manager, range(20), session="chat") == history
