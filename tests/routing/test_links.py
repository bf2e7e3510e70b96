"""With tagged KV events, the router knows what the engines hold of a text."""

import itertools
import random

import pytest

from radixlib import RouteQueue, Router
from radixlib._core.memory import fail_allocation
from radixlib.events import AllBlocksCleared, BlockRemoved, BlockStored, EventsMissed
from tests.support.routing.chats import Chats, Engine, prediction_error, tokenize

MOST_ERROR = 0.015
TEXT = "".join(f"{number:03} " for number in range(640))  # 640 tokens, in ten blocks of text


def following(engines, policy=None, **options):
    ticks = itertools.count()
    router = Router(policy, clock=lambda: next(ticks) / 20, **options)
    for url, engine in engines.items():
        router.add_worker(url, capacity=max(engine.capacity, engine.host_capacity))
        router.apply_events(url, [EventsMissed()])
    return router


def error_of(chats=(), engine=(), policy=None, workers="a", **proxy):
    engines = {url: Engine(**dict(engine)) for url in workers}
    router = following(engines, policy)
    error = prediction_error(router, engines, Chats(open_chats=60 * len(workers), **dict(chats)).turns(400), **proxy)
    router.check()
    return error


def serve(router, engine, prompt, answer="Yes indeed. ", **options):
    with router.route(prompt, **options) as route:
        *_, early, late = engine.answer(prompt, answer, route.session_id, options.get("namespace"))
        router.apply_events("a", early)
        route.first_token()
        router.apply_events("a", late)
    return [event for event in early + late if isinstance(event, BlockStored)]


def matched(router, prompt=TEXT, **options):
    return router.explain(prompt, **options)[0].matched


def eviction_of(stored, first=0):
    return [BlockRemoved([name for event in stored for name in event.block_hashes][first:])]


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def router(engine):
    return following({"a": engine})


CASES = {
    "streams with no counts": {},
    "whole answers": {"streamed": False, "counts": True},
    "whole answers with no counts": {"streamed": False},
    "images": {"chats": {"has_images": True}},
    "a hybrid model": {"engine": {"is_hybrid": True}},
    "blocks of one token": {"engine": {"block_size": 1}},
    "blocks longer than the text's": {"engine": {"block_size": 256}},
    "a host tier": {"engine": {"capacity": 12_000, "host_capacity": 24_000}},
    "LRU": {"engine": {"eviction": "lru"}},
    "an adapter and a salt": {"namespace": ("sql", "salt")},
    "an exact index": {"policy": "cache_aware"},
    "three workers": {"policy": "kv_cost", "workers": "abc", "engine": {"capacity": 8000}},
}


@pytest.mark.parametrize("case", CASES)
def test_the_prediction_is_the_engines_hit(case):
    assert error_of(**CASES[case]) < MOST_ERROR


@pytest.mark.parametrize("lag", [0, 1, 2])
@pytest.mark.parametrize("own_ids", [False, True])
@pytest.mark.parametrize("has_reasoning", [False, True])
@pytest.mark.parametrize("stores_at_once", [False, True])
def test_long_answers_count_only_where_the_next_turn_hits_them(stores_at_once, has_reasoning, own_ids, lag):
    chats = {"answer_words": 600, "has_reasoning": has_reasoning}
    assert error_of(chats, {"stores_at_once": stores_at_once}, own_ids=own_ids, lag=lag) < 2 * MOST_ERROR


def test_where_the_tags_do_not_come_back_the_index_serves_as_without_events():
    engines, turns = {"a": Engine(repeats_tags=False)}, list(Chats().turns(200))
    with_events = prediction_error(following(engines), engines, turns, counts=True)
    alone = Router()
    alone.add_worker("a", capacity=engines["a"].capacity)
    alone.apply_events = lambda url, events: None
    assert with_events == prediction_error(alone, {"a": Engine()}, turns, counts=True) > 3 * MOST_ERROR


def error_after_a_late_start(counts, repeats_tags=True):
    """The router then never hears of the system prompt's blocks, which stay cached."""
    engines, turns = {"a": Engine(repeats_tags=repeats_tags)}, list(Chats(open_chats=60).turns(500))
    prediction_error(following(engines), engines, turns[:100])
    return prediction_error(following(engines), engines, turns[100:], counts=counts)


