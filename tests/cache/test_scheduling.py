import random

import pytest

from radixlib import CacheManager, RadixCache, longest_prefix_first
from tests.support.cache.kinds import books

WARM, COLD = [1, 2, 3, 4], [9, 9]


@pytest.fixture
def cache():
    cache = RadixCache()
    cache.insert(WARM, range(4))
    return cache


def test_thousands_are_ordered_stably_and_nothing_changes(cache):
    lengths = random.Random(0).choices(range(5), k=5000)
    before = books(cache)
    order = longest_prefix_first(cache, (WARM[:length] + COLD for length in lengths))
    assert order == [i for wanted in (4, 3, 2, 1, 0) for i, length in enumerate(lengths) if length == wanted]
    assert books(cache) == before


def test_a_cold_request_runs_after_max_age_passes(cache):
    firsts = [longest_prefix_first(cache, [COLD, WARM], ages=[age, 0])[0] for age in range(17)]
    assert firsts == [1] * 16 + [0]
    assert longest_prefix_first(cache, [WARM, WARM, COLD], ages=[2, 3, 4], max_age=3) == [2, 1, 0]


def test_a_manager_and_namespaces():
    manager = CacheManager(8)
    with manager.acquire(WARM, "a") as lease:
        lease.commit(4)
    for cache in manager, manager.cache:
        assert longest_prefix_first(cache, [WARM] * 3, namespaces=[None, "b", "a"]) == [2, 0, 1]
    assert longest_prefix_first(manager, []) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ages": [1]}, ValueError, "ages has 1 entries for 2"),
        ({"ages": [1, -1]}, ValueError, "age"),
        ({"namespaces": "ab"}, TypeError, "namespaces"),
        ({"namespaces": 7}, TypeError, "namespaces .* 7"),
        ({"ages": 7}, TypeError, "ages .* 7"),
        ({"max_age": None}, TypeError, "max_age"),
    ],
)
def test_bad_options(cache, options, error, message):
    with pytest.raises(error, match=message):
        longest_prefix_first(cache, [WARM, COLD], **options)
