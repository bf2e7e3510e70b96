"""What a router makes of its workers' KV events."""

import pytest

from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.support.routing.fleets import CACHE_AWARE, fleet, matches, pick, send, tokens, warm

PROMPT = tokens(1, 256)
OTHER = tokens(2, 64)


def stored(namespace=None):
    return BlockStored([1, 2, 3, 4], None, PROMPT, 64, namespace=namespace)


@pytest.fixture(params=CACHE_AWARE)
def router(request):
    return fleet(request.param, ["a", "b@0", "b@1"])


def test_a_request_follows_what_a_rank_announced(router):
    router.apply_events("b@1", [stored()])
    assert matches(router, PROMPT) == {"b@1": 256}
    with router.route(PROMPT) as route:
        assert (route.worker.url, route.worker.pending_tokens) == ("b@1", 0)


def test_a_removal_overrules_the_routers_own_memory(router):
    warm(router, "a", PROMPT)
    warm(router, "b@0", PROMPT[:192])
    router.apply_events("a", [stored(), BlockRemoved([2])])
    assert matches(router, PROMPT) == {"a": 64, "b@0": 192}
    assert pick(router, PROMPT) == "b@0"


def test_a_route_counts_until_the_engine_has_had_its_say(router):
    router.apply_events("a", [BlockStored([9], None, OTHER, 64)])
    route = send(router, "a", PROMPT)
    router.apply_events("a", [BlockRemoved([9])])
    assert matches(router, PROMPT) == {"a": 256}
    route.release()
    router.apply_events("a", [BlockStored([9], None, OTHER, 64)])
    assert matches(router, PROMPT) == {"a": 256}
    router.apply_events("a", [BlockRemoved([9])])
    assert matches(router, PROMPT) == {}


@pytest.mark.parametrize("block_size", [1, 16, 64])
def test_the_routers_memory_counts_while_a_worker_stores_below_a_prefix_that_was_never_announced(router, block_size):
    warm(router, "a", PROMPT)
    warm(router, "b@0", PROMPT)
    router.apply_events("b@0", [BlockRemoved([9])])
    router.apply_events("a", [BlockRemoved([9]), BlockStored(range(192 // block_size), 999, PROMPT[64:], block_size)])
    assert matches(router, PROMPT) == {"a": 256}
    router.apply_events("a", [BlockRemoved([777])])
    assert (matches(router, PROMPT), pick(router, PROMPT)) == ({"a": 256}, "a")


def test_events_overrule_the_routers_memory_again_once_orphans_are_rare(router):
    warm(router, "a", PROMPT)
    router.apply_events("a", [BlockStored([2], 1, range(2**16), 2**16)] * 1000)
    seen = []
    for _ in range(64):
        router.apply_events("a", [BlockStored([3], None, range(2**16), 2**16), BlockRemoved([3])])
        seen.append(bool(matches(router, PROMPT)))
    assert seen[0] and not seen[-1]


def test_orphans_in_a_lower_tier_say_nothing_of_the_gpu(router):
    warm(router, "a", PROMPT)
    router.apply_events("a", [stored(), BlockRemoved([2]), BlockStored([8], 7, OTHER, 64, tier="cpu")])
    assert matches(router, PROMPT) == {"a": 64}


@pytest.mark.parametrize("namespace", ["tenant", (None, "salt"), ("adapter", None)])
def test_a_namespace_keeps_to_the_routers_memory_until_the_engines_announce_one(router, namespace):
    warm(router, "a", PROMPT, namespace=namespace)
    router.apply_events("a", [stored(), BlockRemoved([4])])
    assert (matches(router, PROMPT, namespace=namespace), matches(router, PROMPT)) == ({"a": 256}, {"a": 192})
    router.apply_events("a", [BlockStored([11, 12], None, PROMPT[:128], 64, namespace=namespace)])
    assert matches(router, PROMPT, namespace=namespace) == {"a": 128}


def test_text_keeps_to_the_approximate_index(router):
    warm(router, "a", "word" * 256)
    router.apply_events("a", [stored(), BlockRemoved([1])])
    assert matches(router, "word" * 256) == {"a": 256}


def test_a_clear_forgets_everything_of_that_worker_alone(router):
    for url in ("a", "b@0"):
        warm(router, url, "word" * 256)
        router.apply_events(url, [stored()])
    router.apply_events("a", [AllBlocksCleared()])
    assert matches(router, PROMPT) == matches(router, "word" * 256) == {"b@0": 256}
    router.check()


def test_a_salt_isolates_announced_blocks(router):
    router.apply_events("a", [stored((None, "salt A"))])
    assert matches(router, PROMPT, namespace=(None, "salt A")) == {"a": 256}
    assert matches(router, PROMPT, namespace=(None, "salt B")) == matches(router, PROMPT) == {}


def test_announcements_outlive_a_change_of_policy_but_not_their_worker(router):
    router.apply_events("a", [stored()])
    router.policies.set_policy("random")
    pick(router)
    router.policies.set_policy("least_delay")
    assert matches(router, PROMPT) == {"a": 256}
    router.remove_worker("a")
    router.add_worker("c")
    assert matches(router, PROMPT) == {}


@pytest.mark.parametrize(("count_event_copies", "expected"), [(False, {}), (True, {"a": 256})])
def test_copies_of_a_block_are_counted_on_request(count_event_copies, expected):
    router = fleet(count_event_copies=count_event_copies)
    router.apply_events("a", [stored(), stored(), BlockRemoved([1])])
    assert matches(router, PROMPT) == expected


def test_an_ineligible_holder_is_passed_over(router):
    router.apply_events("a", [stored()])
    assert pick(router, PROMPT, exclude=["a"]) != "a"


def test_a_batch_with_something_else_in_it_changes_nothing(router):
    with pytest.raises(TypeError):
        router.apply_events("a", [stored(), "removed"])
    assert matches(router, PROMPT) == {}
