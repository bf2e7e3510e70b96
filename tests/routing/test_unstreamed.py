"""Requests of which the router hears nothing until they end."""

import pytest

from radixlib import RouteQueue
from tests.support.routing.fleets import CACHE_AWARE, Clock, fleet, hang_up, tokens


def routed(router, clock, prompt, streamed):
    return router.route(prompt, streamed=streamed)


def queued(router, clock, prompt, streamed):
    queue = RouteQueue(router)
    queue.put(prompt, streamed=streamed)
    return queue.poll()[0].route


def heard_of(router, clock, prompt, streamed):
    peer = fleet(urls="a", clock=clock, replica="peer")
    route = peer.route(prompt, streamed=streamed)
    router.apply_updates(peer.take_updates())
    return route


@pytest.mark.parametrize("send", [routed, queued, heard_of])
def test_a_long_whole_answer_is_no_late_prefill(send):
    def wait_behind(streamed):
        router = fleet(urls="a", clock=(clock := Clock()), replica="one")
        with router.route(tokens(1, 1000)) as stream:
            clock.now += 0.1
            stream.first_token()
        with send(router, clock, tokens(2, 1000), streamed):
            clock.now += 4
            return router.worker_stats()[0].expected_wait

    assert wait_behind(streamed=False) < 0.1 < wait_behind(streamed=True)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cancelled_batch_of_whole_answers_costs_the_workers_nothing(streamed):
    router = fleet(urls="ab", clock=(clock := Clock()))
    for url in "ab":
        with router.route(tokens(1, 100), worker=url) as route:
            clock.now += 0.01
            route.first_token()
    batch = [router.route(tokens(number, 100), worker="a", streamed=streamed) for number in range(2, 30)]
    clock.now += 20
    for route in batch:
        hang_up(route)
    assert (router.worker("a").state == "unresponsive") == streamed


@pytest.mark.parametrize("policy", CACHE_AWARE)
def test_a_prompt_that_was_given_up_on_twice_tries_another_worker(policy):
    router, prompt, chosen = fleet(policy, clock=(clock := Clock())), tokens(1, 6400), []
    router.route(prompt, worker="a").release()
    for _ in range(3):
        clock.now += 0.01
        route = router.route(prompt)
        clock.now += 0.3
        hang_up(route)
        chosen.append(route.worker.url)
    assert [url == "a" for url in chosen] == [True, True, False]
    assert router.stats().failures == 0
