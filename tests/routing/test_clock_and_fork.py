"""A router whose clock steps back, or whose process forks."""

import os
from collections import Counter

import pytest

from radixlib import CircuitBreaker
from tests.support.routing.fleets import (
    Clock,
    fleet,
    pick,
)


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
