"""Restarts and changed limits, and what a router tells of each worker."""

import pytest

from radixlib import CircuitBreaker, Router
from tests.support.routing.fleets import (
    Clock,
    fleet,
    matches,
    pick,
    tokens,
    warm,
)


def test_a_restarted_worker_is_empty_and_trusted():
    router = fleet(urls="ab", circuit_breaker=CircuitBreaker(failure_threshold=1))
    for url in "ab":
        warm(router, url, tokens(1, 640))
    router.set_adapters("a", ["sql"])
    router.report_load("a", tokens=9000, kv_usage=0.9)
    earlier = [router.route(tokens(1, 640), worker="a") for _ in range(3)]
    earlier[0].busy(retry_after=30)
    earlier[1].fail()
    router.reset_worker("a")
    worker = router.worker("a")
    assert (worker.state, worker.load, worker.adapters, worker.kv_usage) == ("ready", 1, frozenset(), None)
    assert matches(router, tokens(1, 640)) == {"b": 640}
    earlier[2].fail()
    assert (worker.state, worker.load) == ("ready", 0)
    router.check()


def test_a_capacity_learnt_later_keeps_what_fits():
    router = fleet("cache_aware", "a")
    for name in (1, 2):
        warm(router, "a", tokens(name, 100))
    router.set_capacity("a", 150)
    assert (matches(router, tokens(1, 100)), matches(router, tokens(2, 100))) == ({"a": 50}, {"a": 100})
    assert router.worker("a").capacity == 150
    router.check()


def test_a_workers_totals_set_predicted_hits_against_actual_ones():
    clock = Clock()
    router = fleet("cache_aware", "ab", clock=clock)
    warm(router, "a", tokens(1, 100))
    streamed = router.route(tokens(1, 300))
    clock.now = 0.5
    streamed.first_token(cached_tokens=50)
    streamed.release(cached_tokens=7)
    router.route(tokens(1, 400)).release(cached_tokens=290)
    router.route([], worker="a").fail()
    router.route([], worker="a").busy()
    a, b = router.worker_stats()
    assert (streamed.delay, streamed.cached_tokens) == (0.5, 50)
    assert (a.worker.url, a.state, a.routes, a.failures, a.refusals) == ("a", "busy", 5, 1, 1)
    assert (a.input_tokens, a.matched_tokens, a.speed) == (800, 400, pytest.approx(500))
    assert (a.reported_input_tokens, a.reported_matched_tokens, a.cached_tokens) == (700, 400, 340)
    assert (b.state, b.routes) == ("ready", 0)


def test_a_worker_stands_for_its_url():
    router = fleet()
    a, b, c = router.workers
    assert router.worker(a) is a
    router.set_healthy(a, False)
    router.report_load(b, kv_usage=0.5)
    router.apply_events(b, [])
    assert (pick(router, exclude=[b]), pick(router, worker=b), b.kv_usage) == ("c", "b", 0.5)
    assert router.remove_worker(c) is c
    assert repr(router) == "<Router policy='least_delay' workers=2 load=0 routes=2>"
    assert (c.speed, c.expected_wait) == (None, None)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda router: router.add_worker("a", max_load=0), ValueError, "max_load"),
        (lambda router: router.set_max_load("a", 1.5), TypeError, "max_load"),
        (lambda router: router.set_capacity("a", 0), ValueError, "capacity"),
        (lambda router: router.set_adapters("a", "sql"), TypeError, "names"),
        (lambda router: router.set_adapters("a", ["sql", 3]), TypeError, "adapter"),
        (lambda router: router.set_adapters("a", map(str, range(10**9))), ValueError, "limit"),
        (lambda router: router.reset_worker("z"), ValueError, "'z'"),
        (lambda router: router.route("hi", worker="z"), ValueError, "'z'"),
        (lambda router: router.route("hi", worker=3), TypeError, "worker"),
        (lambda router: router.route("hi", adapter=3), TypeError, "adapter"),
        (lambda router: router.route("hi", retry_of="a"), TypeError, "retry_of"),
        (lambda router: router.route("hi", retry_of=fleet().route("hi")), ValueError, "retry_of"),
        (lambda router: Router(adapter_load_time=-1), ValueError, "adapter_load_time"),
    ],
)
def test_bad_arguments_change_nothing(call, error, named):
    router = fleet()
    before = router.worker_stats()
    with pytest.raises(error, match=named):
        call(router)
    assert (router.worker_stats(), router.worker("a").adapters, len(router.explain([]))) == (before, frozenset(), 3)
