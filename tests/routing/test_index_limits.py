"""What a router's index keeps of routes that were not served, and how it stays within its bounds."""

import inspect

import pytest

from radixlib import EventIndex, PrefixIndex
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.support.routing.fleets import CACHE_AWARE, Clock, fleet, matches, pick, send, tokens, warm

SHARED = tokens(1, 256)


@pytest.mark.parametrize("length", [900, 1000, 50_000])
@pytest.mark.parametrize("ending", ["cancel", "fail", "busy"])
def test_a_prompt_that_is_not_served_pushes_nothing_out(length, ending):
    router = fleet(urls="a", capacity=1000)
    warm(router, "a", SHARED)
    getattr(router.route(tokens(2, length)), ending)()
    assert (matches(router, SHARED), router.stats().index_size) == ({"a": 256}, 256)


def test_a_prompt_takes_its_room_at_the_first_token():
    router = fleet(urls="a", capacity=1024)
    warm(router, "a", SHARED)
    with router.route(tokens(2, 896)) as route:
        assert matches(router, SHARED) == {"a": 256}
        route.first_token()
        assert matches(router, SHARED) == {"a": 128}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_failed_routes_that_were_open_together_leave_nothing(order):
    router = fleet(urls="a", circuit_breaker=None)
    warm(router, "a", SHARED[:64])
    routes = [router.route(prompt) for prompt in (SHARED + tokens(2, 64), SHARED, SHARED + tokens(3, 64))]
    for number in order:
        assert matches(router, SHARED) == {"a": 256}
        routes[number].fail()
    assert (matches(router, SHARED), router.stats().index_size) == ({"a": 64}, 64)


@pytest.mark.parametrize("event", [BlockRemoved([1]), AllBlocksCleared()])
def test_cancelling_a_route_does_not_revive_what_the_engine_evicted(event):
    router = fleet(urls="a")
    warm(router, "a", SHARED + tokens(2, 64))
    router.apply_events("a", [BlockStored([1], None, SHARED, 256), event])
    route = router.route(SHARED)
    assert matches(router, SHARED) == {"a": 256}
    route.cancel()
    assert matches(router, SHARED) == {}
    router.check()


def test_short_prompts_fill_an_index_by_their_nodes_long_before_their_characters():
    index = PrefixIndex(max_size=2**23)
    for number in range(100_000):
        index.insert(f"Review #{number}", "a")
    assert index.size < 2**17 and 50_000 < index.node_count < 85_000
    assert (index.match("Review #99999"), index.match("Review #10000")) == ({"a": 13}, {"a": 8})
    index.check()


def test_a_large_worker_is_forgotten_at_once_and_freed_a_little_at_a_time():
    router = fleet("cache_aware", "ab")
    for number in range(3000):
        warm(router, "a", [number, 1])
    warm(router, "b", [2999])
    router.remove_worker("a")
    router.add_worker("c")  # in the same slot
    assert router.stats().index_size > 3000
    assert matches(router, [2999, 1]) == {"b": 1}
    send(router, "c", [2998, 1]).cancel()
    assert matches(router, [2998, 1]) == {}
    for _ in range(20):
        warm(router, "c", [2997])
    assert (matches(router, [2997, 1]), router.stats().index_size) == ({"c": 1}, 2)
    router.check()


def test_a_large_workers_blocks_match_nothing_while_they_wait_to_be_freed():
    index = EventIndex()
    index.apply("a", [BlockStored([number], None, [number, 1], 2) for number in range(3000)])
    index.remove_worker("a")
    index.apply("b", [BlockStored([7], None, [2999], 1)])
    assert (index.match([2999, 1]), index.match([2998, 1])) == ({"b": 1}, {})
    assert index.stats()["nodes"] == 1
    index.check()


@pytest.mark.parametrize("policy", CACHE_AWARE)
def test_lower_tiers_earn_a_share_of_the_credit(policy):
    router, hashes = fleet(policy), [1, 2, 3, 4]
    for url, tier in ("b", "cpu"), ("c", "disk"):
        router.apply_events(url, [BlockStored(hashes, None, SHARED, 64, tier=tier)])
    assert (matches(router, SHARED), pick(router, SHARED)) == ({"b": 192, "c": 64}, "b")
    router.apply_events("c", [BlockStored(hashes[:1]), BlockStored(hashes[1:2], tier="cpu")])
    assert matches(router, SHARED)["c"] == 64 + 48 + 32


def test_sticky_keys_expire_on_time_though_they_are_freed_a_few_at_a_time():
    clock = Clock()
    router = fleet({"name": "manual", "assignment_mode": "min_load", "max_idle_secs": 10}, "ab", clock=clock)
    for key in range(200):
        warm(router, "a", (), routing_key=str(key))
    clock.now = 11
    with send(router, "a"):
        assert {pick(router, routing_key=str(key)) for key in range(199, 190, -1)} == {"b"}
    assert pick(router, routing_key="199") == "b"


def test_a_new_sticky_key_can_be_placed_by_the_fallback():
    router = fleet({"name": "manual", "assignment_mode": "delegate", "fallback": "cache_aware"})
    for number, url in enumerate("abccba"):
        warm(router, url, tokens(number, 100))
        assert pick(router, tokens(number, 120), routing_key=str(number)) == url
    assert pick(router, tokens(0, 120), routing_key="2") == "c"


def test_the_public_indexes_describe_themselves():
    index = PrefixIndex(100, 4)
    index.insert("abc", "a")
    assert repr(index) == "<PrefixIndex size=3 max_size=100 block_size=4 workers=1>"
    assert repr(EventIndex()) == "<EventIndex workers=0>"
    assert str(inspect.signature(PrefixIndex)) == "(max_size=67108864, block_size=1)"
    assert str(inspect.signature(EventIndex)) == "(*, count_copies=None)"
