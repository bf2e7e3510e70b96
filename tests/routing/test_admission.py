"""Limits, pinned routes, adapters, restarts and what a router tells of each worker."""

import os
from collections import Counter

import pytest

from radixlib import CircuitBreaker, NoWorkerError, PolicyRegistry, Router
from tests.routing.fleets import CACHE_AWARE, POLICIES, Clock, fleet, loads, matches, pick, split_fleet, tokens, warm


class TestMaxLoad:
    @pytest.mark.parametrize("policy", POLICIES)
    def test_no_policy_passes_it_and_an_ended_route_makes_room(self, policy):
        router = fleet(policy, urls="")
        for url, limit in {"a": 1, "b": 3}.items():
            router.add_worker(url, max_load=limit)
        routes = [router.route("the same", routing_key="key") for _ in range(4)]
        assert (loads(router), router.worker("a").state) == ({"a": 1, "b": 3}, "full")
        with pytest.raises(NoWorkerError, match="2 at max_load") as refusal:
            router.route("more")
        assert refusal.value.overloaded
        routes[0].release()
        assert pick(router) == routes[0].worker.url

    def test_a_dead_fleet_is_not_overloaded(self):
        router = fleet(urls="a")
        router.set_max_load("a", 1)
        _held = router.route("hi")
        router.set_healthy("a", False)
        with pytest.raises(NoWorkerError, match="1 unhealthy") as refusal:
            router.route("hi")
        assert not refusal.value.overloaded

    def test_it_can_be_changed_under_load(self):
        router = fleet(urls="a")
        _held = [router.route("hi") for _ in range(3)]
        router.set_max_load("a", 2)
        assert (router.worker("a").max_load, router.stats().available_workers) == (2, 0)
        router.set_max_load("a", None)
        assert (router.worker("a").max_load, pick(router)) == (None, "a")

    def test_a_full_decode_pool_charges_no_prefill_worker(self):
        router = split_fleet(decode="d")
        router.set_max_load("d", 1)
        _held = router.route("hi")
        with pytest.raises(NoWorkerError, match="decode pool"):
            router.route("more")
        assert router.stats().load == 2


class TestExpectedDelay:
    @pytest.mark.parametrize("policy", ["least_delay", {"name": "manual", "fallback": "least_delay"}])
    def test_it_is_the_queue_and_the_uncached_tokens(self, policy):
        clock = Clock()
        router = fleet(policy, "a", clock=clock)
        first = router.route(tokens(1, 6400))
        clock.now = 0.14
        second = router.route(tokens(1, 8400))
        assert (first.expected_delay, second.expected_delay) == pytest.approx((0.64, 0.5 + 0.2))
        assert router.worker("a").expected_wait == pytest.approx(0.7)

    def test_other_policies_have_none(self):
        assert fleet("round_robin").route("hi").expected_delay is None


class TestPinnedRoutes:
    @pytest.mark.parametrize("policy", POLICIES)
    def test_it_is_charged_and_indexed_as_usual(self, policy):
        router = fleet(policy)
        routes = [router.route(tokens(1, 640), routing_key="key", worker="b") for _ in range(3)]
        assert loads(router) == {"a": 0, "b": 3, "c": 0}
        assert routes[-1].matched_tokens == (640 if policy in CACHE_AWARE else 0)
        router.check()

    @pytest.mark.parametrize("policy", POLICIES)
    def test_it_reaches_a_worker_that_nothing_else_does(self, policy):
        router = fleet(policy, "a", circuit_breaker=CircuitBreaker(failure_threshold=1))
        router.route("hi").fail()
        router.set_healthy("a", False)
        assert pick(router, "hi", worker="a") == "a"
        with pytest.raises(NoWorkerError):
            router.route("hi")

    def test_max_load_and_exclude_still_hold(self):
        router = fleet()
        router.set_max_load("a", 1)
        _held = router.route("hi", worker="a")
        with pytest.raises(NoWorkerError, match="'a' is not eligible: 1 at max_load"):
            router.route("hi", worker="a")
        with pytest.raises(NoWorkerError, match="1 excluded"):
            router.route("hi", worker="b", exclude=["b"])

    def test_it_pins_its_own_side_of_split_pools(self):
        router = split_fleet()
        routes = [router.route(tokens(number, 100), worker="e") for number in range(2)]
        assert [(route.worker.url, route.decode_worker.url) for route in routes] == [("p", "e"), ("q", "e")]

    def test_the_worker_must_serve_the_model(self):
        router = fleet()
        router.add_worker("m", model="small")
        assert (pick(router, worker="m"), pick(router, model="small", worker="a")) == ("m", "a")
        with pytest.raises(ValueError, match="serves model 'small', not 'large'"):
            router.route("hi", model="large", worker="m")


