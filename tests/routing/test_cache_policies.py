"""Hand-worked cases of the cache-aware policies."""

import heapq
import random
from collections import Counter, deque

import numpy as np
import pytest

from radixlib.gateway import prompt_of
from radixlib.replay import generate_trace, simulate
from tests.support.routing.fleets import (
    CACHE_AWARE,
    Clock,
    burden,
    fleet,
    pick,
    scores,
    send,
    split_fleet,
    tokens,
    warm,
)

PROMPT = tokens(1, 1280)


def queue(router, **pending):
    """Open routes with so many uncached tokens."""
    return [send(router, url, tokens(50 + ord(url), length)) for url, length in pending.items()]


@pytest.mark.parametrize("policy", CACHE_AWARE)
class TestEveryOne:
    def busy(self, router, **loads):
        return [send(router, url, tokens(9, 64), namespace=n) for url, load in loads.items() for n in range(load)]

    def test_of_two_holders_the_lighter_is_chosen(self, policy):
        router = fleet(policy, "ab")
        warm(router, "b", PROMPT)
        warm(router, "a", PROMPT)
        _held = self.busy(router, a=200, b=1)
        assert pick(router, PROMPT) == "b"

    def test_a_hot_worker_elsewhere_does_not_end_affinity(self, policy):
        router = fleet(policy)
        warm(router, "b", PROMPT)
        _held = self.busy(router, a=100, b=2, c=1)
        assert pick(router, PROMPT) == "b"

    def test_a_miss_goes_by_load_and_not_by_tree_size(self, policy):
        router = fleet(policy, "ab")
        warm(router, "b", tokens(2, 50_000))
        _held = self.busy(router, a=20)
        assert pick(router, PROMPT) == "b"

    def test_workers_added_later_get_affinity_from_the_second_request(self, policy):
        router = split_fleet(prefill="pqrs", prefill_policy=policy)
        assert len({pick(router, PROMPT) for _ in range(50)}) == 1

    def test_each_chat_returns_to_its_own_worker(self, policy):
        router = fleet(policy, "ab")
        system = {"role": "system", "content": "Be brief. " * 10}
        chats = {url: [system, {"role": "user", "content": f"{url} asks. " * 200}] for url in "ab"}
        for url, messages in chats.items():
            warm(router, url, prompt_of({"messages": messages}))
        for url in "abba":
            chats[url] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
            assert pick(router, prompt_of({"messages": chats[url]})) == url


