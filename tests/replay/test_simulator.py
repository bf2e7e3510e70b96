import gc
import json
import math
import random
from dataclasses import replace
from unittest.mock import MagicMock, call

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixlib import CacheManager, ConfigError, RoutingPolicy
from radixlib.replay import Hardware, Target, curve, generate_trace, read_trace, simulate
from radixlib.replay.measures import Log
from tests.support.replay.fleets import NO_DECODE, SIMPLE, prompts, serve
from tests.support.replay.samples import read, row


class Spy(RoutingPolicy):
    """Takes the first worker, and notes what the router knew."""

    def __init__(self):
        self.seen = []

    def clone(self):
        return self

    def select(self, workers, request):
        worker = workers[0]
        self.seen.append((request.num_tokens, request.matched(worker), worker.load, worker.pending_tokens))
        return worker


@pytest.fixture(scope="module")
def chat():
    return generate_trace(requests=1500)


@pytest.mark.parametrize(("streamed", "pending"), [(1, 0), (0, 100)])
def test_the_router_hears_of_a_whole_answer_only_when_it_ends(streamed, pending):
    serve(prompts((0, 0, 100, 1000), (1.5, 1, 100, 1)), SIMPLE, policy=(spy := Spy()), streamed=streamed)
    assert spy.seen[1][2:] == (1, pending)


def test_prefills_queue_and_a_queued_request_hits_what_the_one_before_computed():
    result = serve(prompts((0, 0, 100, 1), (0.5, 0, 155, 1), (10, 0, 100, 1)), NO_DECODE)
    waits = [1, 0.5 + 0.55, 0.01]  # a full hit still computes one token
    assert (result.hit_tokens, result.input_tokens, result.requests) == (200, 355, 3)
    assert (result.ttft_mean, result.ttft_p50) == pytest.approx((sum(waits) / 3, 1))
    assert result.prefill_load == pytest.approx(1.56 / 10)


def test_a_lone_answer_decodes_at_the_decode_rate():
    result = serve(prompts((0, 0, 100, 21)))
    assert (result.ttft_mean, result.tpot_mean, result.output_tokens_per_second) == pytest.approx((1, 0.1, 21 / 3))


def test_decoding_and_prefill_slow_each_other_and_a_batch_slows_its_steps():
    # The second prefill takes 10 steps of 0.2 s. The first answer then has 10 steps left, of 0.15 s in a batch of two,
    # and the second answer its last 10 alone.
    result = serve(prompts((0, 0, 100, 21), (0, 50, 100, 21)))
    assert result.ttft_mean == pytest.approx((1 + 3) / 2)
    assert result.tpot_mean == pytest.approx(((4.5 - 1) + (5.5 - 3)) / 40)
    assert result.requests_per_second == pytest.approx(2 / 5.5)


def test_decoding_holds_memory_until_the_answer_ends():
    result = serve(prompts((0, 0, 100, 51), (0, 50, 100, 1)), capacity=250)
    assert (result.ttft_mean, result.waited_for_memory) == pytest.approx(((1 + (1 + 5 + 1)) / 2, 1))


def test_split_pools_pay_for_the_transfer_and_do_not_slow_each_other():
    result = serve(prompts((0, 0, 100, 6), (0, 50, 100, 6)), decode_workers=1)
    assert (result.workers, result.decode_workers) == (1, 1)
    assert (result.ttft_mean, result.tpot_mean) == pytest.approx(((1 + 2 + 2 + 2) / 2, 0.1))


def test_a_transfer_waits_for_memory_on_the_decode_worker():
    result = serve(prompts((0, 0, 100, 51), (0, 50, 100, 1)), decode_workers=1, capacity=250)
    assert result.ttft_mean == pytest.approx((3 + (3 + 5 + 2)) / 2)


