"""Workers that hang, refuse or break, and clients that hang up, in simulated time."""

import math

import pytest

from radixlib import CircuitBreaker, NoWorkerError
from tests.support.routing.fleets import POLICIES, Clock, fleet, hang_up, matches, pick, split_fleet, tokens
from tests.support.routing.sick_fleet import SickFleet


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("ailment", "most"), [("hung", 0.05), ("busy", 0.1)])
def test_a_sick_worker_loses_its_traffic_and_has_it_back_within_a_minute(policy, ailment, most):
    traffic = SickFleet(policy)
    traffic.run(20)
    assert traffic.run(120, ailment).share() <= most
    traffic.run(35)
    assert traffic.router.worker("a").state == "ready"
    # Keys and prompts that hash to a worker need not be a quarter of the few that are in use.
    assert traffic.run(25).share() >= (0.05 if "hash" in policy or policy == "manual" else 0.17)


@pytest.mark.parametrize("ailment", ["broken", "dropping"])
def test_a_worker_that_fails_at_once_does_not_draw_the_traffic(ailment):
    traffic = SickFleet()
    traffic.run(20)
    assert traffic.run(120, ailment).share() <= 0.05


@pytest.mark.parametrize("policy", ["least_delay", "round_robin", "manual"])
@pytest.mark.parametrize("streamed", [0, 0.5, 1])
def test_clients_that_hang_up_cost_a_healthy_worker_nothing(policy, streamed):
    traffic = SickFleet(policy, fickle=0.4, streamed=streamed, patience=math.inf)
    traffic.run(100)
    assert set(traffic.states) == {"ready"}


class TestUnanswered:
    def setup_method(self):
        self.clock = Clock()
        self.router = fleet("consistent_hashing", clock=self.clock)
        self.home = self.router.route([], routing_key="key").worker

    def give_up(self, seconds=5, end=hang_up, **request):
        route = self.router.route(tokens(1, 1000), routing_key="key", **request)
        self.clock.now += seconds
        end(route)
        return route.worker

    @pytest.mark.parametrize("end", [hang_up, lambda route: route.fail(), lambda route: route.suspect()])
    def test_one_clients_retries_soon_go_elsewhere(self, end):
        assert [self.give_up(end=end) is self.home for _ in range(4)] == [True, True, True, False]
        assert self.home.state == "unresponsive"

    def test_it_is_tried_again_one_route_at_a_time_until_it_answers(self):
        for _ in range(3):
            self.give_up()
        self.clock.now += 4
        trial = self.router.route([], routing_key="key")
        assert trial.worker is self.home
        assert pick(self.router, routing_key="key") != self.home.url
        trial.first_token()
        assert (pick(self.router, routing_key="key"), self.home.state) == (self.home.url, "ready")

    def test_hanging_up_before_an_answer_was_due_shows_nothing(self):
        assert {self.give_up(seconds=0.05) for _ in range(50)} == {self.home}

    def test_nor_does_hanging_up_behind_a_long_prompt(self):
        _ahead = self.router.route(tokens(2, 90_000), worker=self.home)
        assert {self.give_up(seconds=1) for _ in range(8)} == {self.home}

    def test_nobody_is_singled_out_when_nobody_answers(self):
        for worker in self.router.workers * 10:
            self.give_up(worker=worker)
        assert {worker.state for worker in self.router.workers} == {"ready"}

    def test_the_last_eligible_worker_is_never_passed_over(self):
        for _ in range(3):
            self.give_up()
        others = [worker for worker in self.router.workers if worker is not self.home]
        assert (self.router.stats().available_workers, pick(self.router, exclude=others)) == (2, self.home.url)


