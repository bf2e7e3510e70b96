"""The cache's calls. A `cycles` benchmark replays the whole workload and counts only the time inside the cache."""

from functools import partial

import numpy as np
import pytest

from benchmarks.cache import peer_sglang, short_keys
from benchmarks.cache.cache_options import EVICTION_POLICIES, KINDS
from benchmarks.cache.cycles import Ours, cache_cycles, lease_cycles
from benchmarks.cache.hybrid_cycles import hybrid_cycles
from benchmarks.harness import wheels
from radixlib import CacheManager, RadixCache, longest_prefix_first

needs_sglang = pytest.mark.skipif(not wheels.is_unpacked(peer_sglang.CURRENT), reason="needs the peers' environment")


class Meter:
    """A clock for pytest-benchmark that moves only by a side's mean cost, so that building input is left out."""

    def __init__(self):
        self.seconds = 0.0
        # pytest-benchmark names the timer in its JSON.
        self.__name__ = "mean_request_time"

    def __call__(self):
        return self.seconds

    def run(self, benchmark, side):
        def replay():
            sample = side()
            self.seconds += np.mean(sample.costs) / 1e6
            return sample.work

        benchmark.extra_info["hit_rate_percent"] = benchmark.pedantic(replay, rounds=3)


meter = Meter()


@pytest.mark.benchmark(group="cache cycle", timer=meter)
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("form", ["int32", "int64", "list"])
def test_cycles(benchmark, form, page_size):
    meter.run(benchmark, lambda: cache_cycles(Ours(page_size, form)))


@needs_sglang
@pytest.mark.benchmark(group="cache cycle", timer=meter)
@pytest.mark.parametrize("page_size", [1, 16])
def test_cycles_of_sglangs_rust_core(benchmark, page_size):
    meter.run(benchmark, lambda: cache_cycles(peer_sglang.RustCore(page_size)))


@pytest.mark.benchmark(group="cache cycle by eviction policy", timer=meter)
@pytest.mark.parametrize("eviction", ["lru", *EVICTION_POLICIES])
def test_cycles_by_policy(benchmark, eviction):
    meter.run(benchmark, lambda: cache_cycles(Ours(16, eviction=eviction)))


@pytest.mark.benchmark(group="cache cycle by kind", timer=meter)
@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_cycles_by_kind(benchmark, kind):
    meter.run(benchmark, partial(hybrid_cycles, 16, **KINDS.get(kind, {})))


@pytest.mark.benchmark(group="lease cycle by kind", timer=meter)
@pytest.mark.parametrize("kind", ["plain", *KINDS])
def test_lease_cycles(benchmark, kind):
    meter.run(benchmark, partial(lease_cycles, 16, **KINDS.get(kind, {})))


@pytest.mark.benchmark(group="short calls")
@pytest.mark.parametrize("make_cache", [Ours, pytest.param(peer_sglang.RustCore, marks=needs_sglang)])
def test_match_256_tokens(benchmark, make_cache):
    cache = make_cache(1)
    assert benchmark(cache.match, short_keys.cached_key(cache, 256)) == 256


@pytest.mark.benchmark(group="short calls")
@pytest.mark.parametrize("length", [1_000, 100_000])
def test_extend_and_roll_back_one_token(benchmark, length):
    with CacheManager(capacity=2 * length, page_size=16).acquire(range(length)) as lease:
        lease.commit(length)

        def speculate():
            lease.extend((7,))
            lease.truncate(length)

        benchmark(speculate)


@pytest.mark.benchmark(group="queue order")
@pytest.mark.parametrize("waiting", [1_000, 10_000])
def test_longest_prefix_first(benchmark, waiting):
    cache, prompts = RadixCache(), list(short_keys.leaf_keys(np.arange(waiting), half=128))
    cache.insert(prompts[-1], range(256))
    assert benchmark(longest_prefix_first, cache, prompts)[0] == waiting - 1
