import collections
import random
import subprocess
import sys
import time
from fractions import Fraction

import numpy as np
import pytest

from radixlib import CacheManager, ConfigError, EvictionPolicy, RadixCache, RadixError, register_eviction_policy
from tests.support.cache.kinds import POLICIES, books


class Scored(EvictionPolicy):
    def __init__(self, score):
        self.score, self.calls = score, 0

    def priority(self, node):
        self.calls += 1
        return self.score(node)


def with_leaves(count, eviction):
    cache = RadixCache(eviction=eviction)
    for leaf in range(count):
        cache.insert([leaf], [leaf])
    return cache


def test_one_token_is_trimmed_from_a_long_leaf():
    cache = RadixCache()
    cache.insert(range(10_000), range(10_000))
    assert cache.evict(1).slots.tolist() == [9999]
    assert cache.peek(range(10_000)) == 9999


@pytest.mark.parametrize("leaves", [1000, 100_000])
def test_an_eviction_looks_only_at_what_changed(leaves):
    policy = Scored(lambda node: node.last_access)
    cache = with_leaves(leaves, policy)
    cache.evict(1)
    policy.calls = 0
    cache.match_prefix([1])
    assert cache.evict(1).slots.tolist() == [2]
    assert policy.calls == 1


def test_victims_in_a_full_pool_are_those_of_a_naive_lru():
    rng, cache = random.Random(0), with_leaves(50_000, "lru")
    naive = collections.OrderedDict.fromkeys(range(50_000))
    for leaf in range(50_000, 60_000):
        if cache.match_prefix([used := rng.randrange(leaf)]).length:
            naive.move_to_end(used)
        assert cache.evict(1).slots.tolist() == [naive.popitem(last=False)[0]]
        cache.insert([leaf], [leaf])
        naive[leaf] = None
    cache.check()


def victims(delay):
    found = []
    for policy in POLICIES.values():
        rng, cache = random.Random(0), RadixCache(eviction=policy)
        for step in range(300):
            tokens, namespace = [rng.randrange(4) for _ in range(4)], rng.choice(["a", "b", ("c", b"d")])
            cache.match_prefix(tokens, namespace)
            cache.insert(tokens, range(4 * step, 4 * step + 4), namespace)
            found += cache.evict(max(0, cache.total_size - 40)).slots.tolist()
            if step % 50 == 0:
                time.sleep(delay)
    return found


def test_victims_depend_on_neither_the_clock_nor_the_process(pytestconfig):
    script = "from tests.cache.test_eviction import victims; print(victims(0.001))"
    other = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True)
    assert other.strip() == str(victims(0))


def test_a_partial_hit_refreshes_and_credits_only_its_half():
    cache = RadixCache()
    tail = cache.insert([1, 2, 3, 4], range(4)).node
    other = cache.insert([5], [4]).node
    head = cache.match_prefix([1, 2]).node
    assert head.last_access > other.last_access > tail.last_access
    assert (head.hit_count, tail.hit_count) == (2, 1)


@pytest.mark.parametrize(("policy", "left"), [("slru", 2), ("lru", 0)])
def test_a_promoted_prefix_outlasts_a_scan(policy, left):
    cache = RadixCache(eviction=policy)
    cache.insert([1, 2, 3, 4], range(4))
    cache.match_prefix([1, 2])
    for key in range(10, 100):
        cache.insert([key], [key])
        cache.evict(max(0, cache.total_size - 10))
    assert cache.peek([1, 2, 3, 4]) == left


@pytest.mark.parametrize(("fraction", "left"), [(0.8, 0), (1.0, 1)])
def test_slru_lets_a_stale_entry_go_unless_told_not_to(fraction, left):
    cache = RadixCache(eviction={"name": "slru", "protected_fraction": fraction})
    for key in range(50):
        cache.insert([key], [key])
        cache.evict(max(0, cache.total_size - 10))
        cache.match_prefix([key])
    assert cache.peek([0]) == left


@pytest.mark.parametrize("chunk", [32, 4])
def test_chunks_count_as_one_request(chunk):
    cache, nodes = RadixCache(eviction="slru"), []
    cache.match_prefix(range(32))
    for end in range(chunk, 33, chunk):
        cache.match_prefix(range(end), count=False)
        nodes.append(cache.insert(range(end), range(end)).node)
    assert {node.hit_count for node in nodes} == {1}
    cache.insert([99], [99])
    assert sorted(cache.evict(32).slots) == list(range(32))