def test_a_request_too_long_for_a_worker_is_rejected_and_counted():
    result = serve(prompts((0, 0, 500, 1), (1, 0, 100, 1)), capacity=200)
    assert (result.requests, result.rejected, result.input_tokens, result.ttft_mean) == (2, 1, 600, 1)
    with pytest.raises(ValueError, match="no request fits in a worker's capacity of 50 tokens"):
        serve(prompts((0, 0, 500, 1)), capacity=50)


def test_a_huge_capacity_holds_everything_at_once():
    trace = prompts((0, 0, 109, 502), (0, 50, 109, 502))
    assert serve(trace, capacity=10**12).ttft_mean == serve(trace, capacity=10_000).ttft_mean < 5


def test_speedup_and_warm_up():
    trace = prompts((0, 0, 100, 1), (2, 50, 100, 1))
    assert serve(trace, warmup=1).ttft_mean == pytest.approx(1)
    assert serve(trace, warmup=1, speedup=4).ttft_mean == pytest.approx(1.5)


def test_imbalance_is_the_busiest_workers_prefill_work_over_the_mean():
    assert serve(prompts((0, 0, 300, 1), (1, 50, 100, 1)), workers=2).imbalance == pytest.approx(1.5)


def test_the_router_sees_true_lengths_matches_and_loads():
    rows = [row(0, 1100, [1, 2, 3], 601), row(500, 1100, [1, 2, 3], 1), row(60_000, 700, [1, 4], 1)]
    spy = Spy()
    serve(read(rows), Hardware(), policy=spy)
    assert spy.seen == [(1100, 0, 0, 0), (1100, 1024, 1, 0), (700, 512, 0, 0)]


@pytest.mark.parametrize(
    "names",
    [
        [{"session_id": "a"}, {"session_id": 7}, {"session_id": "a"}, {"session_id": "7"}, {"session_id": "a"}],
        [{"chat_id": turn, "parent_chat_id": before} for turn, before in enumerate((-1, -1, 0, 1, 2))],
    ],
)
def test_the_conversation_is_the_routing_key(names):
    class Keys(Spy):
        def select(self, workers, request):
            self.seen.append(request.routing_key)
            return workers[0]

    spy = Keys()
    serve(read([row(0, 1, [1]) | name for name in names]), policy=spy)
    assert [spy.seen.index(key) for key in spy.seen] == [0, 1, 0, 1, 0]
    serve(read([row(0, 1, [1])]), policy=spy)
    assert spy.seen[-1] is None


def test_sticky_sessions_beat_blind_routing_on_the_generated_chats(chat):
    assert simulate(chat, policy="manual").hit_rate > 1.5 * simulate(chat, policy="random").hit_rate


def test_one_worker_without_decoding_hits_like_the_curve(chat):
    (point,) = curve(chat, [64 * 3000])
    assert serve(chat, NO_DECODE, capacity=64 * 3001).hit_tokens == point.hit_tokens


def test_waits_agree_with_queueing_theory():
    """Poisson arrivals at load 0.5 and a fixed service time of 1 s wait 0.5 s on average (Pollaczek-Khinchine)."""
    generator, time, requests = random.Random(0), 0, []
    for number in range(4000):
        time += generator.expovariate(0.5)
        requests.append((time, 10 * number, 100, 1))
    assert serve(prompts(*requests), NO_DECODE).ttft_mean == pytest.approx(1.5, abs=0.06)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from([0, 100]), st.integers(0, 100), st.integers(0, 40)),
        min_size=1,
        max_size=20,
    ),
    st.integers(1, 3),
    st.integers(0, 2),
    st.sampled_from([SIMPLE, NO_DECODE, replace(SIMPLE, host_rate=70)]),
    st.fixed_dictionaries(
        dict.fromkeys(("closed_loop", "events", "queue"), st.booleans())
        | {"host_capacity": st.sampled_from([0, 50, 500]), "routers": st.integers(1, 2)}
    ),
)
def test_every_request_that_fits_is_served_however_tight_the_memory(requests, workers, decode_workers, hardware, more):
    result = serve(prompts(*requests), hardware, workers=workers, decode_workers=decode_workers, capacity=150, **more)
    assert (result.requests, result.rejected) == (len(requests), 0)
    assert result.ttft_p50 > 0
    assert result.tpot_mean == 0 or result.tpot_mean > 0.0999


