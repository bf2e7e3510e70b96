"""What one router's updates do to another."""

import os
import random

import pytest

from radixlib import Router
from tests.support.routing.fleets import (
    CACHE_AWARE,
    POLICIES,
    Clock,
    fleet,
    in_blocks,
    loads,
    matches,
    pick,
    split_fleet,
    tokens,
    warm,
)


def pair(policy=None, **options):
    clock = options.pop("clock", None) or Clock()
    return [fleet(policy, replica=name, clock=clock, **options) for name in ("one", "two")]


def tell(sender, *receivers):
    updates = sender.take_updates()
    for receiver in receivers:
        receiver.apply_updates(updates)
        receiver.check()
    return updates


def test_only_a_named_router_records():
    plain, named = fleet(), fleet(replica="one")
    assert (plain.replica, named.replica, named.take_updates()) == (None, "one", b"")
    for router in (plain, named):
        warm(router, "a", tokens(1, 640))
    assert plain.take_updates() == b""
    tell(named, listener := fleet())
    assert matches(listener, tokens(1, 640)) == {"a": 640}
    assert named.take_updates() == b""


@pytest.mark.parametrize("policy", POLICIES)
def test_a_peers_route_is_load_under_every_policy(policy):
    one, two = pair(policy)
    route = one.route(tokens(1, 640), worker="b")
    tell(one, two)
    assert (loads(two), two.stats().pending_tokens) == ({"a": 0, "b": 1, "c": 0}, 640)
    route.first_token()
    tell(one, two)
    assert (two.stats().load, two.stats().pending_tokens) == (1, 0)
    route.release()
    tell(one, two)
    assert two.stats().load == 0


@pytest.mark.parametrize("policy", CACHE_AWARE)
@pytest.mark.parametrize("prompt", [tokens(1, 1280), "é" * 2560, "語" * 2560, "🙂" * 2560], ids=range(4))
@pytest.mark.parametrize("request_", [{}, {"namespace": ("tenant", 7)}, {"model": "m"}, {"adapter": "sql"}], ids=str)
def test_a_peers_prompt_matches_as_at_home(policy, prompt, request_):
    one, two = pair(policy)
    warm(one, "b", prompt, **request_)
    tell(one, two)
    for length in (256, 700, len(prompt)):
        assert matches(two, prompt[:length], **request_) == in_blocks(matches(one, prompt[:length], **request_)) != {}
    assert matches(two, prompt, namespace="another") == {}
    assert pick(two, prompt, **request_) == "b"


@pytest.mark.parametrize("conversation", ["Hello, who are you? " * 50, tokens(1, 250)], ids=["text", "tokens"])
@pytest.mark.parametrize("order", ["0101", "0011", "0110", "0001"])
def test_a_conversation_that_starts_with_less_than_a_block_stays_on_its_worker(conversation, order):
    routers, step = pair(), len(conversation) // 50
    warm(routers[0], "c", conversation[: 2 * step])
    for who, length in zip(order, (2, 5, 20, 50), strict=True):
        tell(routers[0], routers[1])
        tell(routers[1], routers[0])
        assert pick(routers[int(who)], conversation[: length * step]) == "c"
    assert matches(routers[int(order[-1])], conversation)["c"] == 192


def test_an_exact_index_stays_exact_until_it_hears_of_blocks_and_then_keeps_its_prompts_and_routes():
    one, two = pair("cache_aware", capacity=1472)
    for name in 1, 2:
        warm(one, "a", tokens(name, 700))
    answered, withdrawn = (one.route(tokens(name, 640), worker="b") for name in (3, 4))
    assert matches(one, tokens(1, 700)) == {"a": 700}
    warm(two, "c", tokens(5, 640))
    tell(two, one)
    assert [matches(one, tokens(name, 700)) for name in (1, 2, 3, 5)] == [{"a": 640}] * 2 + [{"b": 640}, {"c": 640}]
    answered.release()
    withdrawn.cancel()
    warm(one, "a", tokens(6, 832))
    assert [matches(one, tokens(name, 700)) for name in (1, 2, 3)] == [{}, {"a": 640}, {"b": 640}]
    assert one.stats().load == 0
    one.check()