def test_a_router_that_starts_late_knows_as_much():
    assert error_after_a_late_start(counts=True) < MOST_ERROR


def test_without_any_count_it_must_guess_the_system_prompts_tokens_and_still_gains():
    assert error_after_a_late_start(counts=False) < error_after_a_late_start(counts=False, repeats_tags=False)


def test_a_text_is_gone_as_far_as_its_blocks_are(router, engine):
    stored = serve(router, engine, TEXT)
    assert matched(router) == 640
    router.apply_events("a", eviction_of(stored, 20))
    assert matched(router) == 320
    router.apply_events("a", eviction_of(stored))
    assert (matched(router), router.worker_stats()[0].linked_routes) == (0, 1)


def test_a_text_outlives_the_routers_own_guess_of_its_eviction(router, engine):
    router.set_capacity("a", 1000)
    for prefix in "", "other ", "another ":
        serve(router, engine, prefix + TEXT)
    assert matched(router) == 640


def test_namespaces_stay_apart(router, engine):
    serve(router, engine, TEXT, namespace=(None, "salt"))
    assert (matched(router, namespace=(None, "salt")), matched(router, namespace=(None, "other"))) == (640, 0)


def test_events_erase_only_what_they_speak_for(router, engine):
    router.route("untagged " + TEXT).release()
    router.apply_events("a", eviction_of(serve(router, engine, TEXT)))
    assert (matched(router), matched(router, "untagged " + TEXT)) == (0, 640)
    router.apply_events("a", [EventsMissed()])
    assert (matched(router), matched(router, "untagged " + TEXT)) == (640, 640)
    router.apply_events("a", [AllBlocksCleared()])
    assert (matched(router), matched(router, "untagged " + TEXT)) == (0, 0)


def test_a_prompt_that_stores_nothing_leaves_its_links_in_charge(router, engine):
    stored = serve(router, engine, TEXT)
    assert not serve(router, engine, TEXT)
    router.apply_events("a", eviction_of(stored))
    assert matched(router) == 0


def test_a_route_that_was_never_sent_revives_nothing(router, engine):
    router.apply_events("a", eviction_of(serve(router, engine, TEXT)))
    router.route(TEXT).cancel()
    assert matched(router) == 0


def test_blocks_that_a_request_with_the_same_text_stored_are_skipped(router):
    """Two prompts in one batch of SGLang's: each chunk is announced by whichever gets there first."""
    with router.route(TEXT) as route:
        for first, end, tag in (0, 5, route.session_id), (5, 20, "other"), (20, 40, route.session_id):
            tokens = tokenize(TEXT)[16 * first : 16 * end]
            router.apply_events(
                "a", [BlockStored(range(first + 1, end + 1), first or None, tokens, 16, session_id=tag)]
            )
        route.first_token()
    router.apply_events("a", [BlockRemoved(range(13, 41))])
    assert matched(router) == 192


def test_a_further_sample_is_not_taken_for_the_prompt(router, engine):
    with router.route(TEXT, streamed=False) as route:
        for answer in "one " * 100, "two " * 200:
            *_, early, late = engine.answer(TEXT, answer, route.session_id)
            router.apply_events("a", early + late)
    assert matched(router) == 640


def test_a_clients_own_id_is_the_tag_and_two_requests_at_once_with_it_are_not_linked(router, engine):
    routes = [router.route(prefix + TEXT, session_id="mine") for prefix in ("", "other ")]
    assert [route.session_id for route in routes] == ["mine", "mine"]
    stored = engine.answer("other " + TEXT, "", "mine")[3]
    router.apply_events("a", stored)
    for route in routes:
        route.release()
    assert router.worker_stats()[0].linked_routes == 0
    serve(router, engine, TEXT, session_id="mine")
    assert router.worker_stats()[0].linked_routes == 1


def test_only_a_long_enough_text_on_a_followed_worker_gets_a_tag(router):
    router.add_worker("b")
    assert router.route(TEXT, worker="b").session_id is None
    assert [router.route(prompt, worker="a").session_id for prompt in ("short", [*range(999)])] == [None, None]
    twins = [following({"a": Engine()}, seed=1) for _ in range(2)]
    assert len({twin.route(TEXT).session_id for twin in twins for _ in range(100)} - {None}) == 200


