"""Sliding windows, recurrent state and the host tier, case by case."""

import tracemalloc

import numpy as np
import pytest

from radixlib import CacheManager, CapacityError, EvictionPolicy, HostTier, RadixCache, StaleNodeError
from tests.support.cache.kinds import POLICIES, WRITE_POLICIES, Kind, books, settle, store


def test_window_eviction_takes_interior_pages_before_any_tail():
    cache, branches = RadixCache(window=128), [range(1000), range(1000, 2000)]
    for branch in branches:
        cache.insert(branch, branch, window_slots=branch)
    cache.match_prefix(branches[1])
    assert cache.evict(window_tokens=2 * 872).window_tokens == 2 * 872
    assert [cache.peek(branch) for branch in branches] == [1000, 1000]


def prefill(manager, tokens, chunk):
    with manager.acquire(tokens, allocate=chunk) as lease:
        while lease.committed < lease.length:
            lease.commit(lease.room)
            lease.reserve(min(chunk, lease.length - lease.room))
    return lease.cached_len


@pytest.mark.parametrize("chunk", [4, 16, 28])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_prompt_that_is_recomputed_in_chunks_costs_no_other_its_last_window(page_size, chunk):
    manager = CacheManager(4096, page_size, window=16, window_capacity=96)
    busy, idle = range(1000), range(1000, 1100)
    for prompt in busy, idle, busy[:900]:
        assert prefill(manager, prompt, chunk) == 0
    assert [manager.cache.peek(prompt) for prompt in (busy, idle, busy[:900])] == [1000, 100, 900]
    assert manager.cache.node_count < 16
    manager.check()


@pytest.mark.parametrize("chunk", [4, 16, 28])
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_window_that_a_lease_missed_is_kept_for_the_next(page_size, chunk):
    manager = CacheManager(4096, page_size, window=16, window_capacity=96)
    prompts = [[*range(200), *[question] * 300] for question in range(4)]
    assert [prefill(manager, prompt, chunk) for prompt in prompts] == [0, 0, 200, 200]
    manager.check()


def test_a_window_that_a_match_missed_is_kept_for_the_next():
    cache, first, second = RadixCache(window=4), range(20), [*range(10), *range(50, 60)]
    cache.insert(first, range(20), window_slots=range(4))
    assert cache.match_prefix(second).length == 0
    cache.insert(second, range(20, 40), window_slots=range(20, 40))
    cache.evict(window_tokens=cache.window_size - 12)
    assert [cache.peek(prompt) for prompt in (first, second, range(10))] == [20, 20, 10]


def test_a_page_larger_than_the_window_keeps_the_last_page_live():
    manager = CacheManager(64, page_size=8, window=4, window_capacity=16)
    with manager.acquire(range(16), allocate=8) as lease:
        lease.commit(8)
        lease.reserve(8)
        lease.commit(16)
        assert len(lease.window_slots) == 1
    with manager.acquire(range(17)) as lease:
        assert lease.cached_len == 16
    manager.check()
    assert (manager.available_size, manager.window_available_size) == (64, 16)


def test_full_kv_without_window_kv_is_stored_and_can_be_revived():
    cache = RadixCache(window=4)
    cache.insert(range(8), range(8))
    assert (cache.total_size, cache.window_size, cache.peek(range(8))) == (8, 0, 0)
    assert cache.insert(range(8), range(8), window_slots=range(4)).prefix_len == cache.peek(range(8)) == 8


def test_reviving_window_kv_frees_no_live_slot():
    cache = RadixCache(window=2)
    cache.insert([1, 2], [0, 1], window_slots=[10, 11])
    cache.insert([3, 4], [2, 3], window_slots=cache.evict(window_tokens=2).window_slots)
    assert cache.insert([1, 2], [0, 1], window_slots=[12, 13]).window_duplicates.tolist() == []
    assert [cache.match_prefix(key).window_slots.tolist() for key in ([1, 2], [3, 4])] == [[12, 13], [10, 11]]


@pytest.mark.parametrize("sharing", [True, False])
def test_a_long_decode_needs_only_a_window_of_window_slots(sharing):
    manager = CacheManager(1000, page_size=2, window=4, window_capacity=6, sharing=sharing)
    with manager.acquire([0]) as lease:
        for length in range(1, 1000):
            lease.commit(length)
            lease.extend([length])
    assert manager.cache.peek(range(1000)) == 998 * sharing


