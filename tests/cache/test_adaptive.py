import itertools

import numpy as np
import pytest

from radixlib import CacheManager, RadixCache
from radixlib.replay import curve, generate_trace, read_trace

MILLION = 1_000_000
TARGETS = [("conversation", 1, 0.100), ("conversation", 3, 0.185), ("conversation", 10, 0.307)]
TARGETS += [("synthetic", 3, 0.335), ("synthetic", 10, 0.600)]


def serve(manager, prompt, chunk=None):
    with manager.acquire(prompt) as lease:
        for done in range(lease.cached_len, len(prompt), chunk or len(prompt)):
            lease.commit(done)
        lease.commit(len(prompt))
        return lease.cached_len


@pytest.mark.parametrize(("name", "millions", "target"), TARGETS)
def test_hit_rates_on_the_public_traces(traces, name, millions, target):
    trace = read_trace(traces / "mooncake" / f"{name}_trace.jsonl")
    (point,) = curve(trace, [millions * MILLION], eviction="adaptive")
    assert point.hit_rate >= target


@pytest.mark.parametrize("name", ["conversation", "synthetic"])
def test_hit_rates_with_real_tokens_in_pages_of_16(traces, name):
    trace = read_trace(traces / "mooncake" / f"{name}_trace.jsonl")
    targets = {CacheManager(size * MILLION, 16, "adaptive"): target for of, size, target in TARGETS if of == name}
    for request in range(len(trace)):
        tokens = trace.tokens(request)
        for manager in targets:
            serve(manager, tokens)
    for manager, target in targets.items():
        assert manager.cache.stats().hit_rate >= target
        manager.check()


def assert_never_far_below_lru(trace, capacities):
    pairs = zip(curve(trace, capacities, eviction="adaptive"), curve(trace, capacities), strict=True)
    for adaptive, lru in pairs:
        assert adaptive.hit_rate >= lru.hit_rate - 0.005, adaptive.capacity


@pytest.mark.parametrize(
    "name", ["mooncake/conversation_trace.jsonl", "mooncake/synthetic_trace.jsonl", "agent-sessions"]
)
def test_never_half_a_point_below_lru_on_a_public_trace(traces, name):
    assert_never_far_below_lru(read_trace(traces / name), [250_000 << doublings for doublings in range(8)])


def test_never_half_a_point_below_lru_on_a_few_agents_in_a_cache_that_hardly_holds_them(traces):
    assert_never_far_below_lru(read_trace(traces / "agent-sessions"), list(range(150_000, 500_000, 10_000)))


@pytest.mark.parametrize("workload", ["chat", "rag", "agents"])
def test_never_half_a_point_below_lru_on_generated_traffic(workload):
    assert_never_far_below_lru(generate_trace(workload, seed=5), [250_000 << doublings for doublings in range(6)])


