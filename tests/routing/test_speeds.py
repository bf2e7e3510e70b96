"""What a router learns from first tokens: each worker's speed, and which worker is late."""

import math
from statistics import fmean

import pytest

from tests.support.routing.fleets import Clock, fleet, pick, scores, tokens, warm
from tests.support.routing.sick_fleet import SickFleet


class Timed:
    """Four workers, whose prefills take as long as a test says."""

    def setup_method(self):
        self.clock, self.prompts = Clock(), 0
        self.router = fleet(urls="abcd", clock=self.clock)

    def prefill(self, url, seconds, length=4000):
        self.prompts += 1
        with self.router.route(tokens(self.prompts, length), worker=url) as route:
            self.clock.now += seconds
            route.first_token()

    def learn(self, rounds=20, **speeds):
        for _ in range(rounds):
            for url in "abcd":
                self.prefill(url, 4000 / speeds.get(url, 10_000))

    def speeds(self):
        return {worker.url: worker.speed for worker in self.router.workers}


class TestSpeeds(Timed):
    def test_each_worker_has_its_own(self):
        self.learn(60, a=20_000, b=2500)
        assert self.speeds() == pytest.approx({"a": 20_000, "b": 2500, "c": 10_000, "d": 10_000}, rel=0.15)
        fast, slow = (self.router.route(tokens(0, 10_000), worker=url).expected_delay for url in "ab")
        assert (fast, slow) == pytest.approx((0.5, 4), rel=0.15)

    @pytest.mark.parametrize("doubles_at", [math.inf, 50_000])
    def test_what_attention_adds_to_a_long_prompt_is_learnt(self, doubles_at):
        def seconds(length):
            return length * (1 + length / 2 / doubles_at) / 10_000

        for number, length in enumerate([2000, 8000, 60_000] * 20):
            self.prefill("abcd"[number % 4], seconds(length), length)
        for url, length in zip("ab", (3000, 90_000), strict=True):
            route = self.router.route(tokens(0, length), worker=url)
            expected = pytest.approx(seconds(length), rel=0.1)
            assert (route.expected_delay, route.worker.expected_wait) == (expected, expected)

    def test_an_idle_fast_worker_comes_before_an_idle_slow_one(self):
        self.learn(a=30_000, b=2500)
        assert {pick(self.router, tokens(1000 + number, 4000)) for number in range(8)} == {"a"}

    @pytest.mark.parametrize("rounds", [3, 40])
    @pytest.mark.parametrize("seconds", [120, 1e12])
    def test_one_outlier_moves_little_and_only_its_own_worker(self, rounds, seconds):
        self.learn(rounds)
        self.prefill("a", seconds)
        speeds = self.speeds()
        assert speeds.pop("a") > (5000 if rounds == 3 else 8500)
        assert speeds == pytest.approx(dict.fromkeys("bcd", 10_000))

    def test_an_engines_slow_first_request_is_soon_forgotten(self):
        self.prefill("a", 120)
        self.learn(2)
        assert self.speeds() == pytest.approx(dict.fromkeys("abcd", 10_000), rel=0.1)

    @pytest.mark.parametrize("speed", [200, 200_000])
    def test_a_lasting_change_of_the_whole_pool_is_followed(self, speed):
        self.learn()
        self.learn(150, **dict.fromkeys("abcd", speed))
        assert self.speeds() == pytest.approx(dict.fromkeys("abcd", speed), rel=0.25)

    def test_hits_that_take_no_prefill_teach_nothing(self):
        self.learn()
        for _ in range(100):
            with self.router.route(tokens(0, 640), worker="a") as route:
                self.clock.now += 0.3
                route.first_token(cached_tokens=640)
        assert self.router.worker("a").speed == pytest.approx(10_000)


class TestLateness(Timed):
    def test_an_overdue_first_token_counts_as_queue_until_it_comes(self):
        self.learn()
        route = self.router.route(tokens(0, 1000), worker="a")
        for seconds in 10, 3600:
            self.clock.now += seconds
            assert scores(self.router)["a"] == pytest.approx(seconds, rel=0.05)
            assert route.worker.expected_wait == pytest.approx(seconds, rel=0.05)
        route.first_token()
        assert scores(self.router)["a"] < 0.01

    @pytest.mark.parametrize("others", [0, 100])
    def test_a_late_worker_loses_even_its_own_conversations(self, others):
        self.learn()
        for number in range(others):
            self.router.add_worker(str(number))
        warm(self.router, "a", tokens(0, 20_000))
        _hung = self.router.route([], worker="a")
        assert self.router.explain(tokens(0, 20_100))[0].worker.url == "a"
        self.clock.now += 5
        assert pick(self.router, tokens(0, 20_200)) != "a"

    def test_a_request_that_is_not_streamed_is_not_late_once_a_later_one_is_answered(self):
        self.learn()
        _silent = self.router.route(tokens(0, 1000), worker="a")
        self.prefill("a", 0.4)
        self.clock.now += 60
        assert scores(self.router)["a"] < 0.01


def test_a_slow_worker_gets_little_and_has_its_share_back_once_it_is_fast():
    def run(policy):
        traffic = SickFleet(policy, rate=20, speeds=(1000, 10_000, 10_000, 10_000), patience=math.inf)
        traffic.run(20)
        return traffic, traffic.run(40)

    traffic, ours = run("least_delay")
    assert ours.share() < 0.1
    assert fmean(ours.waits) < 0.8 * fmean(run("kv_cost")[1].waits)
    traffic.speeds["a"] = 10_000
    traffic.run(40)
    assert traffic.run(20).share() > 0.17