def test_window_eviction_visits_a_prompts_children_only_when_it_matters_to_them():
    asked = []

    class Counting(EvictionPolicy):
        def priority(self, node):
            asked.append(node.depth)
            return node.last_access

    cache = RadixCache(eviction=Counting(), window=4)
    prompt = cache.insert(range(20), range(20), window_slots=range(20)).node
    for child in range(100, 200):
        cache.insert([child], [child], after=prompt, window_slots=[child])
    cache.evict(1)
    asked.clear()
    for _ in range(16):
        cache.evict(window_tokens=1)
    cache.insert(range(20), range(20), window_slots=range(20))
    cache.evict(1)
    assert len(asked) <= 4 and cache.peek([*range(20), 199]) == 21
    cache.check()


def test_the_questions_under_a_system_prompt_follow_its_window_kv():
    """Half of them have none of their own, so its return is nothing to those, and they are evicted first."""
    cache = RadixCache(window=8)
    prompt = cache.insert(range(4), range(4)).node
    questions = range(100, 140)
    for question in questions:
        cache.insert([question], [question], after=prompt, window_slots=[question] * (question % 2))

    def usable():
        cache.check()
        return [question for question in questions if cache.peek([*range(4), question]) == 5]

    assert usable() == []
    cache.insert(range(4), range(4), window_slots=range(4))
    assert usable() == list(questions[1::2])
    assert sorted(cache.evict(20).slots) == list(questions[::2])


def test_ending_a_transfer_after_a_reset_does_not_gather_the_slots_of_the_others():
    manager = CacheManager(50 * 2000, host=HostTier(50 * 2000))
    for token in range(50):
        with manager.acquire(np.full(2000, token)) as lease:
            lease.commit(2000)
    transfers = manager.take_transfers()
    manager.reset()
    tracemalloc.start()
    try:
        transfers.pop().complete()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * 2000 * 4 and manager.free_size == 2000
    manager.check()


def test_an_unlock_releases_no_state_that_its_lock_did_not_take():
    cache = RadixCache(recurrent=True)
    node = cache.insert([1, 2], [0, 1]).node
    stateless = cache.inc_lock_ref(node)
    cache.insert([1, 2], [0, 1], state=7)
    holding = cache.inc_lock_ref(node)
    cache.dec_lock_ref(node, stateless.to_dec_params())
    assert cache.evict(states=1).states.tolist() == []
    cache.dec_lock_ref(node, holding.to_dec_params())
    assert cache.evict(states=1).states.tolist() == [7]


def test_a_hit_refreshes_only_the_state_at_its_tip():
    cache, chats = RadixCache(recurrent=True), [range(3), range(10, 13)]
    for chat in chats:
        for turn in 1, 2, 3:
            cache.insert(chat[:turn], chat[:turn], state=chat[turn - 1])
    for chat in chats:
        cache.match_prefix(chat)
    assert sorted(cache.evict(states=4).states) == [0, 1, 10, 11]
    assert [cache.match_prefix(chat).state for chat in chats] == [2, 12]


def test_a_refused_kv_allocation_takes_no_state_slot():
    manager = CacheManager(4, recurrent=True, state_capacity=2)
    with pytest.raises(CapacityError, match="tokens of KV"):
        manager.acquire(range(5))
    assert (manager.free_size, manager.state_free_count) == (4, 2)


def test_a_refused_checkpoint_can_be_committed_without_it():
    manager = CacheManager(8, recurrent=True, state_capacity=1)
    with manager.acquire(range(4)) as lease:
        with pytest.raises(CapacityError, match="states"):
            lease.commit(4, checkpoint=True)
        assert lease.committed == manager.cache.total_size == 0
        lease.commit(4)
    assert manager.cache.peek(range(4)) == 4


@pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("kind", [Kind(window=True), Kind(recurrent=True)], ids=str)
def test_a_leaf_that_no_match_can_use_goes_first(kind, policy):
    cache = kind.cache(1, policy)
    store(cache, kind, [1, 2])
    cache.insert([3, 4], [2, 3], priority=9)
    store(cache, kind, [5, 6], 4)
    assert sorted(cache.evict(2).slots) == [2, 3]


def test_a_child_is_not_copied_when_its_parent_did_not_fit():
    cache = RadixCache(host=HostTier(4))
    cache.insert([9, 9], [8, 9])
    settle(cache)
    cache.insert([1, 2, 3], range(3))
    cache.insert([1, 2, 3, 4], range(4))
    assert cache.take_transfers() == []
    assert cache.evict(6).num_tokens == 6
    assert cache.match_prefix([1, 2, 3, 4]).host_length == 0


@pytest.mark.parametrize(("host_size", "copied"), [(5, [0, 1, 2, 3, 4]), (4, [0, 1, 2, 3]), (3, [])])
def test_a_chunk_takes_along_the_ancestors_without_a_copy_if_they_all_fit(host_size, copied):
    cache, node = RadixCache(host=HostTier(host_size)), None
    for chunk in [0, 1], [2, 3], [4]:
        for transfer in cache.take_transfers():
            transfer.fail()
        node = cache.insert(chunk, chunk, after=node).node
    assert [slot for transfer in cache.take_transfers() for slot in transfer.source] == copied


