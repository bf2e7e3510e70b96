"""Sizes, locks, pages, handles and namespaces in a plain cache."""

import itertools

import numpy as np
import pytest

from radixlib import CacheManager, DecLockRefParams, HostTier, LockError, RadixCache, RadixError, StaleNodeError
from tests.support.cache.kinds import books, settle


def sizes(cache):
    cache.check()
    return cache.protected_size, cache.evictable_size


def test_a_split_keeps_the_sizes_right():
    cache = RadixCache()
    node = cache.insert([1, 2, 3, 4], range(4)).node
    cache.insert([1, 2, 5, 6], [0, 1, 4, 5])
    assert sizes(cache) == (0, 6)
    lock = cache.inc_lock_ref(node)
    assert sizes(cache) == (4, 2)
    cache.dec_lock_ref(node, lock.to_dec_params())
    assert sizes(cache) == (0, 6)


def test_a_second_unlock_is_refused_and_the_next_lock_protects():
    cache = RadixCache()
    node = cache.insert([1, 2, 3], range(3)).node
    cache.inc_lock_ref(node)
    cache.dec_lock_ref(node)
    with pytest.raises(LockError, match="no lock is held"):
        cache.dec_lock_ref(node)
    assert sizes(cache) == (0, 3)
    cache.inc_lock_ref(node)
    assert cache.evict(3).num_tokens == 0


def test_used_params_cannot_release_another_requests_lock():
    cache = RadixCache()
    node = cache.insert([1, 2, 3], range(3)).node
    first, _ = cache.inc_lock_ref(node), cache.inc_lock_ref(node)
    cache.dec_lock_ref(node, first.to_dec_params())
    with pytest.raises(LockError, match="already released"):
        cache.dec_lock_ref(node, first.to_dec_params())
    assert sizes(cache) == (3, 0)


def test_a_lock_is_released_only_where_it_was_taken():
    cache = RadixCache(window=2)
    node = cache.insert([1, 2, 3], range(3), window_slots=range(3)).node
    above = cache.match_prefix([1, 2]).node
    lock = cache.inc_lock_ref(node)
    for wrong in (above, None), (above, lock.to_dec_params()), (node, DecLockRefParams(swa_uuid_for_lock=2)):
        with pytest.raises(LockError):
            cache.dec_lock_ref(*wrong)
    assert sizes(cache) == (3, 0)


def test_a_lock_covers_the_matched_node_itself():
    cache = RadixCache()
    cache.insert([1, 2, 3], range(3))
    cache.inc_lock_ref(cache.match_prefix([1, 2, 3]).node)
    assert cache.evict(100).slots.tolist() == []


def test_a_handle_from_another_cache_is_refused():
    caches = RadixCache(), RadixCache()
    node, twin = (cache.insert([1, 2, 3], range(3)).node for cache in caches)
    foreign, _ = caches[0].inc_lock_ref(node), caches[1].inc_lock_ref(twin)
    before = [books(cache) for cache in caches]
    for call in caches[1].inc_lock_ref, caches[1].dec_lock_ref, lambda after: caches[1].insert([4], [4], after=after):
        with pytest.raises(StaleNodeError, match="another cache"):
            call(node)
    with pytest.raises(LockError):
        caches[1].dec_lock_ref(twin, foreign.to_dec_params())
    assert node != twin and [books(cache) for cache in caches] == before


def test_a_handle_does_not_come_back_to_life_with_its_prefix():
    cache = RadixCache()
    node = cache.insert([1, 2, 3], range(3)).node
    cache.evict(1)
    cache.insert([1, 2, 3], range(3))
    with pytest.raises(StaleNodeError, match="evicted"):
        cache.inc_lock_ref(node)
    assert repr(node) == "Node(stale)"


def test_the_second_of_two_equal_inserts_gets_the_first_ones_slots():
    cache = RadixCache()
    cache.insert([1, 2, 3], [0, 1, 2])
    added = cache.insert([1, 2, 3], [3, 4, 5])
    assert (added.prefix_len, added.duplicates.tolist(), added.slots.tolist()) == (3, [3, 4, 5], [0, 1, 2])


def test_a_key_shorter_than_a_page_is_a_miss():
    cache = RadixCache(page_size=16)
    cache.insert(range(16), [0])
    assert cache.match_prefix(range(5)).length == cache.insert(range(5), [1]).prefix_len == 0
    assert (cache.node_count, cache.total_size) == (1, 16)


def test_a_chain_deeper_than_the_recursion_limit():
    cache, tokens, node = RadixCache(page_size=512), np.arange(2048 * 512, dtype=np.int32), None
    for page in range(2048):
        node = cache.insert(tokens[512 * page : 512 * (page + 1)], [page], after=node).node
    assert cache.node_count == 2048
    assert cache.match_prefix(tokens).slots.tolist() == list(range(2048))
    cache.check()
    assert cache.evict(len(tokens)).slots.tolist() == list(reversed(range(2048)))


def test_peek_changes_nothing():
    cache = RadixCache()
    node = cache.insert([1, 2, 3, 4], range(4)).node
    before = books(cache), node.last_access, node.hit_count
    assert cache.peek([1, 2, 9]) == 2
    assert (books(cache), node.last_access, node.hit_count) == before


