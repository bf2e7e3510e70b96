"""The registry, and policies that users write."""

import logging
import threading

import pytest

from radixlib import ConfigError, PolicyRegistry, RadixError, Router, RoutingPolicy, register_routing_policy
from radixlib.routing.policies import RoundRobin
from tests.support.routing.fleets import POLICIES, burden, fleet, matches, pick, split_fleet, tokens, warm


class Calls(RoutingPolicy):
    """Hands `select` to a function, and writes the hooks' calls to a list that its clones share."""

    def __init__(self, select=lambda workers, request: workers[-1]):
        self.choose, self.log = select, []

    def clone(self):
        return self

    def select(self, workers, request):
        return self.choose(workers, request)

    def on_worker_added(self, worker):
        if worker.url == "unwelcome":
            raise LookupError(worker.url)
        self.log.append(("added", worker.url))

    def on_worker_removed(self, worker):
        self.log.append(("removed", worker.url))

    def on_route_ended(self, route):
        self.log.append((route.state, route.worker.url, route.worker.load))


@pytest.mark.parametrize("name", POLICIES)
def test_names_ignore_case_and_punctuation(name):
    assert PolicyRegistry(name.upper().replace("_", "-")).default_policy.name == name


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cache_awear", "did you mean 'cache_aware'"),
        ({"name": "cache_aware", "cache_treshold": 1}, "did you mean 'cache_threshold'"),
        ({"name": "cache_aware", "cache_threshold": 2}, "cache_threshold must be at most 1"),
        ({"name": "kv_cost", "block_size": "16"}, "block_size must be an int"),
        ({"name": "manual", "assignment_mode": "minload"}, "did you mean 'min_load'"),
        ({"cache_threshold": 1}, "needs a 'name'"),
    ],
)
def test_a_bad_spec_is_explained_and_replaces_nothing(spec, message):
    registry = PolicyRegistry("random")
    with pytest.raises(ConfigError, match=message):
        registry.set_decode_policy(spec)
    assert registry.decode_policy.name == "random"


def test_role_policies_are_cached_and_follow_the_default_until_set():
    registry = PolicyRegistry("cache_aware", decode="power_of_two")
    assert registry.prefill_policy is registry.default_policy is registry.get_policy("any model")
    assert registry.decode_policy is registry.decode_policy
    registry.set_policy("random")
    assert (registry.prefill_policy.name, registry.decode_policy.name) == ("random", "power_of_two")
    registry.set_decode_policy(None)
    assert registry.decode_policy is registry.default_policy


def test_the_most_particular_policy_wins():
    registry = PolicyRegistry("random", decode="power_of_two")
    registry.set_policy("bucket", model="m")
    assert [registry.get_policy("m", role).name for role in ("prefill", "decode")] == ["bucket", "power_of_two"]
    registry.set_decode_policy("manual", model="m")
    assert [registry.get_policy(model, "decode").name for model in ("m", "n")] == ["manual", "power_of_two"]


def test_a_hint_lasts_from_a_models_first_worker_to_its_last():
    registry = PolicyRegistry.from_config({"policy": "random", "models": {"set": {"policy": "bucket"}}})
    hinted = registry.on_worker_added("m", "round_robin")
    assert registry.on_worker_added("m", "manual") is hinted
    registry.on_worker_removed("m")
    assert registry.get_policy("m").name == "round_robin"
    registry.on_worker_removed("m")
    assert registry.get_policy("m").name == "random"
    registry.on_worker_added("set", "manual")
    registry.on_worker_removed("set")
    assert registry.get_policy("set").name == "bucket"


def test_power_of_two_policies_are_listed_once_each():
    registry = PolicyRegistry("power_of_two", prefill="random")
    registry.set_decode_policy(registry.default_policy)
    registry.set_policy("power_of_two", model="m")
    listed = registry.get_all_power_of_two_policies()
    assert list(map(id, listed)) == [id(registry.default_policy), id(registry.get_policy("m"))]


def test_the_decode_pool_uses_its_own_policy():
    router = split_fleet("cache_aware", decode_policy="power_of_two")
    routes = [router.route(tokens(1, 100)) for _ in range(10)]
    assert {route.worker.url for route in routes} == {"p"}
    assert [router.worker(url).load for url in "de"] == [5, 5]


def test_a_replaced_policy_serves_the_next_request_and_keeps_loads_and_a_fitting_index():
    router = fleet("cache_aware")
    warm(router, "c", tokens(1, 100))
    _held = burden(router, a=1, b=1)
    router.policies.set_policy("load_balanced_cache_aware")
    assert matches(router, tokens(1, 100)) == {"c": 100}
    router.policies.set_policy("least_delay")
    assert pick(router, tokens(2, 100)) == "c"
    router.check()


