import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from radixlib import CacheManager, EventIndex, HostTier, RadixCache
from radixlib._core.memory import fail_allocation
from radixlib.events import AllBlocksCleared, BlockRemoved
from tests.support.event_traffic import Traffic


def test_events_are_off_by_default():
    cache = RadixCache()
    cache.insert([1, 2], [0, 1])
    assert cache.take_events() == []


def test_only_what_changes_is_announced():
    cache = RadixCache(2, events=True)
    cache.insert([1, 2, 3, 4, 5], [0, 1], namespace=("sql", None))
    cache.insert([1, 2, 7, 8], [0, 2], namespace=("sql", None))
    cache.match_prefix([1, 2, 7, 8], ("sql", None))
    cache.evict(2)
    cache.reset()
    first, second, removed, cleared = cache.take_events()
    assert (first.token_ids, first.parent_block_hash, first.block_size) == ([1, 2, 3, 4], None, 2)
    assert (second.token_ids, second.parent_block_hash) == ([7, 8], first.block_hashes[0])
    assert (first.namespace, removed, cleared) == (
        ("sql", None),
        BlockRemoved(first.block_hashes[1:]),
        AllBlocksCleared(),
    )
    assert cache.take_events() == []


def test_a_hash_names_one_prefix_in_one_namespace():
    cache = RadixCache(events=True)
    for namespace, tokens in itertools.product(
        [None, 1, "1", ("ab", "c"), ("a", "bc")], itertools.product(range(3), repeat=4)
    ):
        cache.insert(tokens, range(4), namespace=namespace)
    hashes = [block for event in cache.take_events() for block in event.block_hashes]
    assert len(set(hashes)) == len(hashes) == cache.total_size


def test_hashes_are_the_same_in_every_process():
    code = "from radixlib import *; c = RadixCache(2, events=True); c.insert([1, 2], [0], ('a', 1))\n"
    code += "print(c.take_events())"
    cache = RadixCache(2, events=True)
    cache.insert([1, 2], [0], ("a", 1))
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2])
    assert printed.strip() == repr(cache.take_events())


def test_a_chain_of_10_000_nodes_is_announced_root_first():
    cache, node = RadixCache(events=True), None
    for depth in range(10_000):
        node = cache.insert([depth], [depth], after=node).node
        cache.inc_lock_ref(node)  # so that no two nodes are joined
    assert cache.node_count == 10_000
    events = cache.take_events()
    assert [event.token_ids for event in events] == [[depth] for depth in range(10_000)]
    assert [event.parent_block_hash for event in events] == [None, *(event.block_hashes[0] for event in events[:-1])]


@pytest.mark.parametrize("page_size", [1, 3])
@pytest.mark.parametrize("write_policy", [None, "write_through", "write_through_selective", "write_back"])
def test_an_index_that_hears_the_events_agrees_with_the_cache(page_size, write_policy):
    host = write_policy and HostTier(40 * page_size, write_policy)
    traffic, index = Traffic(RadixCache(page_size, host=host, events=True), seed=page_size), EventIndex()
    for _ in range(600):
        traffic.step()
        index.apply("a", traffic.cache.take_events())
        traffic.cache.check()
        traffic.assert_known_to(lambda *query, **tier: index.match(*query, **tier).get("a", 0))
    counts = index.stats()
    assert counts["removed"] > 100
    assert counts["orphans"] == counts["repeats"] == counts["unknown_removals"] == counts["refused"] == 0


def test_a_manager_announces_committed_pages_only():
    manager, index = CacheManager(32, page_size=2, events=True), EventIndex()
    for start in (0, 100, 0, 200):
        tokens = list(range(start, start + 15))
        with manager.acquire(tokens[:3]) as lease:
            for length in range(3, 15):
                lease.extend(tokens[length : length + 1])
                lease.commit(length)
                index.apply("a", manager.take_events())
                for query in (tokens, range(15), range(100, 115)):
                    assert index.match(query).get("a", 0) == manager.cache.peek(query)
    manager.check()


def test_events_that_nobody_takes_give_way_to_a_fresh_announcement():
    cache, index = RadixCache(16, events=True), EventIndex()
    cache.insert(range(32), [0, 1])
    index.apply("a", cache.take_events())
    for round_number in range(100):
        cache.evict(cache.total_size)
        tokens = np.arange(2**16) + 1 + round_number
        cache.insert(tokens, range(2**12))
    events = cache.take_events()
    assert (len(events), events[0]) == (2, AllBlocksCleared())
    index.apply("a", events)
    assert (index.match(tokens), index.match(range(32))) == ({"a": 2**16}, {})


def test_an_event_that_cannot_be_allocated_is_made_up_for():
    rng, index, cache, fresh_starts = random.Random(0), EventIndex(), RadixCache(events=True), 0
    prompts = [rng.choices(range(2), k=8) for _ in range(30)]
    for first_slot in range(0, 8 * 600, 8):
        fail_allocation(rng.randrange(5))
        try:
            cache.insert(rng.choice(prompts), range(first_slot, first_slot + 8))
            cache.evict(rng.randrange(6))
        except MemoryError:
            pass
        finally:
            fail_allocation(-1)
        events = cache.take_events()
        fresh_starts += AllBlocksCleared() in events
        index.apply("a", events)
        cache.check()
        assert [index.match(prompt).get("a", 0) for prompt in prompts] == [cache.peek(prompt) for prompt in prompts]
    assert fresh_starts > 50