def test_a_router_without_a_name_keeps_what_it_knew_when_it_first_hears_from_a_replica():
    listener, replica = fleet(), fleet(replica="one")
    warm(listener, "a", tokens(1, 640))
    warm(replica, "b", tokens(1, 64) + tokens(2, 576))
    tell(replica, listener)
    assert matches(listener, tokens(1, 640)) == {"a": 640}
    assert matches(listener, tokens(1, 64) + tokens(2, 576)) == {"b": 640}
    assert pick(listener, tokens(1, 704)) == "a"
    assert matches(listener, tokens(1, 704)) == {"a": 704, "b": 64}
    listener.check()


def test_a_peers_routes_reach_neither_the_breaker_nor_the_traffic_counts():
    one, two = pair()
    for number in range(50):
        one.route(tokens(number, 640), worker="a").fail()
    tell(one, two)
    stats = two.stats()
    assert (one.stats().open_circuits, stats.open_circuits, stats.available_workers) == (1, 0, 3)
    assert (stats.routes, stats.failures, stats.input_tokens, stats.index_size) == (0, 0, 0, 0)
    assert [row.routes for row in two.worker_stats()] == [0, 0, 0]


def test_a_peer_may_use_a_worker_that_is_unhealthy_here():
    one, two = pair()
    two.set_healthy("a", False)
    with one.route(tokens(1, 640), worker="a"):
        tell(one, two)
    assert loads(two)["a"] == 1


def test_updates_are_not_passed_on_and_its_own_are_ignored():
    one, two = pair()
    with one.route(tokens(1, 640)):
        tell(one, two, one)
        assert (one.stats().load, two.take_updates()) == (1, b"")


def test_unknown_and_removed_workers_are_harmless():
    one, two = fleet(urls="abx", replica="one"), fleet(replica="two")
    routes = [one.route(tokens(1, 640), worker=url) for url in "abx"]
    tell(one, two)
    assert loads(two) == {"a": 1, "b": 1, "c": 0}
    two.remove_worker("a")
    two.add_worker("b")
    for end in ("first_token", "release"):
        for route in routes:
            getattr(route, end)()
        tell(one, two)
    assert (two.stats().load, two.stats().draining_workers) == (0, 0)


def test_both_halves_of_a_split_route_are_shared():
    one, two = (split_fleet(replica=name) for name in ("one", "two"))
    route = one.route(tokens(1, 640))
    for step in (lambda: None, route.first_token, route.release):
        step()
        tell(one, two)
        assert loads(two) == loads(one)


def test_the_load_of_a_silent_replica_expires_and_its_prompts_stay():
    one, two = pair(clock=(clock := Clock()))
    worker = two.worker("a")
    with one.route(tokens(1, 640), worker="a"):
        tell(one, two)
        for clock.now in range(1, 600):
            tell(one, two)
            assert two.stats().load == 1
        clock.now += 10
        assert (worker.load, matches(two, tokens(1, 640))) == (0, {"a": 640})
        tell(one, two)
        assert two.stats().load == 1


def test_a_restarted_replica_is_heard_although_it_counts_from_one_again():
    listener = fleet()
    for life in (1, 2):
        router = fleet(replica="one")
        warm(router, "a", tokens(life, 640))
        tell(router, listener)
        assert matches(listener, tokens(life, 640)) == {"a": 640}


