"""Pools, health, circuit breakers and load reports."""

import math

import pytest

from radixlib import CircuitBreaker, NoWorkerError, Router
from tests.support.routing.fleets import (
    CACHE_AWARE,
    POLICIES,
    Clock,
    fleet,
    loads,
    matches,
    pick,
    send,
    split_fleet,
    tokens,
    warm,
)


@pytest.mark.parametrize(
    ("url", "base_url", "rank"),
    [
        ("http://a:8000@3", "http://a:8000", 3),
        ("http://user:pw@a:8000@0", "http://user:pw@a:8000", 0),
        ("http://user:pw@a:8000", "http://user:pw@a:8000", None),
        ("http://a@²", "http://a@²", None),
    ],
)
def test_a_rank_is_read_from_the_url(url, base_url, rank):
    worker = Router().add_worker(url)
    assert (worker.url, worker.base_url, worker.rank) == (url, base_url, rank)


def test_a_worker_shows_what_it_was_given_and_is_read_only():
    router, metadata = Router(), {"zone": "b"}
    router.add_worker("p", role="prefill", model="m", capacity=100, bootstrap_port=9000, metadata=metadata)
    metadata.clear()
    worker = router.worker("p")
    assert (worker.role, worker.model, worker.capacity, worker.bootstrap_port) == ("prefill", "m", 100, 9000)
    assert (worker.metadata, worker.kv_usage, worker.state) == ({"zone": "b"}, None, "ready")
    with pytest.raises(AttributeError):
        worker.load = 3


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"url": " "}, ValueError),
        ({"url": None}, TypeError),
        ({"url": "x" * 5000}, ValueError),
        ({"role": "encode"}, ValueError),
        ({"role": "prefill"}, ValueError),
        ({"model": 1}, TypeError),
        ({"capacity": 0}, ValueError),
        ({"capacity": 1.5}, TypeError),
        ({"bootstrap_port": 70_000}, ValueError),
        ({"metadata": []}, TypeError),
    ],
)
def test_a_refused_worker_replaces_nobody(arguments, error):
    router = fleet()
    before = router.workers
    with pytest.raises(error, match=next(iter(arguments))):
        router.add_worker(**{"url": "a", **arguments})
    assert router.workers == before


def test_an_unknown_url_is_named():
    router = fleet()
    for call in (
        router.worker,
        router.remove_worker,
        router.report_load,
        lambda url: router.set_healthy(url, True),
        lambda url: router.apply_events(url, []),
    ):
        with pytest.raises(ValueError, match="'z' is not one of this router's workers"):
            call("z")


def test_the_number_of_workers_is_limited():
    router = fleet("random", map(str, range(65_536)))
    with pytest.raises(ValueError, match="limit of 65,536 workers"):
        router.add_worker("one more")
    router.add_worker("7", capacity=10)
    assert router.stats().workers == 65_536


@pytest.mark.parametrize("policy", POLICIES)
def test_empty_pools_lone_workers_and_empty_prompts(policy):
    router = fleet(policy, urls="")
    with pytest.raises(NoWorkerError, match="has no workers"):
        router.route("hi")
    router.add_worker("a")
    assert {pick(router, prompt, routing_key=key) for prompt in ("", [], "hi", [1]) for key in (None, "", "k")} == {"a"}
    router.add_worker("b")
    assert {pick(router, ""), pick(router, [])} <= {"a", "b"}
    router.set_healthy("a", False)
    assert {pick(router, "hi", routing_key="k") for _ in range(10)} == {"b"}
    router.set_healthy("b", False)
    with pytest.raises(NoWorkerError, match=r"regular pool .* 2 unhealthy"):
        router.route("hi")
    router.set_healthy("a", True)
    router.remove_worker("b")
    assert pick(router, "hi", routing_key="k") == "a"
    router.remove_worker("a")
    with pytest.raises(NoWorkerError):
        router.route("hi")


