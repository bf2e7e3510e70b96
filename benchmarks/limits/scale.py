"""Each extreme beside a smaller case of the same job, per unit of work."""

import itertools
import sys
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.cache import short_keys
from benchmarks.cache.cycles import Ours
from benchmarks.harness.measure import now, time_batches
from benchmarks.harness.rows import Row, Sample, Within, main
from benchmarks.harness.workloads import VOCABULARY
from benchmarks.router.routes import make_router, route_cycles
from radixlib import CacheManager, HostTier, RadixCache, RouteQueue, Router, longest_prefix_first
from radixlib.replay import generate_trace, simulate

# A cost that is linear in the job may still grow this much as the data outgrows the processor's caches.
# One that is quadratic grows tenfold or more.
FLAT = Within(2.5, 1.5)


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)


def _behind_system_prompt(count: int, shared: int, own: int) -> np.ndarray:
    prompts = _tokens(count, shared + own)
    prompts[:, :shared] = prompts[0, :shared]
    return prompts


def many_leaves(leaves: int) -> Sample:
    return short_keys.churn(Ours(1), leaves)


def long_prompt(length: int) -> Sample:
    """Nanoseconds a token to lease, commit, lease again and route one prompt, among four that displace each other."""
    manager, router = CacheManager(capacity=2 * length, page_size=16), make_router(8)
    costs, cached = [], 0
    for prompt in [*_tokens(4, length)] * 5:
        start = now()
        for _ in range(2):
            with manager.acquire(prompt) as lease:
                cached = lease.cached_len
                lease.commit(length)
        router.route(prompt).release()
        costs.append((now() - start) / length)
    return Sample(costs, length - cached)


def deep_chain(depth: int) -> Sample:
    """Nanoseconds a level to build a chain that forks at every token, then match, lock, unlock and evict it."""
    cache, trunk = RadixCache(), np.arange(depth, dtype=np.int32)
    node = None
    start = now()
    for level in range(depth):
        cache.insert([depth], [depth + level], after=node)
        node = cache.insert([level], [level], after=node).node
    nodes = cache.node_count
    match = cache.match_prefix(trunk)
    cache.dec_lock_ref(match.node, cache.inc_lock_ref(match.node).to_dec_params())
    freed = cache.evict(2 * depth).num_tokens
    cost = now() - start
    if (match.length, freed) != (depth, 2 * depth) or nodes < 2 * depth:
        raise AssertionError(f"a chain of {depth} had {nodes} nodes, matched {match.length} and freed {freed}")
    return Sample([cost / depth])


def wide_node(children: int) -> Sample:
    """Match children of one node at random."""
    cache = Ours(1)
    short_keys.grow_leaves(cache, children)
    keys = iter(list(short_keys.leaf_keys(np.random.default_rng(0).integers(children, size=50_000))))
    return Sample(time_batches(lambda: cache.match(next(keys)), batches=100, calls=500), len(cache.matched_slots))


def shared_system_prompt(workers: int) -> Sample:
    return route_cycles(_behind_system_prompt(8_192, shared=2_048, own=512), workers)


def decode_step(length: int) -> Sample:
    """Extend a lease of `length` tokens by one token and commit the one before, 500 times over."""
    costs = []
    for _ in range(20):
        with CacheManager(capacity=length + 1_000, page_size=16).acquire(_tokens(length)) as lease:
            lease.commit(length)
            start = now()
            for computed in range(length, length + 500):
                lease.extend((7,))
                lease.commit(computed)
            costs.append((now() - start) / 500 / 1e3)
    return Sample(costs)


def queue_order(waiting: int) -> Sample:
    """Microseconds a request to order a queue of 1,024-token prompts, of which every tenth is cached."""
    cache, prompts = RadixCache(page_size=16), list(_behind_system_prompt(waiting, shared=256, own=768))
    for number, prompt in enumerate(prompts[::10]):
        cache.insert(prompt, np.arange(64) + 64 * number)
    costs = time_batches(partial(longest_prefix_first, cache, prompts), batches=10, calls=1)
    return Sample([cost / waiting for cost in costs])


