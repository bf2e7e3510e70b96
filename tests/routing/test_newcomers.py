"""Workers that join under `least_delay` while every conversation has its home already."""

import heapq
import itertools
import random
from collections import Counter

import numpy as np
import pytest

from tests.support.routing.fleets import Clock, fleet


class Conversations:
    """Sixty that never end, on workers that prefill 10,000 tokens a second and then decode for `decode_seconds`."""

    def __init__(self, decode_seconds=3.0, first_tokens=True):
        self.clock, self.random = Clock(), random.Random(0)
        self.router = fleet(urls="abcd", clock=self.clock)
        self.decode_seconds, self.first_tokens = decode_seconds, first_tokens
        self.lengths, self.free_at, self.events, self.order = [1000] * 60, Counter(), [], itertools.count()
        self.run(30)

    def run(self, seconds):
        """The requests that each worker got, and the tokens that it computed."""
        requests, work, now = Counter(), Counter(), self.clock.now
        for step in range(1, 1 + 20 * seconds):
            arrival = now + step / 20
            while self.events and self.events[0][0] <= arrival:
                self.clock.now, _, call = heapq.heappop(self.events)
                call()
            self.clock.now = arrival
            conversation = self.random.randrange(60)
            self.lengths[conversation] += 128
            prompt = np.arange(self.lengths[conversation]) + conversation * 10**6
            scores = {candidate.worker.url: candidate.score for candidate in self.router.explain(prompt)}
            route = self.router.route(prompt)
            url, uncached = route.worker.url, route.num_tokens - route.matched_tokens
            assert scores[url] == min(scores.values())
            done = self.free_at[url] = max(self.free_at[url], arrival) + uncached / 10_000
            if self.first_tokens:
                heapq.heappush(self.events, (done, next(self.order), route.first_token))
            heapq.heappush(self.events, (done + self.decode_seconds, next(self.order), route.release))
            requests[url] += 1
            work[url] += uncached
        return requests, work


def has_half_a_fair_share(counts, url, workers=5):
    return counts[url] >= counts.total() / workers / 2


@pytest.mark.parametrize("first_tokens", [False, True])
def test_it_carries_half_a_fair_share_in_its_first_20_seconds_and_keeps_it(first_tokens):
    traffic = Conversations(first_tokens=first_tokens)
    traffic.router.add_worker("cold")
    requests, work = traffic.run(20)
    assert has_half_a_fair_share(requests, "cold")
    assert has_half_a_fair_share(work, "cold")
    assert has_half_a_fair_share(traffic.run(20)[0], "cold")


def test_several_warm_up_together():
    traffic = Conversations()
    for url in "xyz":
        traffic.router.add_worker(url)
    requests, _ = traffic.run(20)
    assert all(has_half_a_fair_share(requests, url, workers=7) for url in "xyz")


def test_its_time_starts_when_it_is_healthy():
    traffic = Conversations()
    traffic.router.add_worker("cold")
    traffic.router.set_healthy("cold", False)
    assert traffic.run(30)[0]["cold"] == 0
    traffic.router.set_healthy("cold", True)
    assert has_half_a_fair_share(traffic.run(20)[0], "cold")


def test_an_idle_fleet_moves_no_conversation():
    traffic = Conversations(decode_seconds=0)
    traffic.router.add_worker("cold")
    assert traffic.run(20)[0]["cold"] == 0


def test_one_that_leaves_again_is_forgotten():
    traffic = Conversations()
    traffic.router.add_worker("cold")
    assert traffic.run(10)[0]["cold"] > 0
    traffic.router.remove_worker("cold")
    assert set(traffic.run(5)[0]) == set("abcd")