def test_a_requests_own_chunks_are_no_hits():
    manager = CacheManager(64, page_size=2)
    with manager.acquire(range(32), allocate=8) as lease:
        for end in 8, 16, 24, 32:
            lease.reserve(end - lease.room)
            lease.commit(end)
    stats = manager.cache.stats()
    assert (stats.requests, stats.input_tokens, stats.hit_tokens, lease.cached_len) == (1, 32, 0, 0)


@pytest.mark.parametrize("spec", ["MRU", "m-r_u", {"name": "Mru"}, Scored(lambda node: -node.last_access)])
def test_specs(spec):
    assert [with_leaves(3, spec).evict(1).slots.tolist() for _ in range(2)] == [[2], [2]]


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("lur", ConfigError, "'lur'.*fifo, filo, lfu, lru, mru"),
        ({"protected_threshold": 3}, ConfigError, "needs a 'name'"),
        ({"name": "slru", "protected_treshold": 3}, ConfigError, "did you mean 'protected_threshold'"),
        ({"name": "lru", "size": 3}, ConfigError, "size"),
        ({"name": "slru", "protected_threshold": 0}, ConfigError, "protected_threshold"),
        ({"name": "slru", "protected_fraction": 1.5}, ConfigError, "protected_fraction"),
        ({"name": "slru", "protected_fraction": float("nan")}, ConfigError, "protected_fraction"),
        (None, TypeError, "None"),
        (Scored, TypeError, "instance"),
        (EvictionPolicy(), TypeError, "must define priority"),
    ],
)
def test_bad_specs(spec, error, message):
    with pytest.raises(error, match=message):
        RadixCache(eviction=spec)


def test_a_registered_policy_is_known_by_name():
    @register_eviction_policy("weighted_by_age")
    class Weighted(EvictionPolicy):
        def __init__(self, weight=1):
            self.weight = weight

        def priority(self, node):
            return self.weight * node.created

    assert with_leaves(3, {"name": "Weighted-By-Age", "weight": -1}).evict(1).slots.tolist() == [2]
    with pytest.raises(ConfigError, match="weighted_by_age"):
        RadixCache(eviction="unknown")
    with pytest.raises(ConfigError, match="taken"):
        register_eviction_policy("LRU")(Weighted)
    with pytest.raises(TypeError, match="subclass"):
        register_eviction_policy("no_policy")(dict)


def test_every_sort_of_number_is_a_priority():
    scores = [float("inf"), 2**80 + 1, 2**80, (3, 1), np.float32(2.5), np.int8(2), Fraction(3, 2), True, (0.5,)]
    cache = with_leaves(len(scores), Scored(lambda node: scores[node.created - 1]))
    assert cache.evict(99).slots.tolist() == list(reversed(range(len(scores))))


def raising(error):
    def score(owner):
        raise error

    return score


FAULTS = {
    "raises": (raising(ZeroDivisionError), ZeroDivisionError),
    "is interrupted": (raising(KeyboardInterrupt), KeyboardInterrupt),
    "returns None": (lambda owner: None, TypeError),
    "returns text": (lambda owner: (1, "2"), TypeError),
    "returns a list": (lambda owner: [1], TypeError),
    "returns NaN": (lambda owner: (1, float("nan")), ValueError),
    "evicts": (lambda owner: owner.evict(1), RadixError),
    "resets": (lambda owner: owner.reset(), RadixError),
    "checks": (lambda owner: owner.check(), RadixError),
}


@pytest.mark.parametrize(("fault", "error"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_policy_leaves_the_cache_whole(fault, error):
    policy = Scored(lambda node: fault(cache) if policy.calls == 3 else -node.created)
    cache = with_leaves(5, policy)
    before = books(cache)
    with pytest.raises(error):
        cache.evict(4)
    assert books(cache) == before
    assert cache.evict(4).slots.tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("call", ["acquire", "session", "extend", "evict"])
@pytest.mark.parametrize(("fault", "error"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_policy_leaves_the_manager_whole(fault, error, call):
    policy = Scored(lambda node: fault(manager) if policy.calls == 2 else 0)
    manager = CacheManager(8, eviction=policy)
    for key in range(4):
        with manager.acquire([key, key], session="kept" if key == 3 else None) as lease:
            lease.commit(2)
    with manager.acquire([]) as lease:
        attempt = {
            "acquire": lambda: manager.acquire([0, 7, 7]).release(),
            "session": lambda: manager.acquire([0, 7, 7], session="kept").release(),
            "extend": lambda: lease.extend([7, 7]),
            "evict": lambda: manager.evict(2),
        }[call]
        before = books(manager.cache)
        with pytest.raises(error):
            attempt()
        manager.check()
        assert (books(manager.cache), lease.length) == (before, 0)
        attempt()
        assert books(manager.cache).evicted_tokens == 2