class TestBusy:
    def setup_method(self):
        self.clock = Clock()
        self.router = fleet("round_robin", "ab", clock=self.clock, circuit_breaker=CircuitBreaker(failure_threshold=1))

    def pause(self):
        start = self.clock.now
        while len(self.router.explain([])) < 2:
            self.clock.now += 0.25
        return self.clock.now - start

    def refuse(self, **options):
        self.router.route([], worker="a").busy(**options)
        return self.pause()

    def test_it_ends_the_route_as_cancel_does_and_is_no_failure(self):
        router = fleet(urls="a")
        route = router.route(tokens(1, 640))
        route.busy()
        assert (route.state, route.worker.state, matches(router, tokens(1, 640))) == ("cancelled", "busy", {})
        assert (router.stats().load, router.stats().failures) == (0, 0)

    def test_the_pause_grows_until_it_accepts_a_request(self):
        accepted_before = self.router.route([], worker="a")
        assert [self.refuse() for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
        accepted_before.release()
        assert self.refuse() == 30
        pick(self.router, worker="a")
        assert self.refuse() == 0.5

    def test_requests_refused_together_count_once(self):
        for route in [self.router.route([], worker="a") for _ in range(20)]:
            route.busy()
        assert self.pause() == 0.5

    def test_retry_after_is_honoured_up_to_a_minute(self):
        assert [self.refuse(retry_after=seconds) for seconds in (7, 0, 86_400)] == [7, 1, 60]

    @pytest.mark.parametrize("policy", POLICIES)
    def test_a_pool_in_which_all_are_busy_still_routes(self, policy):
        router = fleet(policy)
        for _ in range(30):
            router.route("hi", routing_key="key").busy(retry_after=10)
        assert ({worker.state for worker in router.workers}, router.stats().available_workers) == ({"busy"}, 3)
        router.check()

    def test_either_side_of_split_pools_may_refuse(self):
        router = split_fleet(prefill="p", decode="d")
        router.route("hi").busy(worker="d")
        assert [worker.state for worker in router.workers] == ["ready", "busy"]

    @pytest.mark.parametrize(("seconds", "error"), [(-1, ValueError), (math.nan, ValueError), ("3", TypeError)])
    def test_a_bad_retry_after_leaves_the_route_open(self, seconds, error):
        route = self.router.route([])
        with pytest.raises(error, match="retry_after"):
            route.busy(seconds)
        assert route.state == "open"


class TestSuspicion:
    RULE = CircuitBreaker(failure_threshold=1)

    def states(self, router):
        return [worker.state for worker in router.workers]

    def test_a_request_that_fails_everywhere_is_nobodys_fault(self):
        router = fleet(circuit_breaker=self.RULE)
        for _ in range(30):
            route = None
            for _ in range(3):
                route = router.route(tokens(1, 640), retry_of=route)
                route.suspect()
            with pytest.raises(NoWorkerError, match="3 excluded"):
                router.route(tokens(1, 640), retry_of=route)
        assert (self.states(router), router.stats().failures, router.stats().load) == (["ready"] * 3, 0, 0)
        assert (route.state, matches(router, tokens(1, 640))) == ("suspected", {})

    @pytest.mark.parametrize("streamed", [False, True])
    def test_suspects_are_blamed_once_when_another_worker_answers(self, streamed):
        router, route = fleet("round_robin", "abcd", circuit_breaker=self.RULE), None
        for ending in ("suspect", "busy", "suspect"):
            route = router.route("hi", retry_of=route)
            getattr(route, ending)()
        with router.route("hi", retry_of=route) as route:
            assert router.stats().failures == 0
            if streamed:
                route.first_token()
                assert router.stats().failures == 2
        assert (self.states(router), router.stats().failures) == (["circuit_open", "busy", "circuit_open", "ready"], 2)

    def test_a_decode_worker_is_blamed_only_once_another_has_decoded(self):
        router = split_fleet(prefill="p", circuit_breaker=self.RULE)
        first = router.route("hi")
        first.suspect(first.decode_worker)
        with router.route("hi", retry_of=first) as retry:
            retry.first_token()
            assert self.states(router) == ["ready"] * 3
        assert self.states(router) == ["ready", "circuit_open", "ready"]

    def test_a_worker_that_has_restarted_since_is_not_held_to_it(self):
        router = fleet(circuit_breaker=self.RULE)
        first = router.route("hi")
        first.suspect()
        router.reset_worker(first.worker)
        pick(router, "hi", retry_of=first)
        assert self.states(router) == ["ready"] * 3
