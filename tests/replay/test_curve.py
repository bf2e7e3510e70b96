import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixlib import CacheManager, ConfigError
from radixlib.replay import capacity_for, curve, generate_trace, read_trace
from tests.support.replay.samples import MOONCAKE, read, row

M = 1_000_000


def naive_hits(prompts, capacity, eviction):
    """Hit blocks, with one cache entry for each prefix."""
    paths = [[tuple(prompt[: end + 1]) for end in range(min(len(prompt), capacity))] for prompt in prompts]
    last_use, hits = {}, 0

    def next_use(prefix):
        return next((later for later in range(now + 1, len(paths)) if prefix in paths[later]), len(paths))

    for now, path in enumerate(paths):
        hits += sum(prefix in last_use for prefix in path)
        last_use.update(dict.fromkeys(path, now))
        while len(last_use) > capacity:
            badness = next_use if eviction == "optimal" else lambda prefix: -last_use[prefix]
            del last_use[max(last_use.keys() - path, key=lambda prefix: (badness(prefix), len(prefix)))]
    return hits


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=5), st.integers(0, 1)), min_size=1, max_size=25),
    st.integers(1, 12),
)
def test_hits_equal_a_naive_models(requests, capacity):
    trace = read([row(0, 2 * len(ids) + tail, ids) for ids, tail in requests], block_size=2)
    prompts = [ids for ids, _ in requests]
    for eviction in ("lru", "optimal"):
        limited, unlimited = curve(trace, [2 * capacity + 1, None], eviction=eviction)
        assert limited.hit_tokens == 2 * naive_hits(prompts, capacity, eviction)
        assert unlimited.hit_tokens == 2 * naive_hits(prompts, 1000, "lru")


def most_hits(prompts, capacity, warmup):
    """The best that any order of eviction can do, by trying them all."""
    best = {frozenset(): 0}
    for now, prompt in enumerate(prompts):
        path = {prompt[: end + 1] for end in range(min(len(prompt), capacity))}
        before, best = best, {}
        for cached, hits in before.items():
            others = cached - path
            for kept in itertools.combinations(others, min(len(others), capacity - len(path))):
                after = frozenset(path.union(kept))
                if all(len(prefix) == 1 or prefix[:-1] in after for prefix in after):
                    best[after] = max(best.get(after, 0), hits + len(cached & path) * (now >= warmup))
    return max(best.values())


def test_no_order_of_eviction_passes_optimal_even_after_a_warm_up():
    draw = random.Random(0)
    for _ in range(300):
        prompts = [tuple(draw.choices(range(3), k=draw.randrange(4))) for _ in range(12)]
        trace, capacity = read([row(0, len(ids), ids) for ids in prompts], block_size=1), draw.randint(1, 5)
        (whole,), (late,) = (curve(trace, [capacity], eviction="optimal", warmup=warmup) for warmup in (0, 6))
        assert whole.hit_tokens == most_hits(prompts, capacity, 0)
        assert most_hits(prompts, capacity, 6) <= late.hit_tokens <= curve(trace, [None], warmup=6)[0].hit_tokens


@pytest.mark.parametrize(
    ("length", "ids", "hits"), [(6, [1], 4), (6, [1, 2], 4), (8, [1, 2], 8), (3, [1], 0), (0, [], 0)]
)
def test_only_whole_blocks_hit_and_the_rate_is_over_all_input_tokens(length, ids, hits):
    (point,) = curve(read([row(0, length, ids), row(1, length, ids)], block_size=4), [100])
    assert (point.requests, point.input_tokens, point.hit_tokens) == (2, 2 * length, hits)
    assert point.hit_rate == (hits / (2 * length) if length else 0)


@pytest.mark.parametrize("warmup", [2, 0.5])
def test_the_warm_up_fills_the_cache_and_is_not_counted(warmup):
    (point,) = curve(read(MOONCAKE), [M], warmup=warmup)
    assert (point.requests, point.input_tokens, point.hit_tokens) == (2, 512 + 1700, 3 * 512)


