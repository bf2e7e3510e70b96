"""A route is a lease: however it ends, the load comes back."""

import logging
import sys

import numpy as np
import pytest

from radixlib import NoWorkerError
from tests.support.routing.fleets import (
    CACHE_AWARE,
    POLICIES,
    fleet,
    loads,
    matches,
    pick,
    send,
    split_fleet,
    tokens,
    warm,
)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_way_to_route_takes_a_lease(policy):
    router = fleet(policy, "abcdefgh")
    requests = [
        {"prompt": "text"},
        {"prompt": np.arange(9), "routing_key": "key"},
        {"prompt": [], "model": "any"},
        {"prompt": (1, 2), "namespace": "salt", "exclude": {"a"}},
    ]
    routes = [router.route(**request) for request in requests * 120]
    assert sum(loads(router).values()) == router.stats().load == 480
    for route in routes:
        route.release()
    assert set(loads(router).values()) == {0}
    assert router.stats().pending_tokens == 0


def test_the_first_token_returns_the_prefill_work_and_release_the_rest():
    router = fleet("cache_aware", "a")
    warm(router, "a", tokens(1, 30))
    route, worker = router.route(tokens(1, 100)), router.worker("a")
    assert route.worker is route.decode_worker is worker
    assert (route.num_tokens, route.matched_tokens, worker.load, worker.pending_tokens) == (100, 30, 1, 70)
    for _ in range(2):
        route.first_token(cached_tokens=16)
        assert (worker.load, worker.pending_tokens) == (1, 0)
    for end in (route.release, route.release, route.fail, route.cancel, route.first_token):
        end()
        assert (route.state, worker.load, router.stats().failures) == ("released", 0, 0)


def test_the_first_token_frees_a_prefill_worker_entirely():
    router = split_fleet(prefill="p", decode="d")
    with router.route(tokens(1, 50)) as route:
        assert (route.worker.url, route.decode_worker.url) == ("p", "d")
        assert (loads(router), route.decode_worker.pending_tokens) == ({"p": 1, "d": 1}, 0)
        route.first_token()
        assert (loads(router), router.stats().load) == ({"p": 0, "d": 1}, 1)
    assert loads(router) == {"p": 0, "d": 0}
    router.check()


@pytest.mark.parametrize(("chars_per_token", "expected"), [(4, 26), (2.5, 41)])
def test_text_is_converted_to_tokens_for_load_and_capacity(chars_per_token, expected):
    router = fleet("cache_aware", "a", capacity=20, chars_per_token=chars_per_token)
    with router.route("你" * 101) as route:
        assert route.worker.pending_tokens == expected
    assert matches(router, "你" * 101) == {"a": 20}
    assert router.stats().index_size == 20 * chars_per_token


def test_an_error_during_clean_up_still_releases():
    router = fleet()
    with pytest.raises(OSError, match="closing"), router.route("hi") as route:
        try:
            raise KeyboardInterrupt
        finally:
            raise OSError("closing the stream")
    assert (route.state, router.stats().load) == ("abandoned", 0)


def test_a_dropped_route_releases_itself():
    router = fleet(urls="a")
    worker = router.route("hi").worker
    assert (worker.load, worker.pending_tokens) == (0, 0)


@pytest.mark.parametrize("policy", CACHE_AWARE)
@pytest.mark.parametrize("ending", ["fail", "cancel"])
def test_an_unserved_route_takes_back_only_what_it_added(policy, ending):
    router = fleet(policy)
    warm(router, "a", tokens(1, 128))
    getattr(send(router, "a", tokens(1, 512)), ending)()
    assert matches(router, tokens(1, 512)) == {"a": 128}
    assert router.stats().failures == (ending == "fail")


def test_failing_after_the_first_token_keeps_the_index():
    router = fleet()
    route = send(router, "a", tokens(1, 512))
    route.first_token()
    route.fail()
    assert matches(router, tokens(1, 512)) == {"a": 512}


@pytest.mark.parametrize(
    ("request_", "error", "named"),
    [
        ({"prompt": None}, TypeError, "prompt"),
        ({"prompt": b"bytes"}, TypeError, "prompt"),
        ({"prompt": [1, -1]}, ValueError, r"prompt\[1\]"),
        ({"prompt": [2**32]}, ValueError, r"prompt\[0\]"),
        ({"prompt": np.ones(3)}, TypeError, "float64"),
        ({"prompt": range(2**26 + 1)}, ValueError, "limit"),
        ({"model": 3}, TypeError, "model"),
        ({"namespace": 1.5}, TypeError, "namespace"),
        ({"routing_key": 7}, TypeError, "routing_key"),
        ({"exclude": "a"}, TypeError, "exclude"),
        ({"exclude": ["a", 1]}, TypeError, "exclude"),
        ({"exclude": list("abc")}, NoWorkerError, "3 excluded"),
    ],
)
def test_a_refused_request_changes_nothing(request_, error, named):
    router, twin = fleet("random"), fleet("random")
    with pytest.raises(error, match=named):
        router.route(**{"prompt": [1], **request_})
    assert router.stats() == twin.stats()
    assert [pick(router) for _ in range(20)] == [pick(twin) for _ in range(20)]


def test_bad_arguments_leave_a_route_open():
    router = fleet()
    route = send(router, "a")
    for call, error in [
        (lambda: route.first_token(-1), ValueError),
        (lambda: route.first_token(0.5), TypeError),
        (lambda: route.fail("b"), ValueError),
        (lambda: route.fail(router.worker("b")), ValueError),
        (lambda: route.fail(3), TypeError),
    ]:
        with pytest.raises(error):
            call()
    assert (route.state, route.worker.load) == ("open", 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_explain_changes_nothing_and_a_seed_fixes_the_choices(policy):
    def picks(explain):
        router, routes = fleet(policy, seed=5), []
        for number in range(40):
            request = {"prompt": tokens(number % 7, 100 + number), "routing_key": str(number % 5)}
            if explain:
                rows = router.explain(**request)
                assert {row.worker.url: row.load for row in rows} == loads(router)
                assert [row.score for row in rows] == sorted(row.score for row in rows)
            routes.append(router.route(**request))
        return [route.worker.url for route in routes], router.stats()

    assert picks(explain=True) == picks(explain=False)


def test_requests_are_logged_at_debug_level_only(caplog):
    router = fleet(urls="a")
    with caplog.at_level(logging.INFO, "radixlib.routing"):
        pick(router, "secret words")
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "radixlib.routing"):
        pick(router, "secret words")
    assert caplog.messages == ["<Route of 3 tokens to 'a', open>, 3 tokens matched"]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_runs_no_python_frame(policy):
    router, frames = fleet(policy, clock=float), []
    pick(router, "warm-up", routing_key="key")
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        with router.route("hello", routing_key="key") as route:
            route.first_token()
    finally:
        sys.setprofile(None)
    assert frames == []