def test_each_pool_has_its_own_clone():
    @register_routing_policy("in_turn")
    class InTurn(RoutingPolicy):
        def __init__(self, start=0):
            self.turns = [start]

        def select(self, workers, request):
            self.turns[0] += 1
            return workers[self.turns[0] % len(workers)]

    router = Router({"name": "In-Turn", "start": 1})
    for url, model in zip("abcd", "mmnn", strict=True):
        router.add_worker(url, model=model)
    assert [pick(router, model=model) for model in "mnmn"] == list("acbd")
    assert (router.policies.default_policy.name, router.policies.default_policy.turns) == ("in_turn", [1])


def test_select_sees_the_eligible_workers_and_the_request():
    seen = []
    router = fleet(Calls(lambda workers, request: seen.append((list(workers), request)) or workers.pop()))
    router.set_healthy("a", False)
    pick(router, "x" * 40, namespace="salt")
    pick(router, "x" * 80, namespace="salt", routing_key="key")
    workers, request = seen[-1]
    assert [(worker.url, request.matched(worker)) for worker in workers] == [("b", 0), ("c", 10)]
    assert (request.prompt, request.num_tokens, request.namespace, request.routing_key) == ("x" * 80, 20, "salt", "key")


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: {"name": "manual", "fallback": policy}])
def test_hooks_hear_of_workers_and_routes(wrap):
    policy = Calls()
    router = fleet("random", "a")
    router.policies.set_policy(wrap(policy))
    router.add_worker("b")
    router.route("hi").fail()
    router.remove_worker("a")
    with pytest.raises(LookupError):
        router.add_worker("unwelcome")
    assert policy.log == [("added", "a"), ("added", "b"), ("failed", "b", 0), ("removed", "a")]
    assert [worker.url for worker in router.workers] == [pick(router)] == ["b"]


def test_a_policy_that_keeps_its_state_by_url_follows_a_replacement():
    class ByUrl(RoutingPolicy):
        def __init__(self):
            self.known = {}

        def on_worker_added(self, worker):
            if worker.metadata:
                raise LookupError(worker.url)
            self.known[worker.url] = worker

        def on_worker_removed(self, worker):
            del self.known[worker.url]

        def select(self, workers, request):
            return self.known["a"]

    router = fleet(ByUrl(), "a")
    second = router.add_worker("a")
    assert router.route("hi").worker is second
    with pytest.raises(LookupError):
        router.add_worker("a", metadata={"welcome": False})
    assert router.route("hi").worker is second
    router.check()


def test_a_policy_that_cannot_be_copied_is_told_to_define_clone():
    class Locked(RoundRobin):
        def __init__(self):
            object.__setattr__(self, "lock", threading.Lock())

    with pytest.raises(TypeError, match=r"Locked cannot be copied, so define its clone\(\)"):
        fleet(Locked())


def test_a_failing_notification_is_logged_and_stops_nothing(caplog):
    class Clumsy(RoundRobin):
        def on_route_ended(self, subject):
            raise OSError("disk full")

        on_worker_removed = on_route_ended

    router = fleet(Clumsy())
    router.remove_worker(pick(router))
    assert [record.levelno for record in caplog.records] == [logging.ERROR] * 2
    assert (router.stats().load, router.stats().workers) == (0, 2)


def interrupt(router):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("select", "error"),
    [
        (lambda router: None, TypeError),
        (lambda router: fleet().worker("a"), ValueError),
        (lambda router: router.route("again"), RadixError),
        (lambda router: router.remove_worker("a"), RadixError),
        (interrupt, KeyboardInterrupt),
    ],
)
def test_a_select_that_misbehaves_changes_nothing(select, error):
    router = split_fleet("cache_aware", decode_policy=Calls(lambda workers, request: select(router)))
    before = router.stats()
    with pytest.raises(error):
        router.route("hi", exclude=["p"])
    assert router.stats() == before


def test_a_policy_without_select_is_refused_at_once():
    with pytest.raises(TypeError, match="must define select"):
        Router(RoutingPolicy())


def test_a_plug_in_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "last_policy.py").write_text(
        "import radixlib\nclass Last(radixlib.RoutingPolicy):\n def select(self, workers, request): return workers[-1]"
    )
    info = tmp_path / "last_policy-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: last-policy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[radixlib.routing_policies]\nlast = last_policy:Last\nbroken = absent:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert pick(fleet("LAST")) == "c"
    with pytest.raises(ConfigError, match="cannot be loaded from absent:X"):
        Router("broken")


def test_copying_policies_disturbs_only_the_pools_whose_policy_differs():
    router = fleet("round_robin")
    router.add_worker("m", model="small")
    router.policies.set_policy("random", model="gone")
    first = pick(router)
    other = PolicyRegistry("round_robin")
    other.set_policy("cache_aware", model="small")
    router.policies.copy_from(other)
    assert (first, pick(router)) == ("a", "b")
    assert [router.policies.get_policy(model).name for model in ("small", "gone")] == ["cache_aware", "round_robin"]