def window_fanout(capacity: int) -> Sample:
    """Lease short questions under twenty system prompts, which keep losing their window KV to each other."""
    manager = CacheManager(capacity, 16, window=4_096, window_capacity=32_768)
    rng, system_prompts, costs = np.random.default_rng(1), _tokens(20, 2_048), []
    for question in rng.integers(VOCABULARY, size=(capacity // 48 + 3_000, 48), dtype=np.int32):
        prompt = np.concatenate([system_prompts[rng.integers(20)], question])
        start = now()
        with manager.acquire(prompt) as lease:
            lease.commit(len(prompt))
        costs.append((now() - start) / 1e3)
    return Sample(costs[-3_000:])


def transfers_after_reset(count: int) -> Sample:
    """End transfers of 8,000 tokens that were all in flight when their manager was reset."""
    manager = CacheManager(8_000 * count, 16, host=HostTier(8_000 * count))
    for prompt in _tokens(count, 8_000):
        with manager.acquire(prompt) as lease:
            lease.commit(len(prompt))
    transfers = manager.take_transfers()
    manager.reset()
    return Sample(time_batches(lambda: transfers.pop().complete(), batches=10, calls=count // 10))


def ring_join(workers: int) -> Sample:
    """Add a worker to a hash ring, and route the next request."""
    router, urls = Router("consistent_hashing"), map(str, itertools.count())
    for _ in range(workers):
        router.add_worker(next(urls))

    def join() -> None:
        router.add_worker(next(urls))
        router.route("a", routing_key="key").release()

    return Sample(time_batches(join, batches=15, calls=1))


def fail_oldest(count: int) -> Sample:
    """Fail a dead worker's open routes, oldest first."""
    router = make_router(1)
    routes = deque(map(router.route, _tokens(count, 8)))
    return Sample(time_batches(lambda: routes.popleft().fail(), batches=10, calls=count // 10))


def empty_poll(workers: int) -> Sample:
    """Poll a queue in which 100 requests wait, while every worker is busy."""
    router = Router(clock=lambda: 0.0)
    for number in range(workers):
        router.add_worker(str(number), capacity=1_000_000)
    queue = RouteQueue(router)
    for prompt in _tokens(workers + 100, 2_000):
        queue.put(prompt)
    _sent = queue.poll()
    return Sample(time_batches(queue.poll, batches=50, calls=200), len(queue))


def crowded_simulation(requests: int) -> Sample:
    """Microseconds a request to simulate agents that come much faster than eight workers serve them."""
    trace = generate_trace("agents", requests=requests)
    start = now()
    simulate(trace, speedup=20, queue=True)
    return Sample([(now() - start) / requests / 1e3])


def _row(
    job: Callable[[int], Sample], label: str, large: int, small: int, unit: str = "µs", goal: Within = FLAT
) -> Row:
    name = job.__name__.replace("_", "-")
    return Row(name, label.format(f"{large:,}"), f"{small:,}", partial(job, large), partial(job, small), goal, unit)


TITLE = "Scale"
ROWS = [
    _row(many_leaves, "Match, insert and evict among {} leaves", 10_000_000, 1_000_000),
    _row(long_prompt, "Lease twice and route {} tokens, per token", 1_000_000, 100_000, "ns"),
    _row(deep_chain, "Build, match, lock and evict a chain {} deep, per level", 100_000, 10_000, "ns"),
    _row(wide_node, "Match among {} children of one node", 100_000, 10_000),
    # Every worker holds the prefix and so is a candidate: at worst the cost is linear in their number.
    _row(shared_system_prompt, "Route among {} workers that share a system prompt", 1_024, 128, goal=Within(8, 2)),
    _row(ring_join, "Join a hash ring of {} workers, and route", 1_024, 128, goal=Within(4, 2)),
    _row(fail_oldest, "Fail the oldest of {} open routes", 20_000, 1_000),
    _row(empty_poll, "A queue's poll that sends nothing, with {} workers", 1_024, 8, goal=Within(3, 1.5)),
    _row(crowded_simulation, "Simulate {} requests with a queue, per request", 20_000, 2_000, goal=Within(1.5, 1.1)),
    _row(decode_step, "Extend and commit a lease of {} tokens by one", 100_000, 1_000, goal=Within(1.5, 1.1)),
    _row(queue_order, "`longest_prefix_first` on {} prompts, per prompt", 10_000, 1_000),
    _row(window_fanout, "Lease under system prompts that lose their window, in {} tokens", 1_500_000, 150_000),
    _row(transfers_after_reset, "End one of {} transfers after a reset", 1_000, 100),
]

if __name__ == "__main__":
    sys.exit(main(["benchmarks.limits.scale"]))