@pytest.mark.parametrize("spec", ["OPTIMAL", {"name": "optimal"}])
def test_optimal_is_named_like_any_policy(spec):
    assert curve(read(MOONCAKE), [1024], eviction=spec) == curve(read(MOONCAKE), [1024], eviction="optimal")


def test_default_capacities_end_where_everything_fits():
    trace = generate_trace(requests=300)
    points = curve(trace)
    assert [point.capacity for point in points] == [3_000, 10_000, 30_000, 100_000, 300_000, M]
    assert points[-2].hit_tokens < points[-1].hit_tokens == curve(trace, [None])[0].hit_tokens


def test_a_huge_capacity_costs_no_more_than_the_trace():
    assert curve(read(MOONCAKE), [10**15])[0].hit_tokens == 5 * 512


@pytest.mark.parametrize("eviction", ["lru", "optimal"])
def test_capacity_for_a_hit_rate_is_the_least_to_within_a_percent(eviction):
    trace = generate_trace(requests=300)
    found = capacity_for(trace, 0.4, eviction=eviction)
    less, same = curve(trace, [int(found.capacity / 1.011), found.capacity], eviction=eviction)
    assert found == same
    assert less.hit_rate < 0.4 <= found.hit_rate


def test_a_hit_rate_out_of_reach_names_the_ceiling():
    with pytest.raises(ValueError, match=r"an unlimited one hits 52\.12%"):
        capacity_for(read(MOONCAKE), 0.6)
    with pytest.raises(ValueError, match=r"52\.120%: an unlimited one hits 52\.117%"):
        capacity_for(read(MOONCAKE), 0.5212)


def test_progress_adds_up_to_the_requests_replayed():
    steps = []
    curve(generate_trace(requests=700), [10_000, M], progress=steps.append)
    assert steps == [500, 200, 500, 200]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"trace": "file.jsonl"}, TypeError, "trace must be a Trace"),
        ({"capacities": 5}, TypeError, "capacities must be a list"),
        ({"capacities": ["1M"]}, TypeError, "capacity must be an int"),
        ({"capacities": [100]}, ValueError, "less than one of the trace's blocks"),
        ({"eviction": "lur"}, ConfigError, "unknown eviction policy 'lur'"),
        ({"eviction": "optimum"}, ConfigError, "slru; and, as a ceiling, optimal"),
        ({"warmup": 4}, ValueError, "leaves none"),
        ({"warmup": -1}, ValueError, "warmup must be at least 0"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        curve(**{"trace": read(MOONCAKE)} | arguments)


@pytest.fixture(scope="module")
def mooncake(traces):
    return {name: read_trace(traces / "mooncake" / f"{name}_trace.jsonl") for name in ("conversation", "synthetic")}


def percentages(trace, capacities, eviction):
    return [100 * point.hit_rate for point in curve(trace, capacities, eviction=eviction)]


@pytest.mark.parametrize(
    ("name", "eviction", "expected"),
    [
        ("conversation", "lru", [5.59, 14.37, 29.76, 36.59, 37.3]),
        ("conversation", "optimal", [25.2, 35.8, 37.3, 37.3, 37.3]),
        ("synthetic", "lru", [15.01, 32.10, 58.81, 65.04, 65.04]),
        ("synthetic", "optimal", [37.7, 55.9, 65.0, 65.0, 65.04]),
    ],
)
def test_hit_rates_on_the_public_traces(mooncake, name, eviction, expected):
    capacities = [M, 3 * M, 10 * M, 30 * M, None]
    assert percentages(mooncake[name], capacities, eviction) == pytest.approx(expected, abs=0.05)


def test_one_symbol_a_block_hits_like_real_tokens():
    trace, capacity = generate_trace(requests=400), 64 * 2000
    manager, hits = CacheManager(capacity=capacity + 64, page_size=64), 0
    for index in range(len(trace)):
        tokens = trace.tokens(index)[: 64 * len(trace.blocks(index))]
        with manager.acquire([*tokens.tolist(), 0]) as lease:
            hits += lease.cached_len
            lease.commit(len(tokens))
    assert curve(trace, [capacity])[0].hit_tokens == hits > 0
