"""The event index's intake and matches, its size under churn, and what emitting events costs a cache."""

import itertools

import numpy as np
import pytest

from benchmarks.router.event_stream import BLOCK_SIZE, first_conversation, stores
from radixlib import EventIndex, RadixCache
from radixlib.events import BlockRemoved, BlockStored
from radixlib.integrations.kv_events import decode_batch

SYSTEM_PROMPT, PROMPT = 2048, 13_312


@pytest.mark.parametrize("layout", ["map", "array"])
@pytest.mark.parametrize("blocks", [1, 32, 200])
def test_intake(benchmark, blocks, layout):
    events = stores(blocks, 6400)
    messages = [(event.worker, event.payload(layout)) for event in events]

    def take_in():
        index = EventIndex()
        for worker, payload in messages:
            index.apply(worker, decode_batch(payload).events)
        return index

    benchmark.group = "decode and apply 6,400 blocks of 16 tokens"
    assert benchmark(take_in).match(first_conversation(events)) == {0: 12_800}


def conversation(number):
    tokens = np.random.default_rng(number).integers(150_000, size=PROMPT, dtype=np.uint32)
    tokens[:SYSTEM_PROMPT] = np.arange(SYSTEM_PROMPT)
    return tokens


@pytest.mark.parametrize("workers, block_size", [(8, 1), (8, 16), (64, 16), (1024, 16)])
def test_match(benchmark, workers, block_size):
    index = EventIndex()
    for worker in range(workers):
        index.apply(worker, [BlockStored(range(PROMPT // block_size), None, conversation(worker), block_size)])
    benchmark.group = "match 13,312 tokens whose first 2,048 every worker holds"
    lengths = benchmark(index.match, conversation(0))
    assert (len(lengths), lengths[0], lengths[1]) == (workers, PROMPT, SYSTEM_PROMPT)


@pytest.mark.parametrize("prompts", [100, 100_000])
def test_match_among_prompts_that_part_within_a_block(benchmark, prompts):
    index = EventIndex()
    for number in range(prompts):
        index.apply(number % 8, [BlockStored([number], None, [1, 2, 3] + [number] * (BLOCK_SIZE - 3), BLOCK_SIZE)])
    benchmark.group = "match one block whose first tokens every prompt shares"
    assert benchmark(index.match, [1, 2, 3] + [0] * (BLOCK_SIZE - 3)) == {0: BLOCK_SIZE}


def test_soak_with_orphans_and_new_namespaces(benchmark):
    index, rounds, tokens = EventIndex(), itertools.count(100), np.arange(8 * BLOCK_SIZE)

    def churn():
        for number in itertools.islice(rounds, 10_000):
            first = 16 * number
            stored = BlockStored(range(first, first + 8), None, tokens, BLOCK_SIZE, namespace=(None, str(number)))
            orphans = BlockStored(range(first + 8, first + 16), -1, tokens, BLOCK_SIZE)
            index.apply("a", [stored, orphans, BlockRemoved(range(first - 1600, first - 1592))])

    benchmark.pedantic(churn, rounds=20)
    assert {"blocks": 800, "nodes": 100}.items() <= index.stats().items()


@pytest.mark.parametrize("events", [False, True])
def test_cache_as_a_source(benchmark, events):
    cache, slots = RadixCache(BLOCK_SIZE, events=events), np.arange(PROMPT // BLOCK_SIZE, dtype=np.int32)
    prompts = itertools.cycle([conversation(number) for number in range(64)])

    def cycle():
        cache.evict(max(0, cache.total_size - 20 * PROMPT))
        cache.insert(next(prompts), slots)
        return cache.take_events()

    benchmark.group = "evict, insert and take the events of 11,264 new tokens"
    assert bool(benchmark(cycle)) == events


@pytest.mark.parametrize("nodes", [1000, 10_000])
def test_events_of_a_chain(benchmark, nodes):
    def announce():
        cache, node = RadixCache(events=True), None
        for depth in range(nodes):
            node = cache.insert([depth], [depth], after=node).node
            cache.inc_lock_ref(node)
        return cache.take_events()

    benchmark.group = "build a chain of nodes and take its events"
    assert len(benchmark(announce)) == nodes
