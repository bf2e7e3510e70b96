"""On split pools, a decode worker computes a prompt itself where a hand-over would not pay."""

import math

import pytest

from radixlib import RouteQueue
from tests.support.routing.fleets import POLICIES, split_fleet, tokens


def workers_of(router, prompt, most=512):
    with router.route(prompt, max_local_prefill=most) as route:
        route.first_token()
        return route.worker.url + route.decode_worker.url


@pytest.mark.parametrize(("lacking", "is_alone"), [(1, True), (512, True), (513, False)])
def test_the_decode_worker_that_has_the_history_takes_a_short_turn_alone(lacking, is_alone):
    router = split_fleet(prefill="p", decode="def")
    decoder = workers_of(router, tokens(0, 6400))[1]
    assert (workers_of(router, tokens(0, 6400 + lacking)) == 2 * decoder) == is_alone
    assert (router.stats().load, router.worker_stats()[0].routes) == (0, 2 - is_alone)
    router.check()


@pytest.mark.parametrize(("prompt", "most"), [(tokens(0, 6400), 0), ("Hello", 512), (tokens(1, 300), 512)])
def test_it_needs_to_be_asked_for_and_most_of_the_prompt_cached(prompt, most):
    router = split_fleet(prefill="p", decode="d")
    for earlier in tokens(0, 6400), "Hello", tokens(1, 128):
        workers_of(router, earlier)
    assert workers_of(router, prompt, most) == "pd"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_that_cannot_be_handed_over_never_touches_a_prefill_worker(policy):
    router = split_fleet(policy, prefill="p", decode="d")
    assert workers_of(router, tokens(0, 6400), math.inf) == "dd"
    assert (router.worker_stats()[0].routes, router.explain(tokens(0, 6400))[0].matched) == (0, 0)
    router.check()


def test_a_decode_worker_is_not_swamped_for_its_cache():
    router = split_fleet(prefill="p", decode="de")
    routes = [router.route(tokens(0, 6400) + tokens(n, 9), max_local_prefill=512) for n in range(1, 41)]
    assert abs(router.worker("d").load - router.worker("e").load) <= 5
    assert sum(route.worker.role == "prefill" for route in routes) == 2


def test_the_queue_passes_it_on():
    queue = RouteQueue(split_fleet(prefill="p", decode="d"))
    queue.put("hi", max_local_prefill=math.inf)
    assert queue.poll()[0].route.worker.url == "d"
