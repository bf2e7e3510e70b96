"""Threads that share one object, and the handles that it gives out, neither crash it nor lose anything in it."""

import contextlib
import gc
import time

import pytest

from radixlib import (
    CapacityError,
    EventIndex,
    LockError,
    PrefixIndex,
    RadixCache,
    StaleNodeError,
)
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from radixlib.gateway import DoneScanner
from tests.support.cache.kinds import POLICIES, Kind, settle
from tests.support.racing import ROUNDS, race, some_tokens
from tests.support.routing import fleets

KINDS = [Kind(), Kind(True, True, "write_through"), Kind(host="write_back")]


def read_everything(*objects):
    for each in objects:
        repr(each)
        for name in dir(each):
            if not name.startswith("_"):
                with contextlib.suppress(LockError, StaleNodeError):
                    getattr(each, name)


@pytest.mark.parametrize("eviction", ["lru", "adaptive", "user"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_cache_gives_back_each_slot_once(kind, eviction):
    cache = kind.cache(1, POLICIES[eviction])
    offered, returned = [], []
    latest = [cache.match_prefix([])]

    def user(first_slot):
        slots = iter(range(first_slot, 2**31))

        def step(rng):
            tokens = some_tokens(rng)
            mine = [next(slots) for _ in tokens]
            offered.extend(mine)
            layers = {"window_slots": mine if kind.window else None, "state": mine[0] if kind.recurrent else None}
            returned.extend(cache.insert(tokens, mine, **layers).duplicates.tolist())
            latest[0] = cache.match_prefix(some_tokens(rng))
            node = latest[0].node  # perhaps another thread's
            with contextlib.suppress(StaleNodeError):
                params = cache.inc_lock_ref(node).to_dec_params()
                assert node.locked or node.depth == 0
                cache.dec_lock_ref(node, params)
            for freed in cache.evict(rng.randrange(8)), *settle(cache):
                returned.extend(freed.slots.tolist())

        return step

    race(user(0), user(2**29), user(2**30), lambda _: read_everything(cache, latest[0], latest[0].node))
    returned += [slot for freed in settle(cache) for slot in freed.slots.tolist()]
    cache.check()
    assert cache.protected_size == 0
    assert sorted(returned + cache.reset().slots.tolist()) == sorted(offered)


def test_a_lock_is_released_by_one_thread_only():
    cache = RadixCache()
    node = cache.insert([1], [1]).node
    params = [cache.inc_lock_ref(node).to_dec_params() for _ in range(ROUNDS)]
    released = []

    def releaser():
        unseen = iter(params)

        def step(_):
            with contextlib.suppress(LockError):
                released.append(cache.dec_lock_ref(node, next(unseen)).delta)

        return step

    race(releaser(), releaser(), releaser())
    assert len(released) == ROUNDS and sum(released) == cache.evictable_size == 1


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_threads_that_use_and_release_the_same_leases_lose_no_slot(kind):
    manager = kind.manager(200, 2, events=True)
    leases = [manager.acquire([0]) for _ in range(4)]

    def renew(rng):
        position = rng.randrange(len(leases))
        leases[position].release()
        with contextlib.suppress(CapacityError, LockError):
            leases[position] = manager.acquire(some_tokens(rng), session=rng.choice([None, position]))
        settle(manager)
        manager.take_events()

    def use(rng):
        lease = rng.choice(leases)
        with contextlib.suppress(CapacityError, LockError, ValueError):
            lease.extend(some_tokens(rng)[:3])
            lease.commit(lease.length, checkpoint=kind.recurrent and lease.length % 2 == 0)
            lease.reserve(2)
            lease.truncate(lease.length)
        if rng.random() < 0.2:
            lease.release()
            manager.release_session(rng.randrange(len(leases)))

    race(renew, use, use, lambda rng: read_everything(manager, manager.cache, rng.choice(leases)))
    for position, lease in enumerate(leases):
        lease.release()
        manager.release_session(position)
    settle(manager)
    manager.check()
    assert manager.available_size == manager.free_size + manager.cache.total_size == 200


@pytest.mark.parametrize("split", [False, True])
def test_threads_that_end_and_drop_the_same_routes_lose_no_load(split):
    router = (fleets.split_fleet if split else fleets.fleet)(clock=time.monotonic, circuit_breaker=None)
    routes = [router.route([0])] * 4
    passing = {"url": "passing", "role": "prefill" if split else "regular"}

    def start(rng):
        routes[rng.randrange(len(routes))] = router.route(rng.choice([some_tokens(rng), "some text"]))

    def end(rng):
        route = rng.choice(routes)
        rng.choice([route.first_token, route.release, route.fail, route.cancel])()
        read_everything(route, route.worker)

    def operate(rng):
        router.add_worker(**passing)
        router.report_load("passing", rng.randrange(99), rng.random())
        router.apply_events("passing", [BlockStored([1], None, [0, 1], 2)])
        router.policies.set_policy(rng.choice(fleets.POLICIES))
        router.explain(some_tokens(rng))
        router.remove_worker("passing")

    race(start, start, end, end, operate)
    routes.clear()
    gc.collect()
    router.check()
    stats = router.stats()
    assert (stats.routes, stats.load, stats.pending_tokens, stats.draining_workers) == (2 * ROUNDS + 1, 0, 0, 0)


def test_each_thread_finds_what_it_put_in_shared_indexes():
    sent, announced = PrefixIndex(), EventIndex()

    def user(worker):
        def step(rng):
            tokens = some_tokens(rng)
            sent.insert(tokens, worker)
            announced.apply(worker, [BlockStored(range(len(tokens)), None, tokens, 1)])
            assert sent.match(tokens)[worker] == announced.match(tokens)[worker] == len(tokens)
            announced.apply(worker, [rng.choice([AllBlocksCleared(), BlockRemoved(range(len(tokens)))])])
            sent.remove_worker(worker)

        return step

    race(user("a"), user("b"), user("c"), lambda _: (read_everything(sent), announced.stats()))
    sent.check()
    announced.check()
    assert sent.size == announced.stats()["blocks"] == 0


def test_a_shared_scanner_takes_each_chunk_whole():
    scanner = DoneScanner()

    def feeder(chunk):
        def step(_):
            assert not scanner.feed(chunk)

        return step

    # Only a mix of the ends of the first two could spell the end line together with the third.
    race(feeder(b"x\ndata: [DOxx"), feeder(b"xxxxxxxxxxxNE"), feeder(b"]\n"), rounds=10 * ROUNDS)
    assert scanner.feed(b"\ndata: [DONE]\n")
