"""What a router makes of its workers' KV events."""

import pytest

from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored
from tests.routing.fleets import CACHE_AWARE, fleet, matches, pick, send, tokens, warm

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
