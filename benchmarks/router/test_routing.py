"""Each routing policy, fleets of two sizes, and the prefix index alone. A round is a batch of whole requests."""

import itertools
from collections import deque

import numpy as np
import pytest

from benchmarks.harness.workloads import (
    OPEN_ROUTES_PER_WORKER,
    ROUTER_WORKERS,
    VOCABULARY,
    WORKER_CAPACITY,
    router_workload,
)
from radixlib import PrefixIndex, Router, RoutingPolicy
from radixlib.routing import policies

BATCH = 100
ROUNDS = 15
POLICIES = [getattr(policies, name).name for name in policies.__all__]


class LongestMatch(RoutingPolicy):
    """What a policy written in Python costs."""

    index_block_size = 64

    def select(self, workers, request):
        return max(workers, key=lambda worker: request.matched(worker) - 1000 * worker.load)


def time_in_batches(benchmark, serve, prompts, *, warmup_rounds=5):
    """Every round gets prompts that no earlier round had, built outside the timer."""
    benchmark.pedantic(
        serve,
        setup=lambda: ((list(itertools.islice(prompts, BATCH)),), {}),
        rounds=ROUNDS,
        warmup_rounds=warmup_rounds,
    )
    benchmark.extra_info["requests per round"] = BATCH


def time_routes(benchmark, policy, workers, prompts, *, warmup_rounds=5):
    router, held = Router(policy, seed=0), deque()
    keys = itertools.cycle([f"session-{number}" for number in range(997)])
    for number in range(workers):
        router.add_worker(f"http://worker-{number}:8000", capacity=WORKER_CAPACITY)

    def serve(batch):
        for prompt, key in zip(batch, keys, strict=False):
            held.append(router.route(prompt, routing_key=key))
            if len(held) > workers * OPEN_ROUTES_PER_WORKER:
                held.popleft().release()

    time_in_batches(benchmark, serve, prompts, warmup_rounds=warmup_rounds)
    assert router.stats().load == len(held) > 0


def short_chats():
    """A system prompt of 1,024 tokens and a question of 128. They are short so that the work per worker shows."""
    rng = np.random.default_rng(0)
    system_prompt = rng.integers(VOCABULARY, size=1024, dtype=np.int32)
    while True:
        yield np.concatenate([system_prompt, rng.integers(VOCABULARY, size=128, dtype=np.int32)])


@pytest.mark.benchmark(group=f"{BATCH} routes, by policy")
@pytest.mark.parametrize("policy", [*POLICIES, pytest.param(LongestMatch(), id="python")])
def test_policy(benchmark, policy):
    time_routes(benchmark, policy, ROUTER_WORKERS, router_workload().arrays())


@pytest.mark.benchmark(group=f"{BATCH} routes, by form of prompt")
@pytest.mark.parametrize("form", ["int32", "int64", "list", "text", "text with an emoji"])
def test_form(benchmark, form):
    workload = router_workload()
    prompts = (f"{text}😀" for text in workload.texts()) if form == "text with an emoji" else workload.prompts(form)
    time_routes(benchmark, None, ROUTER_WORKERS, prompts)


@pytest.mark.benchmark(group=f"{BATCH} routes that share a system prompt, by workers")
@pytest.mark.parametrize("workers", [8, 1024])
@pytest.mark.parametrize("policy", ["least_delay", "cache_aware", "power_of_two"])
def test_fleet_size(benchmark, policy, workers):
    time_routes(benchmark, policy, workers, short_chats(), warmup_rounds=50)


@pytest.mark.benchmark(group=f"{BATCH} matches and inserts of a PrefixIndex, by block size")
@pytest.mark.parametrize("block_size", [1, 64])
def test_prefix_index(benchmark, block_size):
    index, workers = PrefixIndex(ROUTER_WORKERS * WORKER_CAPACITY, block_size), itertools.cycle(range(ROUTER_WORKERS))

    def serve(batch):
        for prompt in batch:
            index.match(prompt)
            index.insert(prompt, next(workers))

    time_in_batches(benchmark, serve, router_workload().arrays())
    assert index.size > 0