class TestAdapters:
    @pytest.mark.parametrize("policy", POLICIES)
    def test_those_that_have_it_are_preferred_until_waiting_costs_more_than_loading(self, policy):
        router = fleet(policy, "abcd")
        for url in "bc":
            router.set_adapters(url, ["sql", url])
        assert {pick(router, tokens(number, 100), adapter="sql") for number in range(40)} <= set("bc")
        held = [router.route(tokens(50, 4000), worker="b")]
        assert [row.worker.url for row in router.explain([], adapter="b")] == ["b"]
        held.append(router.route(tokens(51, 2000), worker="b"))
        assert len(router.explain([], adapter="b")) == 4

    def test_a_long_cached_history_is_worth_loading_it_again(self):
        router = fleet()
        warm(router, "a", tokens(1, 20_000), adapter="sql")
        router.set_adapters("a", [])
        router.set_adapters("b", ["sql"])
        assert router.route(tokens(1, 20_000), adapter="sql").worker.url == "a"

    def test_a_worker_is_taken_to_load_what_it_is_sent(self):
        router = fleet()
        refused = router.route([], adapter="sql")
        refused.busy()
        first = router.route([], adapter="sql", worker="b")
        assert (first.expected_delay, router.worker("b").adapters) == (0.5, frozenset())
        assert {pick(router, tokens(number, 100), adapter="sql") for number in range(9)} == {"b"}
        assert len(router.explain([], adapter="sql", exclude=["b"])) == 1  # the refusal loaded nothing
        router.set_adapters("b", [])
        assert len(router.explain([], adapter="sql")) == 2

    def test_adapters_share_no_prefix_unless_a_namespace_says_so(self):
        router = fleet(urls="a")
        pick(router, tokens(1, 640), adapter="sql")
        assert matches(router, tokens(1, 640)) == matches(router, tokens(1, 640), adapter="law") == {}
        assert matches(router, tokens(1, 640), adapter="law", namespace="sql") == {"a": 640}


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


def test_copying_policies_disturbs_only_the_pools_whose_policy_differs():
    router = fleet("round_robin")
    router.add_worker("m", model="small")
    router.policies.set_policy("random", model="gone")
    first = pick(router)
    other = PolicyRegistry("round_robin")
    other.set_policy("cache_aware", model="small")
    router.policies.copy_from(other)
    assert (first, pick(router)) == ("a", "b")
    assert [router.policies.get_policy(model).name for model in ("small", "gone")] == ["cache_aware", "round_robin"]


def test_time_goes_on_after_the_clock_steps_back():
    clock = Clock()
    clock.now = 1e9
    router = fleet(urls="a", clock=clock, circuit_breaker=CircuitBreaker(failure_threshold=1))
    router.route("hi").fail()
    clock.now -= 3600
    assert (router.now(), router.worker("a").state) == (1e9, "circuit_open")
    clock.now += 60
    assert (router.now(), router.worker("a").state) == (1e9 + 60, "circuit_half_open")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("seed", "different"), [(None, 3), (7, 1)])
def test_forked_children_make_their_own_choices_unless_seeded(seed, different):
    router, seen = fleet("random", "abcdefgh", seed=seed), Counter()
    for _ in range(3):
        read, write = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(write, "".join(pick(router) for _ in range(30)).encode())
            finally:
                os._exit(0)
        os.close(write)
        with open(read) as choices:
            seen[choices.read()] += 1
        os.waitpid(child, 0)
    assert [len(choices) for choices in seen] == [30] * different