@pytest.mark.parametrize("seed", range(20))
def test_load_comes_right_whatever_is_lost_repeated_late_or_reordered(seed):
    rng, clock = random.Random(seed), Clock()
    make = split_fleet if seed % 4 == 3 else fleet
    one, two = (make(POLICIES[seed % len(POLICIES)], replica=name, clock=clock, capacity=2000) for name in "12")
    routes, under_way = [], []
    for _ in range(300):
        clock.now += rng.random() / 10
        if rng.random() < 0.4 or not routes:
            routes.append(one.route(tokens(rng.randrange(5), rng.randrange(900)), routing_key=str(rng.randrange(9))))
        elif rng.random() < 0.5:
            rng.choice(routes).first_token()
        else:
            getattr(routes.pop(rng.randrange(len(routes))), rng.choice(["release", "cancel", "suspect"]))()
        under_way += [one.take_updates()] * rng.choice([0, 1, 1, 2])
        while under_way and rng.random() < 0.5:
            two.apply_updates(under_way.pop(rng.randrange(len(under_way))))
            two.check()
    clock.now += 1
    routes.append(one.route([]))
    tell(one, two)
    two.apply_updates(b"".join(under_way))
    assert (loads(two), two.stats().pending_tokens) == (loads(one), one.stats().pending_tokens)
    clock.now += 10
    assert (two.stats().load, two.stats().pending_tokens) == (0, 0)


def test_updates_that_nobody_takes_are_bounded_and_the_newest_are_kept():
    one, two = pair({"name": "cache_aware", "block_size": 2})
    still_open = one.route(tokens(0, 64), worker="c")
    for number in range(1, 300):
        warm(one, "a", range(number * 100_000, number * 100_000 + 20_000))
    assert len(tell(one, two)) < 17 << 20
    assert (matches(two, tokens(1, 64)), matches(two, tokens(299, 64))) == ({}, {"a": 64})
    assert loads(two) == loads(one) == {"a": 0, "b": 0, "c": 1}
    still_open.release()


@pytest.mark.parametrize("reader", ["least_delay", "cache_aware"])
def test_prompts_that_were_cut_into_other_blocks_are_ignored_with_one_warning(reader, caplog):
    one, two = fleet({"name": "cache_aware", "block_size": 32}, replica="one"), fleet(reader)
    with one.route(tokens(1, 640), worker="a"), one.route(tokens(2, 640), worker="a"):
        tell(one, two)
    assert (two.stats().load, two.stats().index_size, caplog.text.count("block_size")) == (2, 0, 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_a_replica_of_its_own():
    router, (reading, writing) = fleet(replica="one"), os.pipe()
    if not (child := os.fork()):
        try:
            warm(router, "b", tokens(1, 640))
            os.write(writing, router.take_updates())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        router.apply_updates(pipe.read())
    os.waitpid(child, 0)
    assert matches(router, tokens(1, 640)) == {"b": 640}


def test_sticky_keys_are_shared_and_a_race_for_one_is_settled():
    one, two = pair("manual")
    homes = {key: pick(one, routing_key=key) for key in "klmnopq"}
    tell(one, two)
    assert {key: pick(two, routing_key=key) for key in reversed(homes)} == homes
    assert pick(one, routing_key="raced", exclude=["b", "c"]) != pick(two, routing_key="raced", exclude=["a", "c"])
    crossing = one.take_updates(), two.take_updates()
    two.apply_updates(crossing[0])
    one.apply_updates(crossing[1])
    assert pick(one, routing_key="raced") == pick(two, routing_key="raced")


def test_remembered_names_are_shared():
    one, two = pair()
    one.remember("resp_1", "b")
    one.remember("resp_2", "gone")
    tell(one, two)
    assert [two.recall(name) for name in ("resp_1", "resp_2")] == ["b", None]
    two.remove_worker("b")
    assert two.recall("resp_1") is None


@pytest.mark.parametrize(("name", "error"), [("", ValueError), (7, TypeError), (b"a", TypeError)])
def test_a_replicas_name_is_text(name, error):
    with pytest.raises(error, match="replica"):
        Router(replica=name)
