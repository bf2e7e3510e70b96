import itertools
from dataclasses import replace

import pytest

from radixlib.replay import Hardware, Target, generate_trace, plan, simulate
from tests.support.replay.fleets import NO_DECODE, SIMPLE, prompts, turns


def steady(output_length=1):
    """Nearly four prompts a second, each of which takes a second."""
    return prompts(*((n / 3.9, 20 * n, 100, output_length) for n in range(80)))


def test_the_smallest_fleet_is_found_and_one_fewer_misses():
    found = plan(steady(), Target(ttft=1.01), hardware=replace(NO_DECODE, gpus=2), policy="round_robin")
    assert (found.best.workers, found.best.within_target, found.gpus, found.reason) == (4, 1, 8, None)
    assert [result.within_target < 0.9 for result in found.tried if result.workers == 3] == [True]


def test_a_plan_is_the_simulation_of_its_fleet():
    trace, target = generate_trace(requests=400), Target(ttft=1, tpot=0.03)
    options = {"hardware": "llama-70b-h100x4", "closed_loop": True, "speedup": 3, "warmup": 50}
    best = plan(trace, target, **options).best
    assert best == simulate(trace, workers=best.workers, target=target, **options)
    assert simulate(trace, workers=best.workers - 1, target=target, **options).within_target < 0.9 <= best.within_target


@pytest.mark.parametrize("target", [Target(ttft=3.5, tpot=0.4), Target(ttft=4, tpot=0.16), Target(ttft=9, tpot=1)])
def test_split_pools_get_the_ratio_that_trying_every_pair_finds(target):
    options = {"hardware": SIMPLE, "policy": "round_robin", "capacity": 1000}
    trace = steady(11)[:40]
    found = plan(trace, target, split=True, **options)
    assert found.best.decode_workers > 0
    assert found.best.within_target >= 0.9
    for workers in range(1, found.size - 1):
        smaller = simulate(trace, workers=workers, decode_workers=found.size - 1 - workers, target=target, **options)
        assert smaller.within_target < 0.9 or not smaller.keeps_up


@pytest.mark.parametrize("target", [Target(tpot=100), Target(ttft=1e6)])
@pytest.mark.parametrize(
    ("hardware", "answer", "workers"),
    [
        (NO_DECODE, 1, 4),
        # The prompts alone would need one worker. But each has room for one request, which decodes for two seconds.
        (replace(SIMPLE, prefill_rate=1e4, prefill_chunk=100, capacity=130), 21, 8),
    ],
)
def test_a_fleet_that_falls_behind_is_no_answer_however_loose_the_target(target, hardware, answer, workers):
    options = {"hardware": hardware, "policy": "round_robin"}
    found = plan(steady(answer), target, **options)
    assert (found.best.workers, found.best.keeps_up, found.reason) == (workers, True, None)
    too_few = plan(steady(answer), target, workers=[2], **options)
    assert (too_few.best.within_target, "further behind the arrivals" in too_few.reason) == (1, True)


def test_a_batch_that_comes_all_at_once_has_no_arrivals_to_keep_up_with():
    batch = prompts(*((0, 20 * n, 100, 1) for n in range(20)))
    assert plan(batch, Target(ttft=10), share=1, hardware=NO_DECODE, policy="round_robin").size == 2


def test_a_plan_needs_its_hardware():
    with pytest.raises(ValueError, match="as in hardware='llama-70b-h100x4'"):
        plan(steady(), Target(ttft=1))


@pytest.mark.parametrize(("queue", "rejected"), [(False, 60), (True, 0)])
def test_a_workers_max_load_holds_in_a_simulation_and_in_a_plan(queue, rejected):
    options = {"hardware": NO_DECODE, "config": {"workers": [{"url": "a", "max_load": 1}]}}
    assert simulate(steady(), queue=queue, **options).rejected == rejected
    assert plan(steady(), Target(ttft=1e6), share=1, **options).size == 4


def test_only_the_given_sizes_are_tried():
    options = {"hardware": SIMPLE, "policy": "round_robin"}
    found = plan(steady(), Target(ttft=3.1), workers=[2, 6, 16], decode_workers=[0, 3], **options)
    assert (found.best.workers, found.best.decode_workers) == (6, 0)
    assert {(run.workers, run.decode_workers) for run in found.tried} <= set(itertools.product([2, 6, 16], [0, 3]))
    assert "largest fleet to choose from, of 2," in plan(steady(), Target(ttft=2), workers=[2], **options).reason


def test_a_config_with_split_pools_is_planned_split():
    config = {"workers": [{"url": "http://a", "role": "prefill"}, {"url": "http://b", "role": "decode"}]}
    assert plan(steady(), Target(ttft=4), hardware=SIMPLE, config=config).best.decode_workers == 1


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        (Target(ttft=2), {}, "25% of the prompts take longer than 2 s on an idle worker"),
        (Target(tpot=0.05), {}, "50% of the answers take longer than 50 ms a token on an idle worker"),
        (Target(ttft=99), {"capacity": 300}, "25% of the requests do not fit in a worker's 300 tokens"),
    ],
)
def test_an_impossible_target_gets_its_reason_without_a_search(target, options, reason):
    trace = prompts((0, 0, 100, 5), (10, 50, 100, 5), (20, 100, 500, 1), (30, 100, 100, 1))
    found = plan(trace, target, hardware=SIMPLE, **options)
    assert reason in found.reason
    assert len(found.tried) == 1


def test_a_target_that_needs_cache_hits_is_met_only_by_a_policy_that_gets_them():
    trace = turns(*((10 * n, range(20 + n), 1) for n in range(20)))
    options = {"hardware": SIMPLE, "workers": range(2, 4000)}
    assert plan(trace, Target(ttft=0.15), policy="cache_aware", **options).reason is None
    blind = plan(trace, Target(ttft=0.15), policy="round_robin", **options)
    assert "100% of the prompts are too slow without a cache hit" in blind.reason
    assert len(blind.tried) <= 3


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"target": "ttft=5s"}, TypeError),
        ({"share": 90}, ValueError),
        ({"workers": 8}, TypeError),
        ({"workers": []}, ValueError),
        ({"decode_workers": [0], "split": True}, ValueError),
    ],
)
def test_wrong_arguments_are_named(arguments, error):
    with pytest.raises(error, match=f"^{next(iter(arguments))} must"):
        plan(steady(), **{"target": Target(ttft=5), "hardware": Hardware()} | arguments)


def test_each_fleet_is_reported_once_as_it_is_tried():
    seen = []
    found = plan(steady(), Target(ttft=1.01), hardware=NO_DECODE, on_result=seen.append)
    assert sorted(seen, key=lambda result: result.workers) == list(found.tried)


def test_spare_workers_come_on_top_of_the_smallest_fleet():
    trace, fleet = generate_trace(requests=300), {"hardware": "llama-70b-h100x4", "speedup": 5}
    least, safe = (plan(trace, Target(ttft=1), spare=spare, **fleet) for spare in (0, 2))
    assert (safe.size, safe.gpus, safe.without_spares) == (least.size + 2, least.gpus + 8, least.best)
    split = plan(trace, Target(ttft=1), spare=1, split=True, **fleet)
    assert split.size == split.without_spares.workers + split.without_spares.decode_workers + 2
    assert plan(trace, Target(ttft=1), spare=2, workers=[least.size + 1, 30], **fleet).size == 30
    with pytest.raises(ValueError, match="more workers than the 2 that are spare"):
        plan(trace, Target(ttft=1), spare=2, workers=[1, 2], **fleet)