@pytest.mark.parametrize("policy", POLICIES)
def test_split_pools_each_need_a_worker(policy):
    router = split_fleet(policy, decode="")
    with pytest.raises(NoWorkerError, match="decode pool has no workers"):
        router.route("hi")
    router.add_worker("d", role="decode")
    with pytest.raises(NoWorkerError, match=r"decode pool .* 1 excluded"):
        router.route("hi", exclude=["d"])
    assert (router.stats().load, router.stats().index_size) == (0, 0)
    with router.route("hi", exclude=["p", "unknown"]) as route:
        assert (route.worker.url, route.decode_worker.url) == ("q", "d")


def test_a_model_uses_its_own_workers_or_else_those_for_any_model():
    router = fleet(urls="")
    router.add_worker("small-1", model="small")
    with pytest.raises(NoWorkerError, match=r"no worker serves model 'large'.*'small'"):
        router.route("hi", model="large")
    router.add_worker("any")
    assert [pick(router, model=model) for model in ("small", "large", None)] == ["small-1", "any", "any"]
    router.remove_worker("small-1")
    assert (pick(router, model="small"), router.stats().models) == ("any", 1)


@pytest.mark.parametrize("policy", CACHE_AWARE)
@pytest.mark.parametrize("prompt", [tokens(1, 256), "word" * 256])
def test_models_and_namespaces_never_share_prefixes(policy, prompt):
    router = fleet(policy)
    scopes = [{}, {"model": "m"}, {"namespace": "m"}, {"model": "ab", "namespace": "c"}, {"namespace": ("ab", "c")}]
    for scope in [*scopes, {"model": "a", "namespace": "bc"}]:
        assert matches(router, prompt, **scope) == {}
        warm(router, "b", prompt, **scope)
        assert matches(router, prompt, **scope) == {"b": 256}


@pytest.mark.parametrize("policy", CACHE_AWARE)
def test_two_routers_that_share_a_template_share_nothing_else(policy):
    first = fleet(policy, "ab")
    second = fleet(first.policies.default_policy, "cd")
    warm(first, "a", "the same prompt")
    assert matches(second, "the same prompt") == {}
    assert pick(second, "the same prompt") in "cd"


def test_a_removed_worker_is_forgotten_at_once_and_drains():
    router = fleet("cache_aware")
    warm(router, "b", tokens(2, 10))
    route = send(router, "a", tokens(1, 100))
    worker = router.remove_worker("a")
    router.add_worker("d")
    assert matches(router, tokens(1, 100)) == {}
    assert (worker.state, worker.load, router.stats().draining_workers, router.stats().index_size) == (
        "draining",
        1,
        1,
        10,
    )
    route.first_token()
    route.fail()
    assert (worker.state, router.stats().draining_workers, router.stats().load) == ("removed", 0, 0)
    router.check()


def test_adding_a_url_again_replaces_the_worker():
    router = fleet(urls="a")
    route = router.route(tokens(1, 100))
    router.add_worker("a", role="prefill")
    router.add_worker("d", role="decode")
    assert matches(router, tokens(1, 100)) == {}
    route.release()
    assert (route.worker.state, loads(router)) == ("removed", {"a": 0, "d": 0})
    router.check()


def test_a_capacity_bounds_what_is_remembered_of_that_worker_alone():
    router = fleet("cache_aware", "a", capacity=150)
    router.add_worker("b")
    for url in "ab":
        warm(router, url, tokens(1, 100))
        warm(router, url, tokens(2, 100))
    assert matches(router, tokens(1, 100)) == {"a": 50, "b": 100}


