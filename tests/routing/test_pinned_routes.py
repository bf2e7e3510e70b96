"""Routes that name their worker."""

import pytest

from radixlib import CircuitBreaker, NoWorkerError
from tests.support.routing.fleets import (
    CACHE_AWARE,
    POLICIES,
    fleet,
    loads,
    pick,
    split_fleet,
    tokens,
)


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
