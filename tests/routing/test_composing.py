"""Policies in Python that build on the built-in ones."""

import pytest

from radixlib import RadixError, RoutingPolicy
from radixlib.routing.policies import LeastDelay
from radixlib.routing.policy import find_policy
from tests.support.routing.fleets import POLICIES, Clock, fleet, pick, split_fleet, tokens


def extending(name, select):
    """`select` gets the built-in policy's own as its first argument."""

    class Extended(find_policy(name)):
        def select(self, workers, request):
            return select(super().select, workers, request)

    return Extended()


def choices(router, clock, **request):
    routes = []
    for number in range(150):
        clock.now += 0.05
        prompt = tokens(number % 11, 200 + 20 * number)
        routes.append(router.route(prompt, routing_key=str(number % 7) if number % 3 else None, **request))
        routes[max(0, number - 2)].first_token()
        routes[max(0, number - 9)].release()
    router.check()
    return [(route.worker.url, route.decode_worker.url, route.expected_delay) for route in routes]


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("build", [lambda *args, **options: fleet(*args, "pqde", **options), split_fleet])
def test_choosing_among_fewer_is_the_same_as_excluding_the_rest(name, build):
    def without_q(built_in, workers, request):
        return built_in([worker for worker in workers if worker.url != "q"], request)

    ours, theirs = Clock(), Clock()
    extended, plain = build(extending(name, without_q), clock=ours), build(name, clock=theirs)
    assert choices(extended, ours) == choices(plain, theirs, exclude=["q"])
    assert len(extended.explain([])) == 4


@pytest.mark.parametrize("name", POLICIES)
def test_it_may_be_asked_twice_or_not_at_all(name):
    def select(built_in, workers, request):
        if request.routing_key is None:
            return workers[0]
        return built_in([built_in(workers[1:3], request), built_in(workers[3:], request)], request)

    clock = Clock()
    urls = [url for url, _, _ in choices(fleet(extending(name, select), "abcde", clock=clock), clock)]
    assert set(urls[::3]) == {"a"}
    assert "a" not in urls[1::3]


@pytest.mark.parametrize(
    ("offer", "error"),
    [
        (lambda workers: [], ValueError),
        (lambda workers: [*workers, "a"], TypeError),
        (lambda workers: fleet().workers, ValueError),
    ],
)
def test_only_offered_workers_may_be_passed_on(offer, error):
    router = fleet(extending("least_delay", lambda built_in, workers, request: built_in(offer(workers), request)))
    with pytest.raises(error, match="must be given"):
        router.route("hi")
    assert (router.stats().load, router.stats().available_workers) == (0, 3)


def test_a_request_is_of_no_use_after_its_call():
    calls = []
    pick(fleet(extending("random", lambda *call: calls.append(call) or call[1][0])))
    built_in, workers, request = calls[0]
    with pytest.raises(RadixError, match="can only be called from"):
        built_in(workers, request)


def test_the_base_class_has_no_choice_to_offer():
    class Lazy(RoutingPolicy):
        def select(self, workers, request):
            return super().select(workers, request)

    with pytest.raises(NotImplementedError, match="Lazy"):
        fleet(Lazy()).route("hi")


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: {"name": "manual", "fallback": policy}])
def test_a_hook_hears_of_each_first_token_once(wrap, caplog):
    heard, clock = [], Clock()

    class Listening(LeastDelay):
        def on_first_token(self, route):
            heard.append((route.delay, route.cached_tokens, route.worker.pending_tokens))
            raise OSError("disk full")

    router = fleet(wrap(Listening()), clock=clock)
    route = router.route(tokens(1, 100))
    clock.now = 2
    route.first_token(cached_tokens=64)
    route.first_token()
    pick(router)
    assert heard == [(2, 64, 0)]
    assert "disk full" in caplog.text
