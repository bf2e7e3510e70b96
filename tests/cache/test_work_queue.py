"""`WorkQueue`, and the simulator's use of it."""

import pytest

from radixlib import ConfigError, WorkQueue
from radixlib.replay import generate_trace, simulate


class Engine:
    """Requests are names. `progress` has each one's cached or computed tokens, and its length."""

    def __init__(self, follows=lambda waiting, begun: False, **progress):
        self.progress, self.lookups = progress, []
        self.queue = WorkQueue(lambda name: self.lookups.append(name) or self.progress[name], follows)
        for name in progress:
            self.queue.add(name)

    def plan(self, begun, budget, admit=lambda name: True, **options):
        for name in begun:
            self.queue.start(name)
        return list(self.queue.plan(begun, budget, admit, **options).items())


def test_the_least_uncached_work_is_first_and_equals_keep_their_order():
    queue = Engine(long=(0, 900), short=(0, 50), same=(0, 50), cached=(990, 1000)).queue
    assert list(queue) == ["cached", "short", "same", "long"] and queue.first() == "cached" and len(queue) == 4


def test_a_token_deep_in_a_prompt_is_more_work():
    assert list(Engine(deep=(100_000, 101_000), shallow=(0, 2000)).queue) == ["shallow", "deep"]


def test_priorities_come_first():
    engine = Engine(short=(0, 5), long=(0, 900))
    engine.queue.add("long", priority=1)
    assert list(engine.queue) == ["long", "short"]


@pytest.mark.parametrize(("tokens", "first"), [(17_000, "short"), (19_000, "long")])
def test_a_request_is_passed_only_until_twenty_times_its_work_is_done(tokens, first):
    engine = Engine(long=(0, 1000))
    engine.queue.start("long")
    engine.queue.advance(tokens // 2, tokens // 2)
    engine.progress["short"] = 0, 100
    engine.queue.add("short")
    engine.queue.add("long")  # as after a preemption
    assert engine.queue.first() == first


def test_a_step_is_shared_among_the_begun_and_the_waiting():
    engine = Engine(long=(100, 900), nearly=(95, 100), short=(0, 30), longest=(0, 2000))
    assert engine.plan(["long", "nearly"], 100) == [("nearly", 5), ("short", 30), ("long", 65)]
    assert engine.plan(["long", "nearly"], 100, chunk=25) == [
        ("nearly", 5),
        ("short", 25),
        ("long", 25),
        ("longest", 25),
    ]
    assert engine.plan(["long"], 0) == []


def test_after_a_refusal_only_the_begun_go_on():
    engine, asked = Engine(long=(100, 900), short=(0, 30), other=(0, 40)), []
    assert engine.plan(["long"], 100, asked.append) == [("long", 100)]
    assert asked == ["short"]


def test_a_request_that_starts_is_planned_with_what_it_found():
    engine = Engine(one=(0, 30), two=(0, 40))

    def admit(name):
        engine.queue.start(name)
        engine.progress[name] = 20, engine.progress[name][1]
        return True

    assert engine.plan([], 100, admit) == [("one", 10), ("two", 20)] and not engine.queue


def test_a_request_waits_for_the_one_that_computes_its_tokens():
    engine = Engine(lambda waiting, begun: waiting == "kin", long=(100, 900), kin=(100, 500), short=(0, 30))
    assert engine.plan(["long"], 100) == [("short", 30), ("long", 70)]


def test_a_step_with_prompt_tokens_looks_a_few_up_again_in_turn():
    engine = Engine(**{f"r{number}": (0, 100 + number) for number in range(500)})
    engine.progress["r499"] = 590, 599
    engine.lookups.clear()
    engine.queue.advance(0, 256)
    assert not engine.lookups
    for _ in range(125):
        engine.queue.advance(100)
    assert engine.lookups == list(engine.progress) and engine.queue.first() == "r499"


def test_a_finished_request_is_forgotten():
    engine = Engine(one=(0, 5))
    engine.queue.finish("one")
    engine.queue.finish("one")
    assert "one" not in engine.queue and not engine.queue.knows("one")
    with pytest.raises(IndexError):
        engine.queue.first()
    with pytest.raises(ValueError, match="'one' was never added, or has finished"):
        engine.plan(["one"], 10)


def test_bad_input_is_named_and_changes_nothing():
    engine = Engine(one=(0, 5))
    with pytest.raises(TypeError, match="progress"):
        WorkQueue(None)
    with pytest.raises(TypeError, match="priority"):
        engine.queue.add("one", "high")
    with pytest.raises(ValueError, match="budget"):
        engine.plan([], -1)
    with pytest.raises(KeyError):
        engine.queue.add("unknown")
    assert list(engine.queue) == ["one"] and not engine.queue.knows("unknown")


@pytest.mark.parametrize("fleet", [{}, {"decode_workers": 1}, {"capacity": 120_000, "host_capacity": 10**6}], ids=str)
def test_simulated_engines_answer_sooner_with_the_least_work_first(fleet):
    trace = generate_trace()[:400]
    fcfs, ours = (simulate(trace, workers=1, speedup=0.2, order=order, **fleet) for order in ("fcfs", "least_work"))
    assert (ours.order, ours.requests, ours.rejected) == ("least_work", 400, fcfs.rejected)
    assert ours.ttft_mean < 0.95 * fcfs.ttft_mean


def test_an_unknown_order_is_named():
    with pytest.raises(ConfigError, match="unknown order 'leastwrk'; it must be fcfs or least_work"):
        simulate(generate_trace()[:1], order="leastwrk")
