"""What an engine's scheduler asks at a request's start and says at its end."""

import pytest

from radixlib import CacheManager, CapacityError, RadixCache, StaleNodeError
from tests.support.cache.kinds import books


def test_lookahead_and_headroom_are_granted_together_or_not_at_all():
    manager = CacheManager(16, 4)
    with pytest.raises(CapacityError):
        manager.acquire(range(8), lookahead=5, headroom=1)
    with manager.acquire(range(8), lookahead=3, headroom=4) as lease:
        assert (lease.length, lease.room, manager.free_size) == (8, 11, 4)
        for tokens, headroom in (2, 1), (1, 5):
            with pytest.raises(CapacityError):
                lease.reserve(tokens, headroom)
        assert len(lease.reserve(1, headroom=4)) == 0 and len(lease.reserve(1)) == 1
    with pytest.raises(ValueError, match="longer than the limit"):
        manager.acquire(range(8), lookahead=2**26)


@pytest.mark.parametrize("idle_sessions", [0, 3])
def test_a_prompt_that_hits_the_last_state_gets_in_as_a_miss(idle_sessions):
    manager = CacheManager(1024, 4, recurrent=True, state_capacity=1 + idle_sessions)
    for name in range(idle_sessions):
        with manager.acquire([100 + name] * 5, session=name) as lease:
            lease.commit(5)
    with manager.acquire(range(8)) as lease:
        lease.commit(8)
    assert manager.cache.peek(range(12)) == 8
    with manager.acquire(range(12)) as lease:
        assert (lease.cached_len, lease.source_state, lease.branch_len) == (0, None, 8)


def test_a_request_is_counted_with_the_hit_that_it_was_admitted_on():
    cache = RadixCache()
    cache.insert([1, 2], [0, 1], "a")
    node = cache.match_prefix([1, 2, 3, 4], "a", count=False).node
    cache.insert([1, 2, 3], [0, 1, 2], "a")
    before = books(cache)
    for error, arguments in (ValueError, (node, [1])), (ValueError, (node, [1, 2], "b")), (TypeError, (None, [1])):
        with pytest.raises(error):
            cache.count_request(*arguments)
    assert books(cache) == before
    cache.count_request(node, [1, 2, 3, 4])
    stats = cache.stats()
    assert (stats.requests, stats.input_tokens, stats.hit_tokens, node.hit_count) == (1, 4, 2, 2)


def test_a_node_tells_its_slots_and_path():
    cache = RadixCache(2)
    node, root = cache.insert(range(6), [7, 8, 9]).node, cache.match_prefix([]).node
    assert (node.path, root.path, root.slots.tolist()) == ((node,), (), [])
    fork = cache.match_prefix(range(4)).node
    assert (node.path, node.slots.tolist(), fork.slots.tolist()) == ((fork, node), [7, 8, 9], [7, 8])
    cache.reset()
    for name in "slots", "path":
        with pytest.raises(StaleNodeError):
            getattr(node, name)


BAD_ENDINGS = [
    (ValueError, {"outcome": "stop"}),
    (TypeError, {"outcome": 1}),
    (ValueError, {"answer_len": -1}),
    (TypeError, {"answer_len": 1.5}),
]


@pytest.mark.parametrize(("error", "ending"), [*BAD_ENDINGS, (TypeError, {"finished": None})])
def test_a_bad_ending_is_refused_but_the_lease_is_released(error, ending):
    manager = CacheManager(8)
    lease = manager.acquire(range(8))
    with pytest.raises(error, match=next(iter(ending))):
        lease.release(**ending)
    assert manager.free_size == 8


@pytest.mark.parametrize(("error", "ending"), BAD_ENDINGS)
def test_an_insert_with_a_bad_ending_takes_nothing(error, ending):
    cache = RadixCache()
    with pytest.raises(error, match=next(iter(ending))):
        cache.insert([1], [0], **ending)
    assert cache.total_size == 0
