"""What a snapshot restores, and that a stale or repeated one does no harm."""

import random

import pytest

from radixlib.events import BlockRemoved
from tests.support.routing.fleets import CACHE_AWARE, Clock, fleet, in_blocks, matches, pick, send, tokens, warm


def held(router, names):
    return [name for name in names if matches(router, tokens(name, 640))]


def test_it_has_prompts_and_names_but_no_load():
    one, two = fleet(), fleet()
    warm(one, "a", tokens(1, 640))
    one.remember("resp_1", "c")
    with one.route(tokens(2, 640), worker="b"):
        two.apply_updates(one.snapshot())
    assert [matches(two, tokens(name, 640)) for name in (1, 2)] == [{"a": 640}, {"b": 640}]
    assert (two.stats().load, two.stats().routes, two.recall("resp_1")) == (0, 0, "c")


def test_sticky_keys_are_restored_with_the_time_that_they_have_left():
    clocks = Clock(), Clock()
    one, two = (fleet({"name": "manual", "assignment_mode": "min_load", "max_idle_secs": 10}, clock=c) for c in clocks)
    for clocks[0].now, key in (0, "old"), (8, "new"):
        warm(one, "a", (), routing_key=key)
    two.apply_updates(one.snapshot())
    clocks[1].now = 3
    with send(two, "a"):
        assert pick(two, routing_key="new") == "a"
        assert pick(two, routing_key="old") != "a"


@pytest.mark.parametrize("name", CACHE_AWARE)
@pytest.mark.parametrize(("block_size", "capacity", "rounded"), [(64, 3000, dict), (1, None, in_blocks)])
@pytest.mark.parametrize("seed", range(3))
def test_a_restored_router_matches_as_the_old_one_did(name, block_size, capacity, rounded, seed):
    rng, clock, policy = random.Random(seed), Clock(), {"name": name, "block_size": block_size}
    old, new, newer = (fleet(policy, capacity=capacity, clock=clock, replica=name) for name in "123")
    prompts = [[]]
    for clock.now in range(100):
        prompts.append(rng.choice(prompts)[: rng.randrange(900)] + tokens(clock.now, rng.randrange(64, 400)))
        warm(old, rng.choice("abc"), prompts[-1], namespace=rng.choice([None, "tenant"]))
    for source, target in (old, new), (old, new), (new, newer):
        target.apply_updates(source.snapshot())
        target.check()
    for request in ({"prompt": prompt, "namespace": space} for prompt in prompts for space in (None, "tenant")):
        assert rounded(matches(old, **request)) == matches(new, **request) == matches(newer, **request)


@pytest.mark.parametrize("bound", [{"capacity": 1280}, {"policy": {"name": "cache_aware", "max_tree_size": 3840}}])
def test_what_was_oldest_is_trimmed_first(bound):
    old, new = fleet(clock=(clock := Clock()), **bound), fleet(**bound)
    for clock.now, url in enumerate("abcabc"):
        warm(old, url, tokens(clock.now, 640))
    new.apply_updates(old.snapshot())
    for name, url in enumerate("abc", 6):
        warm(new, url, tokens(name, 640))
    assert held(new, range(9)) == [3, 4, 5, 6, 7, 8]


def test_a_stale_one_pushes_nothing_out():
    router = fleet(capacity=1920, replica="one")
    for name in range(5):
        warm(router, "a", tokens(name, 640))
        if name == 2:
            stale = router.snapshot()
    router.apply_updates(stale)
    assert held(router, range(5)) == [2, 3, 4]


def test_the_newest_are_kept_where_the_snapshot_or_the_worker_has_less_room():
    old, small, roomy = fleet(), fleet(capacity=1280), fleet()
    for name in range(20):
        warm(old, "a", tokens(name, 640))
    small.apply_updates(old.snapshot())
    roomy.apply_updates(short := old.snapshot(1100))
    assert len(short) <= 1100
    assert (held(small, range(20)), held(roomy, range(20))) == ([18, 19], list(range(12, 20)))


def test_cancelling_an_open_route_leaves_what_was_restored_below_it():
    old, new = fleet(), fleet(replica="new")
    warm(old, "a", tokens(1, 640))
    route = send(new, "a", tokens(1, 320))
    new.apply_updates(old.snapshot())
    route.cancel()
    new.check()
    assert matches(new, tokens(1, 640)) == {"a": 640}


def test_a_restarted_workers_prompts_are_left_out():
    old, new = fleet(), fleet()
    for name in range(1000):
        warm(old, "a", tokens(name, 8))
    warm(old, "b", tokens(1, 8))
    old.reset_worker("a")
    new.apply_updates(old.snapshot())
    assert new.stats().index_size == 8


@pytest.mark.parametrize("forget", ["reset_worker", "add_worker", "remove_worker"])
def test_what_was_restored_is_forgotten_with_its_worker(forget):
    old, new = fleet(), fleet()
    warm(old, "a", tokens(1, 640))
    for _ in range(2):
        new.apply_updates(old.snapshot())
        assert held(new, [1]) == [1]
        getattr(new, forget)("a")
        assert (held(new, [1]), new.stats().index_size, len(new.snapshot())) == ([], 0, len(fleet().snapshot()))
        if forget == "remove_worker":
            new.add_worker("a")
    warm(new, "a", tokens(2, 640))
    assert held(new, [1, 2]) == [2]


@pytest.mark.parametrize("seed", range(10))
def test_the_index_stays_sound_whenever_a_snapshot_comes(seed):
    rng, clock, name = random.Random(seed), Clock(), "one" if seed % 2 else None
    router = fleet(
        {"name": "least_delay", "block_size": 2, "max_tree_size": 60}, capacity=30, clock=clock, replica=name
    )
    routes, snapshots = [router.route([])], [b""]
    steps = [
        *[lambda: routes.append(send(router, rng.choice("abc"), rng.choices([1, 2], k=rng.randrange(16))))] * 4,
        *[lambda: getattr(rng.choice(routes[-6:]), rng.choice(["first_token", "release", "cancel"]))()] * 4,
        lambda: snapshots.append(router.snapshot()),
        lambda: router.apply_updates(rng.choice(snapshots)),
        lambda: rng.choice([router.reset_worker, router.add_worker])(rng.choice("abc")),
        lambda: router.apply_events(rng.choice("abc"), [BlockRemoved([1])]),
    ]
    for clock.now in range(600):
        rng.choice(steps)()
        router.check()
    for url in "abc":
        router.reset_worker(url)
    assert router.stats().index_size == 0