def test_results_belong_to_the_caller():
    cache = RadixCache()
    tokens, slots = np.arange(4, dtype=np.int32), np.arange(4, dtype=np.int32)
    cache.insert(tokens, slots)
    tokens[:] = slots[:] = cache.match_prefix(range(4)).slots[:] = 9
    assert cache.match_prefix(range(4)).slots.tolist() == [0, 1, 2, 3]


NAMESPACES = [None, 0, 1, -1, -2, 2**70, "", "1", b"1", (), (None,), (1,), ((1,),), ("ab", "c"), ("a", "bc"), "abc"]


def test_namespaces_never_share_data():
    cache = RadixCache()
    for slot, namespace in enumerate(NAMESPACES):
        assert cache.insert([7], [slot], namespace).prefix_len == 0
    assert [cache.match_prefix([7], namespace).slots[0] for namespace in NAMESPACES] == list(range(len(NAMESPACES)))
    assert cache.match_prefix([7], np.int64(1)).slots.tolist() == [2]


@pytest.mark.parametrize(
    "start",
    [lambda cache: cache.match_prefix([1, 2], "tenant"), lambda cache: cache.insert([1], [], "tenant")],
    ids=["a miss", "less than a page"],
)
def test_continuing_from_the_root_stays_in_the_namespace(start):
    cache = RadixCache(page_size=2)
    root = cache.insert([], [], after=start(cache).node).node
    cache.insert([1, 2], [0], after=root)
    cache.insert([3, 4], [1], "other", after=root)
    assert [cache.peek([1, 2], namespace) for namespace in ("tenant", None, "other")] == [2, 0, 0]
    assert [cache.peek([3, 4], namespace) for namespace in ("tenant", None, "other")] == [0, 0, 2]


@pytest.mark.parametrize("session", [None, "chat"])
def test_leases_never_cross_namespaces(session):
    for first, second in itertools.permutations(NAMESPACES[-6:], 2):
        manager = CacheManager(64, page_size=4)
        with manager.acquire(range(3 if session else 8), first, session=session) as lease:
            lease.commit(lease.length)
        with manager.acquire(range(12), second, session=session) as lease:
            assert lease.cached_len == 0


def test_passing_namespaces_leave_nothing_behind():
    cache, used = RadixCache(), set()
    for salt in range(2000):
        cache.insert([1, 2], [0, 1], salt)
        cache.evict(2)
        used.add(cache.stats().bytes_used)
    cache.check()
    assert len(used) == 1


def test_stats():
    cache = RadixCache(page_size=2)
    assert cache.stats().hit_rate == 0
    empty = cache.stats().bytes_used
    cache.insert(range(1000), range(500))
    assert cache.stats().bytes_used >= empty + 4 * 1500
    cache.inc_lock_ref(cache.match_prefix([0, 1, 2, 3, 4, 9, 9]).node)
    cache.match_prefix([9, 9, 9])
    cache.match_prefix(range(4), count=False)
    cache.evict(5)
    stats = cache.stats()
    assert (stats.requests, stats.input_tokens, stats.hit_tokens, stats.hit_rate) == (2, 10, 4, 0.4)
    assert (stats.evicted_tokens, stats.total_size, stats.protected_size, stats.evictable_size) == (6, 994, 4, 990)
    assert stats.node_count == 2


@pytest.mark.parametrize(
    ("again", "named"),
    [
        ({"slots": [3, 1]}, "slot 1"),
        ({"slots": [3, 3]}, "slot 3"),
        ({"window_slots": [11]}, "window slot 11"),
        ({"state": 20}, "state 20"),
    ],
)
def test_check_finds_a_slot_that_was_given_twice(again, named):
    cache = RadixCache(window=2, recurrent=True)
    cache.insert([1, 2], [0, 1], window_slots=[10, 11], state=20)
    cache.check()
    cache.insert([3, 4], **{"slots": [2, 3]} | again)
    with pytest.raises(RadixError, match=f"^{named} has two owners"):
        cache.check()


def test_check_finds_a_cached_slot_that_was_given_for_a_load():
    cache = RadixCache(host=HostTier(8))
    cache.insert([1], [0])
    settle(cache)
    cache.evict(1)
    cache.insert([2], [0])
    cache.load_back(cache.match_prefix([1]).host_node, [0])
    with pytest.raises(RadixError, match="slot 0 has two owners"):
        cache.check()


def test_a_repr_says_what_is_held():
    cache = RadixCache(2, window=2, recurrent=True, host=HostTier(8))
    cache.inc_lock_ref(cache.insert(range(4), [0, 1], window_slots=[0], state=0).node)
    assert (
        repr(cache)
        == "<RadixCache of 4 tokens in pages of 2: 4 locked, 2 nodes, 2 with window KV, 1 states, 0 on the host>"
    )
    manager = CacheManager(4096, 16)
    with manager.acquire(range(40), lookahead=2) as lease:
        lease.commit(32)
        assert repr(manager) == "<CacheManager of 4,096 tokens in pages of 16: 4,048 free, 32 cached, 4,048 available>"
        assert repr(lease) == "<Lease of 40 tokens: 0 were cached, 32 committed, room for 42>"
    assert repr(lease) == "<Lease, released: 0 tokens were cached>"
    assert repr(manager.cache) == "<CacheView of 32 tokens in pages of 16: 0 locked, 1 nodes>"
