"""Shedding load: a worker's `max_load`, and a route's expected delay."""

import pytest

from radixlib import NoWorkerError
from tests.support.routing.fleets import (
    POLICIES,
    Clock,
    fleet,
    loads,
    pick,
    split_fleet,
    tokens,
)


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
