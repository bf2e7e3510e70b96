"""Feeds everything that grows with traffic an endless supply of new things, and checks that memory levels off."""

import argparse
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.harness import report
from benchmarks.harness.measure import machine, resident_bytes
from benchmarks.harness.rows import in_new_process
from benchmarks.harness.workloads import CACHE_CAPACITY, cache_workload
from benchmarks.router.routes import make_router
from radixlib import CacheManager, EventIndex, Router
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored, EventsMissed
from tests.support.routing.chats import Chats, Engine

# Over the second half of a run. In a million steps, a leak of three bytes a step is more than this.
ALLOWED_GROWTH = 1_000_000
ALLOWED_SHARE = 0.03

Steps = Iterator[object]


def _new_prompts() -> Iterator[np.ndarray]:
    """64 tokens that differ from every earlier prompt's in the first."""
    prompt = np.arange(64, dtype=np.int32)
    for prompt[0] in itertools.count():
        yield prompt


def _long_prompts() -> Iterator[np.ndarray]:
    """The cache workload over and over, with new tokens each time."""
    for shift in itertools.count():
        yield from (tokens + shift for tokens in cache_workload().arrays())


def _lease(manager: CacheManager, prompt: np.ndarray, **options: object) -> None:
    with manager.acquire(prompt, **options) as lease:
        lease.commit(len(prompt))


def cache_churn() -> Steps:
    """Memory rises at first to 8 bytes a token, as reuse breaks up the runs in which slots are packed."""
    manager = CacheManager(capacity=CACHE_CAPACITY)
    return (_lease(manager, prompt) for prompt in _long_prompts())


def cache_namespaces() -> Steps:
    manager = CacheManager(capacity=CACHE_CAPACITY, page_size=16)
    return (_lease(manager, prompt, namespace=f"tenant-{step}") for step, prompt in enumerate(_new_prompts()))