def test_a_page_is_never_on_a_host_that_had_no_room():
    cache = RadixCache(host=HostTier(2, "write_back"))
    cache.insert([9, 9], [8, 9])
    cache.evict(2)
    settle(cache)
    cache.inc_lock_ref(cache.match_prefix([9, 9]).host_node)
    cache.insert([1, 2], [0, 1])
    assert cache.evict(2).slots.tolist() == [0, 1] and cache.take_transfers() == []
    assert [cache.match_prefix(key).host_length for key in ([1, 2], [9, 9])] == [0, 2]


def test_a_failed_write_back_is_no_copy_and_loses_nothing():
    cache = RadixCache(host=HostTier(8, "write_back"))
    cache.insert([1, 2], [0, 1])
    cache.evict(2)
    assert cache.take_transfers()[0].fail().num_tokens == 0
    assert (cache.peek([1, 2]), cache.host_size, cache.evictable_size) == (2, 0, 2)
    assert cache.evict(2).slots.tolist() == [0, 1]


def test_pages_that_are_used_during_their_write_back_stay():
    cache = RadixCache(host=HostTier(8, "write_back"))
    cache.insert([1, 2, 3], range(3))
    cache.evict(3)
    cache.match_prefix([1, 2])
    assert settle(cache)[0].slots.tolist() == [2]


@pytest.mark.parametrize("arrives", [True, False])
def test_a_load_with_both_tiers_full_keeps_its_source(arrives):
    manager = CacheManager(2, host=HostTier(2, "write_back"))
    with manager.acquire([1, 2]) as lease:
        lease.commit(2)
    manager.evict(2)
    settle(manager)
    with manager.acquire([3, 4]) as lease:
        lease.commit(2)
    assert (manager.free_size, manager.cache.host_size) == (0, 2)

    assert manager.load_back([1, 2, 0]) == 2
    (load,) = manager.take_transfers()
    assert not load.to_host and manager.cache.host_size == 2
    (load.complete if arrives else load.fail)()
    manager.check()
    assert (manager.cache.peek([1, 2]), manager.cache.host_size) == (2 * arrives, 2)


def test_host_eviction_spares_the_parent_of_a_copy():
    """A page on the device has its ancestors there too, so the nearest case is a child that is being loaded."""
    cache = RadixCache(host=HostTier(4))
    cache.insert([1, 2], [0, 1])
    cache.insert([1, 2, 3, 4], range(4))
    settle(cache)
    cache.evict(4)
    cache.load_back(cache.match_prefix([1, 2, 3, 4]).host_node, range(4))
    (load,) = cache.take_transfers()
    cache.insert([7], [7])
    assert cache.take_transfers() == []
    load.fail()
    cache.insert([8, 8], [8, 9])
    assert cache.match_prefix([1, 2, 3, 4]).host_length == 2


@pytest.mark.parametrize(("write_policy", "moment"), list(zip(WRITE_POLICIES, range(3), strict=True)))
def test_when_each_write_policy_copies(write_policy, moment):
    cache, copies = RadixCache(host=HostTier(8, write_policy)), []
    for step in lambda: cache.insert([1, 2], [0, 1]), lambda: cache.match_prefix([1, 2]), lambda: cache.evict(2):
        step()
        copies.append(len(settle(cache)))
    assert copies == [step == moment for step in range(3)]
    assert (books(cache).total_size, cache.match_prefix([1, 2]).host_length) == (0, 2)


def test_a_device_handle_goes_stale_on_the_host_and_a_host_handle_does_not():
    cache = RadixCache(host=HostTier(8))
    node = cache.insert([1, 2], [0, 1]).node
    settle(cache)
    cache.evict(2)
    host_node = cache.match_prefix([1, 2]).host_node
    cache.load_back(host_node, [2, 3])
    settle(cache)
    assert cache.inc_lock_ref(host_node).delta == -2
    with pytest.raises(StaleNodeError):
        cache.inc_lock_ref(node)


def test_asking_again_succeeds_once_the_write_back_completes():
    manager = CacheManager(8, host=HostTier(8, "write_back"))
    with manager.acquire(range(8)) as lease:
        lease.commit(8)
    for _ in range(3):
        with pytest.raises(CapacityError, match="transfers"):
            manager.acquire([9, 9])
    (transfer,) = manager.take_transfers()
    assert len(transfer.source) == 2
    transfer.complete()
    manager.acquire([9, 9]).release()
    assert manager.cache.stats().requests == 2
