"""Threads, the garbage collector, failed allocations and misused objects."""

import copy
import gc
import itertools
import math
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from radixlib import NoWorkerError, RadixError, Route, Router, RoutingPolicy, Worker
from radixlib._core.memory import fail_allocation
from tests.support.routing.fleets import POLICIES, Clock, fleet, loads, matches, pick, split_fleet, tokens


class Meddling(RoutingPolicy):
    """Runs `action` in the middle of a call."""

    action = staticmethod(lambda: None)

    def select(self, workers, request):
        self.action()
        return min(workers, key=lambda worker: worker.load)


def meddling(action):
    return type("Meddler", (Meddling,), {"action": staticmethod(action)})()


def test_eight_threads_route_resize_and_swap_policies():
    router, workers, start = split_fleet(), [], threading.Barrier(8)
    workers += router.workers

    def work(number):
        rng, held, url, routed = random.Random(number), [], f"own-{number}", 0
        start.wait()
        for step in range(1200):
            with suppress(NoWorkerError):
                held.append(router.route(tokens(rng.randrange(5), rng.randrange(300)), routing_key=str(step % 9)))
                routed += 1
            if len(held) > 3:
                getattr(held.pop(0), rng.choice(["release", "release", "cancel", "fail", "first_token"]))()
            if step % 40 == 0:
                workers.append(router.add_worker(url, role=rng.choice(["prefill", "decode"]), capacity=500))
            elif step % 40 == 30:
                router.remove_worker(url)
                swap = rng.choice([router.policies.set_prefill_policy, router.policies.set_decode_policy])
                swap(rng.choice([*POLICIES, Meddling(), Meddling()]))
        return routed

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            routed = sum(pool.map(work, range(8), timeout=120))
    finally:
        sys.setswitchinterval(interval)
    assert router.stats().routes == routed > 4000
    assert {(worker.load, worker.pending_tokens) for worker in workers} == {(0, 0)}
    router.check()


def stream(router):
    with router.route("streamed"):
        yield


def started(generator):
    next(generator)
    return generator


@pytest.mark.parametrize("hold", [lambda router: router.route("dropped"), lambda router: started(stream(router))])
def test_the_collector_may_end_a_route_in_the_middle_of_another_call(hold):
    garbage = []
    router = fleet(meddling(lambda: (garbage.clear(), gc.collect())), "a")
    cycle = [hold(router)]
    cycle.append(cycle)
    garbage.append(cycle)
    del cycle
    assert loads(router) == {"a": 1}
    with router.route("other"):
        assert loads(router) == {"a": 1}
    assert router.stats().load == 0


def test_ending_a_route_never_waits_for_another_threads_call():
    inside, may_leave = threading.Event(), threading.Event()
    router = fleet(urls="a")
    route = router.route("first")
    router.policies.set_policy(meddling(lambda: (inside.set(), may_leave.wait(30))))
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(pick, router)
        inside.wait(30)
        route.fail()
        assert not other.done()
        may_leave.set()
    assert (router.stats().load, router.stats().failures) == (0, 1)


def test_a_router_with_many_dropped_routes_is_freed_on_a_small_stack():
    def drop():
        router = fleet("random")
        routes = [router.route(()) for _ in range(100_000)]
        template = id(router.policies.default_policy), type(router.policies.default_policy)
        del routes, router
        gc.collect()
        gc.collect()
        return template in ((id(survivor), type(survivor)) for survivor in gc.get_objects())

    stack_size = threading.stack_size(2**20)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(drop).result()
    finally:
        threading.stack_size(stack_size)


def test_routes_and_workers_outlive_their_router():
    route = fleet().route("hi")
    gc.collect()
    route.first_token()
    route.release()
    assert (route.worker.load, route.worker.state) == (0, "ready")


def test_a_policy_that_changes_the_callers_array_does_not_change_what_is_recorded():
    prompt = np.arange(100, dtype=np.uint32)
    router = fleet(meddling(lambda: prompt.resize(0, refcheck=False)), "a")
    pick(router, prompt)
    assert matches(router, range(100)) == {"a": 100}


@pytest.mark.parametrize(("time", "error"), [(math.nan, ValueError), (None, TypeError)])
def test_a_broken_clock_loses_no_release(time, error):
    clock = Clock()
    router = fleet(clock=clock)
    route = router.route("hi")
    clock.now = time
    for call in (lambda: router.route("hi"), route.release):
        with pytest.raises(error, match="clock"):
            call()
    clock.now = -5
    assert (router.stats().routes, router.stats().load) == (1, 0)