def test_an_interrupted_simulation_leaves_no_lease_open(chat, recwarn):
    def interrupt(requests):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(chat, decode_workers=2, progress=interrupt)
    gc.collect()
    assert [str(warning.message) for warning in recwarn] == []


def test_the_seed_decides_all_that_is_random(chat):
    first, again, other = (simulate(chat[:300], policy="random", seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_cache_aware_routing_wins_on_the_generated_chats(chat):
    blind, aware, default = (simulate(chat, policy=policy) for policy in ("round_robin", "cache_aware", None))
    assert default.policy == "least_delay"
    assert min(aware.hit_rate, default.hit_rate) > 1.5 * blind.hit_rate
    assert default.ttft_mean < blind.ttft_mean / 2


def test_cache_aware_doubles_the_hit_rate_on_the_conversation_trace(traces):
    trace = read_trace(traces / "mooncake" / "conversation_trace.jsonl")
    blind, aware = (simulate(trace, policy=policy, capacity=3_000_000) for policy in ("round_robin", "cache_aware"))
    assert aware.hit_rate >= 2 * blind.hit_rate


def test_a_config_gives_the_policies_and_the_fleet_and_arguments_override_it(chat):
    trace = chat[:200]
    workers = [
        {"url": "http://a", "role": "prefill", "capacity": 100_000, "model": "m"},
        {"url": "http://b", "role": "prefill", "capacity": 300_000, "model": "m"},
        {"url": "http://c", "role": "decode", "model": "m"},
    ]
    config = {"policy": "random", "prefill_policy": "cache_aware", "workers": workers}

    def fleet(**options):
        result = simulate(trace, config=config, **options)
        return result.policy, result.workers, result.decode_workers, result.capacity

    assert fleet() == ("cache_aware", 2, 1, 200_000)
    assert fleet(policy="round_robin", capacity=500_000) == ("round_robin", 2, 1, 500_000)
    assert fleet(workers=3) == ("cache_aware", 3, 1, 200_000)
    assert fleet(decode_workers=4) == ("cache_aware", 2, 4, 200_000)
    assert fleet(workers=3, decode_workers=0) == ("random", 3, 0, 200_000)
    assert simulate(trace, config={"policy": "kv_cost"}) == simulate(trace, policy="kv_cost")


@pytest.mark.parametrize(
    ("decode", "rejected"), [([], 0), ([{"url": "http://b", "role": "decode", "capacity": 200}], 1)]
)
def test_more_decode_workers_are_like_the_listed_ones_or_else_like_the_prefill_workers(decode, rejected):
    config = {"workers": [{"url": "http://a", "role": "prefill", "capacity": 5_000_000}, *decode]}
    result = simulate(prompts((0, 0, 100, 2_000_000), (1, 0, 100, 1)), config=config, decode_workers=2)
    assert (result.decode_workers, result.rejected) == (2, rejected)


@pytest.mark.parametrize(("role", "remedy"), [("prefill", "give --decode-workers"), ("decode", "give --workers")])
def test_a_config_with_half_of_a_split_fleet_says_what_to_add(chat, role, remedy):
    with pytest.raises(ConfigError, match=remedy):
        simulate(chat, config={"workers": [{"url": "http://a", "role": role}]})


def test_a_config_with_several_models_is_refused(chat):
    workers = [{"url": "http://a", "model": "x"}, {"url": "http://b", "model": "y"}]
    with pytest.raises(ConfigError, match="one model"):
        simulate(chat, config={"workers": workers})


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"workers": 0}, ValueError),
        ({"workers": 10**9}, ValueError),
        ({"workers": "8"}, TypeError),
        ({"decode_workers": -1}, ValueError),
        ({"capacity": 1e6}, TypeError),
        ({"speedup": 0}, ValueError),
        ({"speedup": math.nan}, ValueError),
        ({"seed": -1}, ValueError),
        ({"hardware": {}}, TypeError),
        ({"host_capacity": -1}, ValueError),
        ({"closed_loop": "no"}, TypeError),
        ({"events": 1}, TypeError),
        ({"queue": None}, TypeError),
        ({"routers": 0}, ValueError),
        ({"target": 5}, TypeError),
    ],
)
def test_wrong_arguments_are_named(chat, arguments, error):
    with pytest.raises(error, match=f"^{next(iter(arguments))} must"):
        simulate(chat, **arguments)