def eviction_history() -> Steps:
    manager = CacheManager(capacity=CACHE_CAPACITY // 3, page_size=16, eviction="adaptive")
    return (_lease(manager, prompt) for prompt in _new_prompts())


def sessions() -> Steps:
    manager = CacheManager(capacity=CACHE_CAPACITY, page_size=16)
    for step, prompt in enumerate(_new_prompts()):
        _lease(manager, prompt, session=step)
        yield step >= 1_000 and manager.release_session(step - 1_000)


def router_churn() -> Steps:
    router = make_router()
    return (router.route(prompt).release() for prompt in _long_prompts())


def router_namespaces() -> Steps:
    router = make_router(8)
    return (router.route(prompt, namespace=f"tenant-{step}").release() for step, prompt in enumerate(_new_prompts()))


def short_prompts() -> Steps:
    """The gateway's default flags, whose index matches each character. Each prompt adds a node for a few of them."""
    router = Router.from_args(["--worker-urls", *(f"http://worker-{number}:8000" for number in range(8))])
    return (router.route(f"Classify the sentiment of review #{step}").release() for step in itertools.count())


def untaken_updates() -> Steps:
    router = make_router(8, replica="a")
    for step, prompt in enumerate(_new_prompts()):
        yield router.route(prompt).release()
        router.remember(f"response-{step}", "http://worker-0:8000")


def replica_lives() -> Steps:
    """Each peer dies with a route open."""
    listener = make_router(1)
    for prompt in _new_prompts():
        peer = make_router(1, replica="a")
        with peer.route(prompt):
            yield listener.apply_updates(peer.take_updates())


def sticky_keys() -> Steps:
    router = Router("manual")
    for name in "ab":
        router.add_worker(f"http://{name}:8000")
    return (router.route("", routing_key=f"user-{step}").release() for step in itertools.count())


def model_names() -> Steps:
    router = make_router(8)
    return (router.route(prompt, model=f"model-{step}").release() for step, prompt in enumerate(_new_prompts()))


def model_pools() -> Steps:
    router = Router()
    for step, prompt in enumerate(_new_prompts()):
        router.add_worker(f"http://worker-{step}:8000", model=f"model-{step}")
        router.route(prompt, model=f"model-{step}").release()
        yield step >= 100 and router.remove_worker(f"http://worker-{step - 100}:8000")


def orphans() -> Steps:
    index = EventIndex()
    for step, tokens in enumerate(_new_prompts()):
        yield index.apply("worker", [BlockStored([2 * step], 2 * step + 1, tokens, len(tokens))])


def event_namespaces() -> Steps:
    index = EventIndex()
    for step, tokens in enumerate(_new_prompts()):
        stored = BlockStored([step], None, tokens, len(tokens), namespace=(f"adapter-{step}", None))
        yield index.apply("worker", [stored, BlockRemoved([step - 10_000])])


def tagged_chats() -> Steps:
    """Two replicas follow two engines. Now and then events are lost, an engine restarts, or a tag never comes back."""
    ticks, rng = itertools.count(), random.Random(0)
    engines = {"a": Engine(capacity=50_000), "b": Engine(capacity=50_000, block_size=64, stores_at_once=True)}
    replicas = [Router("kv_cost", clock=lambda: next(ticks) / 100, replica=name) for name in "xy"]
    for replica, (url, engine) in itertools.product(replicas, engines.items()):
        replica.add_worker(url, capacity=engine.capacity)
        replica.apply_events(url, [EventsMissed()])
    for seed in itertools.count():
        for name, prompt, answer in Chats(seed, open_chats=60).turns(2000):
            own, peer = rng.sample(replicas, 2)
            with own.route(prompt, session_id=str(name) if name % 3 else None) as route:
                url, fate = route.worker.url, rng.random()
                *_, early, late = engines[url].answer(
                    prompt, answer, route.session_id if fate < 0.9 else f"foreign {fate}"
                )
                events = [EventsMissed()] if fate < 0.001 else early + late
                if 0.001 <= fate < 0.0015:
                    engines[url].restart()
                    events = [AllBlocksCleared()]
                for replica in replicas:
                    replica.apply_events(url, events)
            yield peer.apply_updates(own.take_updates())


class Soak(NamedTuple):
    start: Callable[[], Steps]
    label: str
    steps: int


SOAKS = {
    soak.start.__name__.replace("_", "-"): soak
    for soak in (
        Soak(cache_churn, "Cache: long prompts inserted and evicted", 400_000),
        Soak(cache_namespaces, "Cache: a new namespace", 1_000_000),
        Soak(eviction_history, "Cache: a new prefix for `adaptive` to remember", 1_000_000),
        Soak(sessions, "Cache: a session opened and another released", 1_000_000),
        Soak(router_churn, "Router: long prompts recorded and trimmed", 120_000),
        Soak(router_namespaces, "Router: a new namespace", 1_000_000),
        Soak(short_prompts, "Router: a short templated prompt, under the default flags", 3_000_000),
        Soak(untaken_updates, "Replica: a route and a response id, with nobody taking its updates", 1_500_000),
        Soak(replica_lives, "Replica: a peer that starts and dies", 100_000),
        Soak(sticky_keys, "Router: a new sticky key", 1_000_000),
        Soak(model_names, "Router: a new model name on shared workers", 1_000_000),
        Soak(model_pools, "Router: a model's pool added and another removed", 100_000),
        Soak(orphans, "Event index: a block with an unknown parent", 1_000_000),
        Soak(event_namespaces, "Event index: a namespace stored and another removed", 1_000_000),
        Soak(tagged_chats, "Replicas: a chat linked to its blocks, with lost events and restarts", 60_000),
    )
}


def growth_by_quarter(name: str) -> list[int]:
    """Resident bytes gained since the first step, after each quarter of the run."""
    steps, readings = SOAKS[name].start(), []
    next(steps)
    before = resident_bytes()
    for _ in range(4):
        deque(itertools.islice(steps, SOAKS[name].steps // 4), maxlen=0)
        readings.append(resident_bytes() - before)
    return readings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SOAK", help=f"run only these: {', '.join(SOAKS)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(SOAKS):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; the soaks are {', '.join(SOAKS)}")

    table = report.LiveTable(("Each step", "Steps", "MB gained at 25%", "50%", "75%", "100%", "Levels off"))
    all_level = True
    for name in names or SOAKS:
        growth = in_new_process(growth_by_quarter, name)
        level = growth[3] - growth[1] <= max(ALLOWED_GROWTH, ALLOWED_SHARE * growth[1])
        all_level &= level
        megabytes = (f"{gained / 1e6:.1f}" for gained in growth)
        table.add([SOAKS[name].label, f"{SOAKS[name].steps:,}", *megabytes, "yes" if level else "NO"])
    if not names:
        table.save("soak", f"{machine()}.")
    return 0 if all_level else 1


if __name__ == "__main__":
    sys.exit(main())