class TestCacheAware:
    @pytest.mark.parametrize(("matched", "expected"), [(30, "b"), (31, "a")])
    def test_a_match_counts_above_the_threshold(self, matched, expected):
        router = fleet("cache_aware", "ab")
        warm(router, "a", tokens(1, matched))
        _held = burden(router, a=1)
        assert pick(router, tokens(1, 100)) == expected

    @pytest.mark.parametrize(("a", "b", "expected"), [(64, 0, "a"), (65, 0, "b"), (300, 200, "a"), (301, 200, "b")])
    def test_a_holder_is_hot_beyond_both_thresholds(self, a, b, expected):
        router = fleet("cache_aware", "ab")
        warm(router, "a", PROMPT)
        _held = burden(router, a=a, b=b)
        assert pick(router, PROMPT) == expected

    @pytest.mark.parametrize("as_text", [False, True])
    def test_a_system_prompt_that_overloads_its_holder_reaches_everyone_and_sessions_stay(self, as_text):
        router, rng = fleet("cache_aware", "abcd"), random.Random(0)
        draw = (lambda n: "".join(rng.choices("abcdefghij", k=n))) if as_text else (lambda n: rng.choices(PROMPT, k=n))
        system = draw(900)
        sessions = [system + draw(100) for _ in range(100)]
        routes = [router.route(prompt) for prompt in sessions]
        homes = [route.worker.url for route in routes]
        assert set(homes) == set("abcd")
        for route in routes:
            route.release()
        assert [pick(router, prompt + draw(50)) for prompt in sessions] == homes

    def test_while_a_system_prompt_spills_a_conversation_keeps_its_worker(self):
        router = fleet("cache_aware")
        _held = [send(router, "a", PROMPT + tokens(number, 100)) for number in range(10, 110)]
        _held.append(send(router, "b", PROMPT + tokens(2, 100)))
        assert pick(router, PROMPT + tokens(2, 200)) == pick(router, PROMPT) == "b"
        assert pick(router, PROMPT + tokens(3, 100)) == "c"

    def test_one_more_matched_token_outweighs_any_load_that_is_not_hot(self):
        router = fleet("cache_aware", "ab")
        warm(router, "a", PROMPT)
        warm(router, "b", PROMPT[:-1])
        _held = burden(router, a=60)
        assert pick(router, PROMPT) == "a"

    @pytest.mark.parametrize(
        ("options", "expected"),
        [({}, "a"), ({"balance_token_usage_threshold": 0.5}, "b"), ({"overload_token_usage_threshold": 0.8}, "b")],
    )
    def test_kv_usage_makes_a_holder_hot(self, options, expected):
        router = fleet({"name": "cache_aware", **options}, "ab")
        warm(router, "a", PROMPT)
        router.report_load("a", kv_usage=0.9)
        router.report_load("b", kv_usage=0.2)
        assert pick(router, PROMPT) == expected

    @pytest.mark.parametrize("capacity", [None, 100_000])
    def test_finished_requests_do_not_make_a_holder_hot(self, capacity):
        router = fleet({"name": "cache_aware", "overload_token_usage_threshold": 0.8}, "ab", capacity)
        for url in "ab":
            router.report_load(url, kv_usage=0.5)
        assert len({pick(router, PROMPT) for _ in range(200)}) == 1


class TestLoadBalancedCacheAware:
    def holder_wins(self, router, **pending):
        warm(router, "a", tokens(1, 100))
        held = queue(router, **pending)
        best = router.explain(tokens(1, 100))[0].worker.url
        for route in held:
            route.cancel()
        return best == "a"

    def test_an_idle_worker_comes_before_a_busy_holder(self):
        router = fleet("load_balanced_cache_aware", "ab")
        assert self.holder_wins(router)
        assert not self.holder_wins(router, a=1)

    @pytest.mark.parametrize("holders", ["", "ab"])
    @pytest.mark.parametrize("length", [1, 100, 50_000])
    def test_among_equals_the_one_that_decodes_least_wins(self, length, holders):
        router = fleet("load_balanced_cache_aware", "ab")
        for url in holders:
            warm(router, url, tokens(1, length))
        held = burden(router, a=200, b=1)
        for route in held:
            route.first_token()
        assert {pick(router, tokens(1 if holders else name, length)) for name in range(5)} == {"b"}

    def test_a_busy_holder_keeps_its_hit_up_to_the_threshold(self):
        router = fleet("load_balanced_cache_aware", "ab")
        assert self.holder_wins(router, a=200, b=100)
        assert not self.holder_wins(router, a=201, b=100)

    def test_the_threshold_follows_the_hit_rate_within_its_bounds(self):
        options = {"cache_hit_rate_window_size": 2, "balance_rel_threshold_step": 0.25}
        router = fleet({"name": "load_balanced_cache_aware", **options}, "ab")
        for cached, threshold in [(4, 1.5), (5, 1.75), (6, 2), (7, 2), (7, 2), (1, 1.75)]:
            for _ in range(2):
                send(router, "b", tokens(3, 10)).first_token(cached)
            assert self.holder_wins(router, a=int(200 * threshold) - 100, b=100)
            assert not self.holder_wins(router, a=int(200 * threshold) - 99, b=100)