def test_the_target_counts_both_limits_and_rejected_requests():
    # First tokens after 1 and 3 s; 0.175 and 0.125 s a token.
    trace = prompts((0, 0, 100, 21), (0, 50, 100, 21), (9, 100, 900, 1), (9, 200, 10, 1))

    def share(**limits):
        return serve(trace, capacity=500, target=Target(**limits)).within_target

    assert (share(), share(ttft=1), share(tpot=0.15), share(ttft=1, tpot=0.15)) == (0.75, 0.5, 0.5, 0.25)
    assert serve(trace).within_target is None
    assert serve(trace).tpot_p99 == pytest.approx(0.125 + 0.99 * 0.05)


def test_with_events_the_router_knows_what_a_worker_has_kept():
    # MRU evicts the second prompt, where the router's own index would take the first to have gone.
    trace = prompts((0, 0, 100, 1), (5, 50, 100, 1), (10, 100, 100, 1), (15, 0, 100, 1))

    def last_match(**options):
        spy = Spy()
        result = serve(trace, policy=spy, capacity=210, eviction="mru", **options)
        assert result.hit_tokens == 100
        return spy.seen[-1][1]

    assert last_match() < last_match(events=True) == 100


def test_a_host_tier_turns_a_recomputation_into_a_load():
    trace = prompts((0, 0, 105, 1), (5, 50, 105, 1), (10, 0, 105, 1))
    hardware = replace(SIMPLE, host_rate=500)
    without, with_host = (serve(trace, hardware, capacity=110, host_capacity=size, warmup=2) for size in (0, 1000))
    assert (without.hit_tokens, without.ttft_mean) == pytest.approx((0, 1.05))
    assert (with_host.hit_tokens, with_host.host_hit_tokens, with_host.ttft_mean) == pytest.approx((100, 100, 0.25))


def test_other_requests_go_on_while_one_is_loaded_from_the_host():
    trace = prompts((0, 0, 105, 1), (5, 50, 205, 1), (10, 0, 105, 1), (10, 100, 50, 1))
    result = serve(trace, replace(SIMPLE, host_rate=10), capacity=210, host_capacity=1000, warmup=2)
    assert result.ttft_mean == pytest.approx((10.05 + 0.5) / 2)


def test_a_config_gives_workers_their_own_speeds(tmp_path):
    (tmp_path / "fast.toml").write_text("prefill_rate = 400\ncapacity = 3000")
    kinds = [{}, {"simulated_speed": 0.5}, {"simulated_hardware": str(tmp_path / "fast.toml")}]
    config = {"workers": [{"url": f"http://{n}", "metadata": kind} for n, kind in enumerate(kinds)]}
    trace = prompts(*((5 * n, 50 * n, 100, 1) for n in range(6)))
    for workers in (None, 6):
        result = serve(trace, config=config, workers=workers)
        assert (result.ttft_mean, result.imbalance) == pytest.approx(((1 + 2 + 0.25) / 3, 2 / (3.25 / 3)))
        assert result.capacity == 2_003_000 // 3


@pytest.mark.parametrize("metadata", [{"simulated_speed": 0}, {"simulated_speed": "2"}, {"simulated_hardware": "a100"}])
def test_a_wrong_speed_in_a_config_names_its_worker(chat, metadata):
    with pytest.raises(ConfigError, match="worker 'http://a'"):
        simulate(chat, config={"workers": [{"url": "http://a", "metadata": metadata}]})