def test_stats_count_workers_and_traffic():
    router = split_fleet("cache_aware", decode="d")
    router.set_healthy("q", False)
    router.route(tokens(1, 10)).release()
    route = router.route(tokens(1, 30))
    stats = router.stats()
    assert (stats.workers, stats.prefill_workers, stats.decode_workers, stats.regular_workers) == (3, 2, 1, 0)
    assert (stats.healthy_workers, stats.available_workers, stats.load, stats.pending_tokens) == (2, 2, 2, 20)
    assert (stats.routes, stats.input_tokens, stats.matched_tokens) == (2, 40, route.matched_tokens) == (2, 40, 10)


@pytest.mark.parametrize(
    "report", [{"tokens": -1}, {"tokens": math.nan}, {"kv_usage": math.nan}, {"tokens": 5, "kv_usage": -1}]
)
def test_a_bad_report_is_refused_and_the_earlier_one_stands(report):
    router = fleet("least_load")
    router.report_load("a", tokens=4000, kv_usage=0.5)
    before = router.explain([])
    with pytest.raises(ValueError, match=list(report)[-1]):
        router.report_load("a", **report)
    assert (router.explain([]), router.worker("a").kv_usage) == (before, 0.5)


def test_reported_tokens_may_be_a_float_as_metrics_are():
    router = fleet("least_load", "a")
    router.report_load("a", tokens=4000.0)
    assert router.explain([])[0].score == 2


def test_a_report_expires():
    clock = Clock()
    router = fleet(clock=clock, report_ttl=5)
    router.report_load("a", kv_usage=0.5)
    clock.now = 5
    assert router.worker("a").kv_usage is None


class TestCircuitBreaker:
    def setup_method(self):
        self.clock = Clock()
        self.rule = CircuitBreaker(failure_threshold=2, success_threshold=2, timeout=10)
        self.router = fleet(urls="a", clock=self.clock, circuit_breaker=self.rule)
        self.worker = self.router.worker("a")

    def trip(self):
        for _ in range(2):
            self.router.route("hi").fail()

    def test_only_failures_in_a_row_open_it(self):
        for ending in ("fail", "release", "fail", "cancel"):
            getattr(self.router.route("hi"), ending)()
        with pytest.raises(ConnectionResetError), self.router.route("hi"):
            raise ConnectionResetError
        self.router.route("dropped")
        assert self.worker.state == "ready"
        self.router.route("hi").fail()
        assert (self.worker.state, self.router.stats().open_circuits) == ("circuit_open", 1)
        with pytest.raises(NoWorkerError, match="1 with an open circuit"):
            self.router.route("hi")

    def test_half_open_admits_one_trial_at_a_time(self):
        self.trip()
        self.clock.now = 10
        for ending in ("cancel", "release", "release"):
            assert self.worker.state == "circuit_half_open"
            trial = self.router.route("hi")
            with pytest.raises(NoWorkerError):
                self.router.route("hi")
            getattr(trial, ending)()
        assert self.worker.state == "ready"

    def test_a_failed_trial_opens_it_for_another_timeout(self):
        self.trip()
        self.clock.now = 10
        self.router.route("hi").fail()
        self.clock.now = 19
        assert self.worker.state == "circuit_open"
        self.clock.now = 20
        assert pick(self.router) == "a"

    def test_routes_from_before_it_opened_are_no_trials(self):
        earlier = [self.router.route("hi") for _ in range(3)]
        self.trip()
        self.clock.now = 10
        assert self.router.stats().half_open_circuits == 1
        for route, ending in zip(earlier, ("release", "release", "fail"), strict=True):
            getattr(route, ending)()
            assert self.worker.state == "circuit_half_open"

    def test_only_the_blamed_worker_suffers(self):
        router = split_fleet(prefill="p", decode="d", circuit_breaker=self.rule)
        router.route("hi").fail("d")
        route = router.route("hi")
        route.fail(route.decode_worker)
        assert [worker.state for worker in router.workers] == ["ready", "circuit_open"]

    def test_it_can_be_switched_off(self):
        router = fleet(urls="a", circuit_breaker=None)
        for _ in range(50):
            router.route("hi").fail()
        assert pick(router) == "a"