@pytest.mark.parametrize(("page_size", "length"), [(1, 40), (1, 2048), (16, 2048)])
@pytest.mark.parametrize("hot_count", [2, 10, 60])
@pytest.mark.parametrize("rounds", [2, 6])
@pytest.mark.parametrize("chunks", [1, 4])
def test_hot_prompts_that_fill_a_tenth_of_the_cache_outlast_a_scan(page_size, length, hot_count, rounds, chunks):
    manager = CacheManager(10 * hot_count * length, page_size, "adaptive")
    prompts = [np.arange(length) + number * length for number in range(61 * hot_count)]
    for prompt in prompts[:hot_count] * rounds + prompts[hot_count:]:
        serve(manager, prompt, length // chunks)
    assert all(manager.cache.peek(prompt) >= length - page_size for prompt in prompts[:hot_count])


class Author:
    def __init__(self):
        self.written = 0

    def write(self, length, before=()):
        self.written += length
        return np.concatenate([np.asarray(before, int), np.arange(self.written - length, self.written)])


def chat(manager, author, system_prompt, turns):
    random, open_chats = np.random.default_rng(0), []
    for _ in range(turns):
        if open_chats and random.random() < 0.6:
            prompt = author.write(64, open_chats.pop(random.integers(len(open_chats))))
        else:
            prompt = author.write(256, system_prompt)
        serve(manager, prompt)
        if random.random() < 0.7:
            open_chats = [*open_chats[-8:], prompt]


@pytest.mark.parametrize(("share", "after_chat"), [(0.1, False), (0.1, True), (0.25, True), (0.4, False)])
@pytest.mark.parametrize("document_length", [64, 256, 1024])
@pytest.mark.parametrize("rounds", [2, 4, 20])
def test_hot_prompts_outlast_a_scan_whatever_its_documents(share, after_chat, document_length, rounds):
    capacity = int(20 * 256 / share)
    for system_length, question_length in itertools.product([0, 32], [0, 16]):
        manager, author = CacheManager(capacity, 16, "adaptive"), Author()
        system_prompt = author.write(system_length)
        if after_chat:
            chat(manager, author, system_prompt, turns=capacity // 32)
        hot = [author.write(256 - system_length, system_prompt) for _ in range(20)]
        for prompt in hot * rounds:
            serve(manager, author.write(question_length, prompt))
        for number in range(6 * capacity // document_length):
            document = author.write(document_length, system_prompt)
            for _ in range(2 if number % 100 == 99 else 1):
                serve(manager, document)
        assert [serve(manager, author.write(16, prompt)) for prompt in hot] == [256] * 20


def test_hot_prompts_outlast_documents_that_are_inserted_without_a_match():
    cache, author = RadixCache(eviction="adaptive"), Author()
    hot = [author.write(100) for _ in range(5)]
    for prompt in hot * 3:
        cache.match_prefix(prompt)
        cache.insert(prompt, prompt)
    for _ in range(300):
        document = author.write(100)
        cache.insert(document, document)
        cache.evict(max(0, cache.total_size - 5000))
    assert [cache.peek(prompt) for prompt in hot] == [100] * 5


def passes_over_batches(random, author):
    for _ in range(30):
        yield from [author.write(48) for _ in range(random.integers(20, 90))] * random.integers(2, 5)


def rare_returns(random, author):
    documents = []
    for _ in range(8000):
        documents.append(author.write(48))
        yield documents[-1]
        if len(documents) > 60 and random.random() < 0.025:
            yield documents[-60]


@pytest.mark.parametrize("traffic", [passes_over_batches, rare_returns])
def test_traffic_that_only_looks_like_a_scan_loses_little_to_lru(traffic):
    managers = [CacheManager(5000, eviction=eviction) for eviction in ("adaptive", "lru")]
    for prompt in traffic(np.random.default_rng(0), Author()):
        for manager in managers:
            serve(manager, prompt)
    adaptive, lru = (manager.cache.stats().hit_rate for manager in managers)
    assert adaptive >= lru - 0.005 > 0


def test_the_history_is_bounded():
    manager = CacheManager(2048, eviction="adaptive")
    used = []
    for number in range(20_000):
        with manager.acquire(range(64 * number, 64 * number + 64), namespace=number) as lease:
            lease.commit(64)
        if number in (4_999, 19_999):
            used.append(manager.cache.stats().bytes_used)
    assert used[1] <= used[0]


def agent_turns(random, author, count, *, tools):
    """Sixty conversations at a time, whose turns end in a way that says whether another follows. Yields both."""
    conversations = [author.write(64) for _ in range(60)]
    for _ in range(count):
        number, goes_on = random.integers(60), random.random() < 0.7
        yield conversations[number], goes_on == tools
        conversations[number] = author.write(16, conversations[number]) if goes_on else author.write(64)


def hit_rate_of(turns, ending):
    manager = CacheManager(2500, 16, "adaptive")
    for prompt, sign in turns:
        lease = manager.acquire(prompt)
        lease.commit(len(prompt))
        lease.release(**ending(sign))
    manager.check()
    return manager.cache.stats().hit_rate


@pytest.mark.parametrize("tools", [True, False], ids=["as usual", "the other way round"])
@pytest.mark.parametrize(
    "ending",
    [
        lambda sign: {"outcome": "tool_call" if sign else "end_of_turn"},
        lambda sign: {"outcome": "end_of_turn" if sign else "end_of_conversation"},
        lambda sign: {"answer_len": 10 if sign else 1000},
    ],
    ids=["tool call", "end of conversation", "answer length"],
)
def test_it_learns_what_the_end_of_a_turn_means(ending, tools):
    turns = list(agent_turns(np.random.default_rng(0), Author(), 6000, tools=tools))
    assert hit_rate_of(turns, ending) >= 1.1 * hit_rate_of(turns, lambda sign: {})


def test_outcomes_that_say_nothing_cost_nothing():
    random = np.random.default_rng(0)
    turns = list(agent_turns(random, Author(), 6000, tools=True))
    noise = hit_rate_of(turns, lambda sign: {"outcome": ["tool_call", "end_of_turn"][random.integers(2)]})
    assert noise >= hit_rate_of(turns, lambda sign: {}) - 0.005