def test_the_queue_passes_a_session_id_on(router):
    queue = RouteQueue(router)
    queue.put(TEXT, session_id="mine")
    assert queue.poll()[0].route.session_id == "mine"
    for refuse in router.route, queue.put:
        with pytest.raises(TypeError, match="session_id must be a str or None, not 7"):
            refuse(TEXT, session_id=7)


def test_a_worker_in_anothers_place_has_nothing_of_it(router, engine):
    route = router.route("open " + TEXT, session_id="mine")
    serve(router, engine, TEXT)
    router.add_worker("b")
    router.remove_worker("a")
    router.add_worker("a")
    route.release()
    router.apply_events("a", [EventsMissed()])
    assert [candidate.matched for candidate in router.explain(TEXT)] == [0, 0]
    serve(router, Engine(), TEXT, session_id="mine", worker="a")
    assert router.worker_stats()[1].linked_routes == 1


@pytest.mark.parametrize("own_ids", [False, True])
@pytest.mark.parametrize("events_first", [False, True])
def test_each_replica_links_the_others_routes(events_first, own_ids):
    engine, rng, error, total = Engine(), random.Random(0), 0, 0
    replicas = [following({"a": engine}, replica=name) for name in "xy"]
    for name, prompt, answer in Chats(open_chats=60).turns(400):
        rng.shuffle(replicas)
        own, peer = replicas
        route = own.route(prompt, session_id=str(name) if own_ids else None)
        if not events_first:
            peer.apply_updates(own.take_updates())
        tokens, hit, _, early, late = engine.answer(prompt, answer, route.session_id)
        for replica in replicas:
            replica.apply_events("a", early + late)
        route.release(hit, prompt_tokens=tokens)
        peer.apply_updates(own.take_updates())
        error, total = error + abs(route.matched_tokens - hit), total + tokens
    assert error / total < MOST_ERROR
    assert [replica.worker_stats()[0].linked_routes for replica in replicas] == [400, 400]


def test_characters_for_a_token_are_learnt_from_the_engines_counts():
    router = Router()
    router.add_worker("a", capacity=10_000)
    texts = [f"{number:02}" + "1, " * 666 for number in range(80)]
    for text in texts:
        router.route(text).release(500, prompt_tokens=1000)
    (stats,) = router.worker_stats()
    assert (stats.cached_tokens, stats.reported_input_tokens, stats.mispredicted_tokens) == (40_000, 80_000, 40_000)
    assert router.route("x" * 2000).num_tokens == pytest.approx(1000, rel=0.03)
    assert [matched(router, text) > 500 for text in (texts[-15], texts[-5])] == [False, True]  # ten fill the cache
    assert router.chars_per_token == 4
    router.check()


def test_one_odd_prompt_teaches_little():
    router = Router()
    router.add_worker("a")
    router.route(" " * 10**7).release(prompt_tokens=9)
    assert router.route("x" * 4000).num_tokens > 900


def test_an_engine_that_reports_hits_leaves_out_a_count_of_none():
    router = Router()
    router.add_worker("a")
    for cached in None, 40, None:
        router.route([*range(100)]).release(cached, prompt_tokens=100)
    assert router.worker_stats()[0].reported_input_tokens == 200


def test_a_lack_of_memory_at_any_point_leaves_the_router_whole():
    turns = list(Chats(open_chats=3).turns(12))
    for point in itertools.count():
        engine = Engine(capacity=4000)
        router, routes = following({"a": engine}), []
        script = [(prompt, engine.answer(prompt, answer, str(n))[3:]) for n, (_, prompt, answer) in enumerate(turns)]
        fail_allocation(point)
        try:
            for number, (prompt, events) in enumerate(script):
                routes.append(router.route(prompt, session_id=str(number)))
                router.apply_events("a", [*events[0], *events[1]])
                routes[-1].release()
        except MemoryError:
            pass
        has_failed = fail_allocation(-1) < 0
        router.check()
        if not has_failed:
            break
    assert point > 20