def test_the_queue_sends_short_work_first_and_its_wait_counts():
    trace = prompts((0, 0, 10_000, 1), (0.1, 2000, 10_000, 1), (0.2, 4000, 1000, 1))
    hardware = Hardware(decode_rate=math.inf)
    direct, queued = (serve(trace, hardware, policy=None, queue=queue).ttft_mean for queue in (False, True))
    assert (direct, queued) == pytest.approx(((1 + 1.9 + 1.9) / 3, (1 + 2 + 0.9) / 3))


def test_replicas_decide_nearly_as_well_as_one_router(chat):
    one, four = (simulate(chat, routers=routers) for routers in (1, 4))
    assert (one.routers, four.routers) == (1, 4)
    assert four.hit_rate == pytest.approx(one.hit_rate, abs=0.03)
    assert one.ttft_mean != four.ttft_mean < 1.15 * one.ttft_mean


def test_adaptive_is_told_how_each_turn_ended(monkeypatch):
    ends = []

    class Recorded:
        def __init__(self, *arguments, **options):
            self._manager = CacheManager(*arguments, **options)

        def acquire(self, *arguments, **options):
            lease = self._manager.acquire(*arguments, **options)
            spy = MagicMock(wraps=lease, cached_len=lease.cached_len)
            spy.__enter__.return_value = spy
            ends.append(spy.release)
            return spy

    stops = [{"stop": "tool_use", "out": 7}, {"stop": "end_turn", "out": 3}, {"out": 1}]
    trace = read([{"requests": [{"t": n, "in": 70, "hash_ids": [n]} | stop for n, stop in enumerate(stops)]}])
    for module in ("_simulation.memory", "sizing"):
        monkeypatch.setattr(f"radixlib.replay.{module}.CacheManager", Recorded)
    simulate(trace, eviction="adaptive")
    curve(trace, [1000], eviction="adaptive")
    expected = [call("tool_call", answer_len=7), call("end_of_turn", answer_len=3), call(None, answer_len=1)]
    assert [release.call_args for release in ends] == 2 * expected

    simulate(read([{"prompt": "The length of this answer is a guess.", "max_tokens": 9}]), eviction="adaptive")
    assert ends[-1].call_args == call(None, answer_len=None)


def test_a_resized_pool_keeps_the_capacity_of_each_kind_of_hardware(tmp_path):
    (tmp_path / "small.toml").write_text("capacity = 50")
    config = tmp_path / "fleet.json"  # which names the other file by a path from its own folder
    workers = [{"url": "http://a"}, {"url": "http://b", "metadata": {"simulated_hardware": "small.toml"}}]
    config.write_text(json.dumps({"workers": workers}))
    assert serve(prompts(*((5 * n, 50 * n, 100, 1) for n in range(4))), config=config, workers=4).rejected == 2


@pytest.mark.parametrize("seed", range(2))
def test_beside_a_flood_a_tenants_first_token_is_within_three_times_what_it_is_alone(seed, monkeypatch):
    """The flood is five times what the fleet can compute, and has the shorter prompts."""
    logs, figures, rng = [], Log.figures, np.random.default_rng(seed)
    monkeypatch.setattr(Log, "figures", lambda log, *rest: logs.append(log) or figures(log, *rest))
    own = [(time, 8192) for time in rng.uniform(0, 30, 30)]
    flood = [(time, 4096) for time in rng.uniform(0, 30, 2400)]

    def first_token(requests, *, queue):
        rows = [
            row(time, size, [100 * n + k for k in range(size // 512)], 100) for n, (time, size) in enumerate(requests)
        ]
        trace = read(rows, time_unit="s")
        is_own = trace.input_lengths == 8192
        simulate(replace(trace, _tenants=is_own.astype(np.uint64)), workers=4, queue=queue)
        return (np.array(logs[-1].first_tokens) - logs[-1].arrivals)[is_own].mean()

    alone = first_token(own, queue=True)
    assert first_token(own + flood, queue=True) <= 3 * alone < first_token(own + flood, queue=False) / 10
