"""Replicas that see the same state at the same instant."""

import pytest

from tests.support.routing.fleets import CACHE_AWARE, POLICIES, Clock, fleet, pick, tokens

URLS = "abcdefgh"


def acquainted(policy, count, clock):
    routers = [fleet(policy, URLS, clock=clock, replica=f"router-{number}") for number in range(count)]
    for sender in routers:
        sender.route([]).cancel()
        updates = sender.take_updates()
        for receiver in routers:
            receiver.apply_updates(updates)
    return routers


@pytest.mark.parametrize("policy", [name for name in POLICIES if name != "bucket"])  # it goes by the prompt's length
def test_strangers_with_one_seed_do_not_all_pick_the_same_idle_worker(policy):
    routers = [fleet(policy, URLS, replica=f"router-{number}") for number in range(16)]
    assert len({pick(router, tokens(number, 640)) for number, router in enumerate(routers)}) >= 5


@pytest.mark.parametrize("policy", [*CACHE_AWARE, "least_load"])
@pytest.mark.parametrize("count", [2, 3, 8])
def test_replicas_that_have_heard_from_each_other_pick_different_ones(policy, count):
    routers = acquainted(policy, count, Clock())
    for turn in range(5):
        assert len({pick(router, tokens(8 * turn + number, 640)) for number, router in enumerate(routers)}) == count


def test_a_replica_that_is_left_alone_uses_every_worker_again():
    router, _ = acquainted("least_load", 2, clock := Clock())
    assert len({pick(router) for _ in range(100)}) == 4
    clock.now = 10
    assert len({pick(router) for _ in range(100)}) == 8