@pytest.mark.parametrize("times", [(-1e308, 1e308), (0, 1e-320, 2e-320), (1e18, 0)])
@pytest.mark.parametrize("policy", POLICIES)
def test_an_extreme_clock_does_no_harm(policy, times):
    clock = Clock()
    clock.now = times[0]
    router, routes = fleet(policy, clock=clock), []
    for clock.now in itertools.chain.from_iterable(zip(times, times, strict=True)):
        for route in routes:
            route.first_token()
        routes.append(router.route(tokens(len(routes), 100), exclude=["a"]))
    assert loads(router)["a"] == 0
    router.check()


@pytest.mark.parametrize("policy", ["least_delay", "cache_aware", "round_robin"])
def test_a_failed_allocation_leaves_the_router_whole(policy):
    router, held, failures = split_fleet(policy, decode_policy="cache_aware"), [], 0

    def state():
        return router.stats(), router.workers, matches(router, tokens(0, 5000))

    for number in range(1, 25):
        prompt = tokens(0, 64 * number) + tokens(number, 100 * number)
        for call, arguments in ((router.route, [prompt]), (router.add_worker, [str(number), "prefill"])):
            before = state()
            for countdown in itertools.count():
                fail_allocation(countdown)
                try:
                    held.append(call(*arguments))
                    break
                except MemoryError:
                    failures += 1
                finally:
                    fail_allocation(-1)
                assert state() == before
                router.check()
    assert failures > 24


@pytest.mark.parametrize("policy", ["least_delay", "consistent_hashing"])
@pytest.mark.parametrize("change", [Router.add_worker, Router.remove_worker])
def test_an_interrupt_while_workers_change_leaves_the_router_usable(policy, change):
    def interrupt(frame, event, _):
        if event == "call" and next(calls) == countdown:
            raise KeyboardInterrupt

    for countdown in itertools.count(step=7 if policy == "consistent_hashing" else 1):  # noqa: B007
        router, calls = fleet(policy), itertools.count()
        sys.setprofile(interrupt)
        try:
            change(router, "a")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        for worker in router.workers:
            router.set_healthy(worker.url, worker.url == "b")
        assert {pick(router, routing_key=str(key)) for key in range(20)} == {"b"}
        router.check()


def test_objects_made_by_new_alone_are_harmless():
    router, worker, route = Router.__new__(Router), Worker.__new__(Worker), Route.__new__(Route)
    for call in (lambda: router.route("hi"), router.stats, lambda: router.add_worker("a")):
        with pytest.raises(RadixError, match="not initialised"):
            call()
    for name in ("load", "pending_tokens", "kv_usage", "state"):
        with pytest.raises(TypeError, match="add_worker"):
            getattr(worker, name)
    with route:
        route.first_token()
        route.fail("a")
        route.cancel()
    assert (repr(route), worker.url) == ("<Route to nowhere>", None)


def test_a_second_initialisation_is_refused():
    router = fleet()
    route = router.route("hi")
    for subject, error in ((router, RadixError), (route, TypeError), (route.worker, TypeError)):
        with pytest.raises(error):
            subject.__init__()
    assert (router.stats().workers, route.worker.load) == (3, 1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copies_are_refused(duplicate):
    router = fleet()
    for subject in (router, router.route("hi"), router.worker("a"), router.policies):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(subject)


def test_a_subclass_of_str_runs_none_of_its_code():
    class Sly(str):
        __hash__ = __eq__ = __len__ = __str__ = None

    router = fleet("manual", [Sly("a"), Sly("b")])
    assert pick(router, Sly("hi"), model=Sly("m"), routing_key=Sly("k"), exclude=[Sly("a")]) == "b"


def test_nothing_grows_with_namespaces_or_departed_models():
    router = fleet("cache_aware", "a", capacity=100)

    def churn(numbers):
        for number in numbers:
            pick(router, [1, 2, 3, 4], namespace=f"salt {number}", model=f"model {number}")
            router.add_worker("visitor", model=f"model {number}")
        gc.collect()
        return sys.getallocatedblocks()

    before = churn(range(500))
    assert churn(range(500, 2500)) - before < 200
    assert (router.stats().index_size, router.stats().models) == (100, 2)
