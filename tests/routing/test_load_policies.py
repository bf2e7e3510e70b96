"""Hand-worked cases of the policies that keep no index."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.routing.fleets import CACHE_AWARE, POLICIES, Clock, burden, fleet, loads, pick, scores, tokens


@pytest.mark.parametrize("policy", POLICIES)
def test_among_equal_choices_the_work_spreads(policy):
    router = fleet(policy, "abcd")
    counts = Counter(pick(router, tokens(number, 70), routing_key=str(number)) for number in range(800))
    assert len(counts) == 4
    assert min(counts.values()) > 140


def test_round_robin_takes_turns_as_workers_come_and_go():
    router = fleet("round_robin")
    assert [pick(router) for _ in range(4)] == list("abca")
    router.remove_worker("b")
    router.add_worker("d")
    assert [pick(router) for _ in range(4)] == list("cadc")


@pytest.mark.parametrize("policy", ["round_robin", "least_load", *CACHE_AWARE])
def test_nobody_starves_when_the_candidates_alternate(policy):
    router = fleet(policy, "abcd")
    counts = Counter(pick(router, exclude=list(others)) for others in ["cd", "ab"] * 60)
    assert counts == dict.fromkeys("abcd", 30)


class TestPowerOfTwo:
    def test_the_two_picks_differ_so_the_heaviest_never_wins(self):
        router = fleet("power_of_two")
        _held = burden(router, a=2, b=1)
        counts = Counter(pick(router) for _ in range(900))
        assert counts["a"] == 0
        assert counts["c"] == pytest.approx(600, abs=50)

    @pytest.mark.parametrize("other_report", [{}, {"kv_usage": 0.0}])
    def test_different_units_are_never_compared(self, other_report):
        router = fleet("power_of_two", "ab")
        _held = burden(router, a=2, b=5)
        router.report_load("a", tokens=50_000)
        router.report_load("b", **other_report)
        assert {pick(router) for _ in range(20)} == {"a"}

    @pytest.mark.parametrize(("unit", "step"), [("tokens", 1), ("kv_usage", 0.01)])
    def test_a_report_is_topped_up_by_what_was_sent_since(self, unit, step):
        router = fleet("power_of_two", "ab")
        router.report_load("a", **{unit: 0})
        router.report_load("b", **{unit: step})
        _held = [router.route([1]) for _ in range(8)]
        assert abs(loads(router)["a"] - (loads(router)["b"] + 1)) <= 1

    def test_local_counts_return_when_reports_expire(self):
        clock = Clock()
        router = fleet("power_of_two", "ab", clock=clock)
        _held = burden(router, b=3)
        router.report_load("a", kv_usage=0.9)
        router.report_load("b", kv_usage=0.1)
        assert pick(router) == "b"
        clock.now = 31
        assert pick(router) == "a"


def test_least_load_adds_queue_time_and_memory_pressure():
    router = fleet("least_load", capacity=10_000)
    _held = burden(router, c=2)
    router.report_load("a", tokens=1000, kv_usage=0.8)
    router.report_load("b", tokens=1600, kv_usage=0.5)
    assert scores(router) == pytest.approx({"a": 0.5 + 0.6, "b": 0.8 + 0.15, "c": 1.024})
    route = router.route(tokens(1, 1000))
    assert (route.worker.url, scores(router)["b"]) == ("b", pytest.approx(1.3 + 0.225))
    route.cancel()
    assert scores(router)["b"] == pytest.approx(0.95)


def test_adaptive_load_draws_by_free_memory():
    router, counts = fleet("adaptive_load"), Counter()
    for url, usage in zip("abc", (0.27, 0.75, 1.0), strict=True):
        router.report_load(url, kv_usage=usage)
    for _ in range(3000):
        counts[pick(router)] += 1
    assert counts == pytest.approx({"a": 2190, "b": 750, "c": 60}, rel=0.08, abs=25)


class TestBucket:
    LENGTHS = range(1, 2001, 7)

    def owners(self, router):
        return [router.explain(range(length))[0].worker.url for length in self.LENGTHS]

    def test_the_first_ranges_are_equal_slices(self):
        router = fleet("bucket", "abcd")
        assert [router.explain(range(n))[0].worker.url for n in (0, 256, 257, 768, 769, 10**5)] == list("aabcdd")

    def test_imbalance_overrides_the_ranges(self):
        router = fleet("bucket", "ab")
        assert [pick(router, range(40)) for _ in range(3)] == list("aab")

    def test_ranges_are_recut_to_equal_loads_and_survive_a_departure(self):
        clock = Clock()
        router = fleet("bucket", "abcd", clock=clock)
        for length in self.LENGTHS:
            pick(router, range(length))
        clock.now = 5
        for urls in ("abcd", "acd"):
            owners, totals = self.owners(router), Counter()
            for url, length in zip(owners, self.LENGTHS, strict=True):
                totals[url] += length
            assert owners == sorted(owners)
            assert totals == pytest.approx(dict.fromkeys(urls, sum(self.LENGTHS) / len(urls)), rel=0.05)
            router.remove_worker(urls[1])

    @pytest.mark.parametrize("length", [0, 1, 300, 5000])
    @pytest.mark.parametrize("urls", ["ab", "abcde"])
    def test_prompts_of_one_length_are_shared_by_all(self, urls, length):
        clock = Clock()
        router = fleet({"name": "bucket", "balance_abs_threshold": 10**9}, urls, clock=clock)
        pick(router, range(length))
        clock.now = 5
        assert Counter(pick(router, range(length)) for _ in urls * 10) == dict.fromkeys(urls, 10)

    @pytest.mark.parametrize("lengths", [[100] * 50 + [101], [100] * 30 + [1000], [1] + [100] * 9, [100] * 10 + [1000]])
    def test_a_common_length_is_split_only_where_the_loads_need_it(self, lengths):
        clock = Clock()
        router = fleet({"name": "bucket", "balance_abs_threshold": 10**9}, "ab", clock=clock)
        for clock.now in 0, 5:
            taken = {"a": [], "b": []}
            for length in lengths * 10:
                taken[pick(router, range(length))].append(length)
        assert sum(taken["a"]) == pytest.approx(sum(taken["b"]), rel=0.1)
        assert (100 in taken["b"]) == (2 * max(lengths) < sum(lengths))

    def test_an_ineligible_owner_passes_to_a_neighbour(self):
        assert pick(fleet("bucket", "abcd"), range(10**4), exclude=["d"]) == "c"


class TestHashing:
    def homes(self, router):
        return "".join(pick(router, routing_key=f"user-{number}") for number in range(300))

    def test_only_a_departed_workers_keys_move(self):
        router = fleet("consistent_hashing", "abcd")
        before = self.homes(router)
        router.remove_worker("b")
        assert {old for old, new in zip(before, self.homes(router), strict=True) if old != new} == {"b"}
        router.add_worker("b")
        assert self.homes(router) == before

    def test_the_ring_is_the_same_in_every_process(self):
        script = "from tests.routing.test_load_policies import *\n"
        script += "print(TestHashing().homes(fleet('consistent_hashing', 'dcba', seed=9)))"
        environment = {"PYTHONHASHSEED": "7", "RADIXLIB_PORTABLE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True)
        assert output.strip() == self.homes(fleet("consistent_hashing", "abcd"))

    @pytest.mark.parametrize(("head", "tails"), [([5] * 8, [[], [1], [2, 3]]), ("x" * 32, ["", "y", "你", "😀"])])
    def test_prefix_hash_reads_only_the_beginning(self, head, tails):
        router = fleet({"name": "prefix_hash", "prefix_token_count": 8}, map(str, range(50)))
        assert len({pick(router, head + tail) for tail in tails}) == 1

    def test_a_ring_that_changed_between_routes_equals_one_built_at_once(self):
        router = fleet("consistent_hashing", "xa")
        for change, url in zip([router.add_worker, router.remove_worker] * 2, "yxby", strict=True):
            self.homes(router)
            change(url)
        assert self.homes(router) == self.homes(fleet("consistent_hashing", "ab"))

    def test_prefix_hash_spills_beyond_its_load_factor(self):
        router = fleet("prefix_hash", "ab")
        home = pick(router, "prompt")
        other = "ab".replace(home, "")
        _held = burden(router, **{home: 5, other: 2})
        assert pick(router, "prompt") == home  # 5 is 1.25 times (7 + 1) / 2
        _held += burden(router, **{home: 1})
        assert pick(router, "prompt") == other


class TestManual:
    def homes(self, router, keys):
        return "".join(pick(router, routing_key=key) for key in keys)

    def test_a_key_stays_when_workers_join(self):
        router = fleet("manual")
        before = self.homes(router, map(str, range(50)))
        router.add_worker("d")
        assert self.homes(router, map(str, range(50))) == before

    def test_a_key_has_a_standby_and_returns_home(self):
        router = fleet("manual", "abcdefgh")
        home = self.homes(router, "k")
        standbys = set()
        for _ in range(5):
            router.set_healthy(home, False)
            standbys.add(self.homes(router, "k"))
            router.set_healthy(home, True)
            assert self.homes(router, "k") == home
        router.remove_worker(home)
        assert standbys == {self.homes(router, "k")}

    def test_new_keys_go_by_load_or_by_count(self):
        by_load, by_count = (fleet({"name": "manual", "assignment_mode": mode}) for mode in ("min_load", "min_group"))
        _held = burden(by_load, a=1, c=1), burden(by_count, a=1, c=1)
        assert self.homes(by_load, "123") == "bbb"
        assert sorted(self.homes(by_count, "123456")) == list("aabbcc")

    def test_keys_are_bounded_and_expire(self):
        clock = Clock()
        policy = {"name": "manual", "assignment_mode": "min_load", "max_keys": 2, "max_idle_secs": 10}
        router = fleet(policy, "a", clock=clock)
        self.homes(router, "1213")
        router.add_worker("b")
        _held = burden(router, a=1)
        clock.now = 8
        assert self.homes(router, "312") == "aab"
        clock.now = 19
        assert self.homes(router, "1") == "b"

    def test_a_fallback_keeps_up_while_every_request_has_a_key(self):
        clock = Clock()
        router = fleet({"name": "manual", "fallback": "bucket"}, clock=clock)
        before = sys.getallocatedblocks()
        for clock.now in range(5000):
            pick(router, routing_key="k")
        assert sys.getallocatedblocks() - before < 1000

    @pytest.mark.parametrize("mode", ["random", "min_load", "min_group"])
    @pytest.mark.parametrize("fallback", POLICIES)
    def test_explaining_does_not_steer_the_fallback(self, fallback, mode):
        def picks(explain):
            router = fleet({"name": "manual", "assignment_mode": mode, "fallback": fallback}, "abcde")
            for number in range(200):
                if explain:
                    router.explain("why")
                yield pick(router, tokens(number, 70), routing_key=str(number % 11) if number % 3 else None)

        assert list(picks(explain=True)) == list(picks(explain=False))

    def test_requests_without_a_key_follow_the_fallback(self):
        router = fleet({"name": "manual", "fallback": "least_delay"}, "abcdefgh")
        home = pick(router, tokens(1, 640), routing_key="k")
        assert pick(router, tokens(1, 700)) == pick(router, tokens(2, 70), routing_key="k") == home