class TestKvCost:
    def router(self, **options):
        router = fleet({"name": "kv_cost", **options}, "ab")
        warm(router, "a", PROMPT[:640])
        self.held = queue(router, a=320, b=128)
        self.held[1].first_token()
        return router

    @pytest.mark.parametrize(
        ("options", "expected"),
        [
            ({}, {"a": 5 + 20 - 10 + 5, "b": 20 + 2}),
            ({"overlap_score_credit": 0.5}, {"a": 25, "b": 22}),
            ({"overlap_score_credit_decay": 4}, {"a": 25, "b": 22}),
            ({"prefill_load_scale": 2, "decode_active_request_weight": 3}, {"a": 38, "b": 45}),
        ],
    )
    def test_the_cost_in_blocks(self, options, expected):
        router = self.router(**options)
        assert scores(router, PROMPT) == expected
        assert pick(router, PROMPT) == min(expected, key=expected.get)

    def test_a_temperature_samples_a_softmax(self):
        router, counts = self.router(router_temperature=1), Counter()
        for _ in range(1000):
            route = router.route(PROMPT)
            counts[route.worker.url] += 1
            route.cancel()
        assert counts["a"] == pytest.approx(1000 / (1 + np.exp(-1)), abs=45)


class TestLeastDelay:
    def router(self, **options):
        self.clock = Clock()
        return fleet({"name": "least_delay", "decode_weight": 0, **options}, "ab", clock=self.clock)

    def test_it_is_the_default(self):
        assert fleet().policies.default_policy.name == "least_delay"

    @pytest.mark.parametrize(("pending", "expected"), [(1200, "a"), (1400, "b")])
    def test_a_queue_is_weighed_against_recomputing(self, pending, expected):
        router = self.router()
        warm(router, "a", PROMPT)
        _held = queue(router, a=pending)
        assert scores(router, PROMPT) == pytest.approx({"a": pending / 10_000, "b": 0.128})
        assert pick(router, PROMPT) == expected

    def test_recomputing_costs_more_in_a_busy_fleet(self):
        router = self.router()
        warm(router, "a", PROMPT)
        _held = queue(router, a=5000) + burden(router, a=30, b=30)
        assert pick(router, PROMPT) == "a"

    def test_the_speed_is_learnt_and_only_the_running_prefill_progresses(self):
        router = self.router()
        route = send(router, "a", tokens(2, 3000))
        self.clock.now = 2
        route.first_token(cached_tokens=1000)
        _held = send(router, "a", tokens(3, 4000)), send(router, "a", tokens(4, 2000))
        for self.clock.now, seconds in [(2, 6), (5, 3), (6, 2.4)]:
            assert scores(router)["a"] == pytest.approx(seconds, abs=0.01)

    def test_without_first_tokens_the_queue_drains_at_the_given_rate(self):
        router = self.router(prefill_rate=1000)
        _held = send(router, "a", tokens(3, 4000)), send(router, "a", tokens(4, 2000))
        for self.clock.now, seconds in [(0, 6), (5, 1), (500, 0.12)]:
            assert scores(router)["a"] == pytest.approx(seconds, abs=0.01)

    def test_decode_load_counts(self):
        router = self.router(decode_weight=100)
        held = burden(router, a=3, b=1)
        for route in held:
            route.first_token()
        assert scores(router) == pytest.approx({"a": 0.03, "b": 0.01})

    def test_work_from_other_routers_counts_until_the_report_expires(self):
        router = self.router()
        router.report_load("a", tokens=5000)
        assert scores(router) == {"a": 0.5, "b": 0}
        self.clock.now = 30
        assert scores(router) == {"a": 0, "b": 0}

    def test_a_decode_pool_goes_by_load_alone(self):
        router = split_fleet()
        routes = [router.route(PROMPT) for _ in range(6)]
        assert [route.decode_worker.url for route in routes] == list("dedede")

    def test_a_few_shared_opening_words_attract_nothing(self):
        router = fleet(urls="abc")
        chats = [f"user: {topic}, and why is that so?" for topic in ("the sky is blue", "cats purr", "ice floats")]
        homes = [pick(router, chat) for chat in chats]
        assert sorted(homes) == list("abc")
        assert [pick(router, chat + " Because." * 20) for chat in reversed(chats)] == homes[::-1]

    @pytest.mark.parametrize("length", [1000, 20_000])
    @pytest.mark.parametrize("first_tokens", [False, True])
    @pytest.mark.parametrize("pause", [False, True])
    def test_a_common_system_prompt_pins_nobody_and_sessions_stay(self, length, first_tokens, pause):
        router = fleet(urls="abcd")
        sessions = [tokens(0, length * 9 // 10) + tokens(number, length // 10) for number in range(1, 101)]
        routes = [router.route(prompt) for prompt in sessions]
        homes = [route.worker.url for route in routes]
        assert min(Counter(homes)[url] for url in "abcd") >= 15
        for route in routes * pause:
            route.release()
        for number in random.Random(0).sample(range(100), 100):
            routes[number].release()
            routes[number] = router.route(sessions[number] + tokens(200 + number, 50))
            if first_tokens:
                routes[number].first_token()
        assert [route.worker.url for route in routes] == homes

    @pytest.mark.parametrize("utilisation", [0.3, 0.8])
    @pytest.mark.parametrize("first_tokens", [False, True])
    def test_a_cold_worker_gets_half_a_fair_share_in_its_first_20_seconds(self, utilisation, first_tokens):
        rng, clock, ends, free_at, counts = random.Random(0), Clock(), [], Counter(), Counter()
        router, system = fleet(urls="abcd", clock=clock), np.arange(9000)
        arrival = 0
        while (arrival := arrival + rng.expovariate(40 * utilisation)) < 50:
            while ends and ends[0][0] <= arrival:
                clock.now, _, route = heapq.heappop(ends)
                if first_tokens:
                    route.first_token()
                route.release()
            clock.now = arrival
            if arrival > 30 and not counts:
                router.add_worker("cold")
            route = router.route(np.append(system, np.arange(1000) + rng.randrange(10**9)))
            url = route.worker.url
            free_at[url] = max(free_at[url], arrival) + (route.num_tokens - route.matched_tokens) / 10_000
            heapq.heappush(ends, (free_at[url], arrival, route))
            if arrival > 30:
                counts[url] += 1
        assert counts["cold"] >= counts.total() / 5 / 2

    @pytest.mark.parametrize("as_text", [False, True])
    @pytest.mark.parametrize("first_tokens", [False, True])
    @pytest.mark.parametrize("question", [0, 5])
    def test_questions_shorter_than_a_block_pin_nobody(self, as_text, first_tokens, question):
        clock, running = Clock(), deque()
        router = fleet(urls="abcd", clock=clock)
        form = (lambda ids: "".join(chr(token % 251) for token in ids)) if as_text else list
        system = form(tokens(0, 8192))

        def serve(count):
            for _ in range(count):
                clock.now += 0.025
                prompt = system + form(tokens(round(clock.now * 40), question))
                running.append(router.route(prompt))
                if len(running) > 4 and first_tokens:
                    running[-5].first_token()
                if len(running) > 80:
                    running.popleft().release()
                yield running[-1].worker.url

        assert set(serve(600)) == set("abcd")
        router.add_worker("cold")
        counts = Counter(serve(800))
        assert min(counts[worker.url] for worker in router.workers) >= 800 / 5 / 2

    @pytest.mark.parametrize("decoding", [0, 40])
    def test_a_cold_worker_gets_the_system_prompt_though_conversations_are_long(self, decoding):
        router, running, counts = fleet(urls="abcd"), deque(), Counter()
        for number, url in enumerate("abcd"):
            warm(router, url, tokens(0, 8000) + tokens(1000 + number, 200))
        for number in range(2400):
            if number == 2000:
                router.add_worker("cold")
            place = number % 41
            session, turn = divmod(number // 41 + place, 20)
            history = np.arange(200 + 100 * turn) + 100_000 * (1 + place + 41 * session)
            running.append(router.route(np.append(np.arange(8000), history)))
            running[-1].first_token()
            counts[running[-1].worker.url] += 1
            if len(running) > decoding:
                running.popleft().release()
        assert counts["cold"] >= 10

    @pytest.mark.parametrize("growth", [0, 1])
    def test_samples_of_one_prompt_and_short_turns_stay_together(self, growth):
        router, routes = fleet(urls="abcd"), []
        for number in range(16):
            routes.append(router.route(tokens(1, 8200 + number * growth)))
            routes[-1].first_token()
        assert len({route.worker.url for route in routes}) == 1

    def test_an_idle_holder_keeps_short_questions(self):
        router = fleet(urls="abcd")
        assert len({pick(router, PROMPT + tokens(number, 5)) for number in range(2, 600)}) == 1

    def test_an_idle_holder_keeps_a_popular_prefix_until_it_is_everyones(self):
        router = fleet(urls="abcd")
        homes = [pick(router, PROMPT + tokens(number, 64)) for number in range(2, 600)]
        assert len(set(homes[:30])) == 1
        assert Counter(homes[-100:]) == dict.fromkeys("abcd", 25)

    def test_agents_that_share_a_long_preamble_do_not_pile_up(self):
        trace = generate_trace("agents", requests=1500, seed=3)
        ours, theirs = (simulate(trace, policy=policy, speedup=2) for policy in ("least_delay", "cache_aware"))
        assert ours.ttft_mean < theirs.ttft_mean

    def test_every_holder_of_a_crowded_prefix_gets_its_turn(self):
        router = fleet(urls=map(str, range(200)))
        for number in range(100):
            warm(router, str(number), tokens(1, 6400))
        routes = [router.route(tokens(1, 6400)) for _ in range(300)]
        counts = Counter(int(route.worker.url) for route in routes)
        assert sorted(counts) == list(range(100))
        assert max(counts.values()) <= 4

    def test_a_long_prefill_avoids_the_worker_with_many_decodes_and_a_short_one_need_not(self):
        router = self.router()
        _held = burden(router, a=30) + queue(router, b=1000)
        for route in _held[:30]:
            route.first_token()
        assert [router.explain(tokens(7, length))[0].worker.url for length in (500, 20_000)] == ["a", "b"]
        assert pick(router, tokens(7, 20_000)) == "b"

    @pytest.mark.parametrize("stale", "abc")
    def test_a_new_conversation_goes_where_it_pushes_out_the_stalest_history(self, stale):
        router = fleet(urls="abc", capacity=60_000)
        for number, url in enumerate("abc"):
            warm(router, url, tokens(number, 50_000))
        for _ in range(50):
            for number, url in enumerate("abc"):
                warm(router, url, tokens(number, 64 if url == stale else 50_000))
        assert pick(router, tokens(9, 20_000)) == stale

    def test_a_prefix_whose_branches_are_all_old_is_not_copied(self):
        router = fleet(urls="ab")
        for number in range(2, 100):
            warm(router, "a", PROMPT + tokens(number, 64))
        assert scores(router, PROMPT + tokens(100, 64)) == pytest.approx({"a": 0.0064, "b": 0.0064})
        for number in range(200):
            pick(router, [number])
        assert scores(router, PROMPT + tokens(100, 64))["b"] == pytest.approx(0.1344)

    def test_requests_with_a_home_do_not_keep_the_others_from_any_worker(self):
        router = fleet(urls="abcd")
        homes = Counter(pick(router, prompt) for number in range(2, 202) for prompt in (PROMPT, tokens(number, 640)))
        assert min(homes[url] for url in "abcd") >= 40
