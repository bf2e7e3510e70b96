"""The order of work under vLLM's real scheduler, whose steps here have 16 tokens."""

import itertools
from concurrent.futures import Future

import pytest
from vllm.config import LoRAConfig
from vllm.sampling_params import StructuredOutputsParams

from radixlib import WorkQueue
from radixlib.integrations.vllm._order import LeastWorkFirst
from tests.support.vllm import connector
from tests.support.vllm.schedulers import FULL, STATE
from tests.support.vllm.traffic import (
    ADAPTERS,
    ask,
    assert_nothing_is_held,
    both_schedulers,
    each_manager,
    logged,
    play,
    send,
    start,
)

LONG = range(1000, 1150)


def roomy(manager, is_async=False, **setup):
    return start(manager, is_async, **{"blocks": 400, "max_num_batched_tokens": 16} | setup)


def step(engine):
    """The tokens that each request gets."""
    engine.step()
    return engine.last_step


def first_tokens(engine, *requests):
    """Their names, in the order in which they get their first token."""
    answered = {}
    while len(answered) < len(requests):
        engine.step()
        answered |= {request.request_id: None for request in requests if request.num_output_tokens}
    return list(answered)


@each_manager
@both_schedulers
def test_a_short_prompt_overtakes_a_half_computed_one_and_no_token_of_the_step_is_lost(manager, is_async):
    engine = roomy(manager, is_async)
    send(engine, "long", LONG)
    assert step(engine) == {"long": 16}
    send(engine, "short", range(6), 9)
    assert step(engine) == {"long": 10, "short": 6}
    assert step(engine) == {"long": 15, "short": 1}
    engine.drain()
    assert_nothing_is_held(engine)


@each_manager
def test_fcfs_keeps_vllms_own_order(manager):
    engine = roomy(manager, order="fcfs")
    long = send(engine, "long", LONG)
    engine.step()
    assert first_tokens(engine, long, send(engine, "short", range(6))) == ["long", "short"]


@each_manager
def test_it_is_the_uncached_work_that_counts(manager):
    engine = roomy(manager)
    ask(engine, range(140))
    cold = send(engine, "cold", range(500, 560))
    engine.step()
    waiting = [send(engine, "short", range(600, 620)), send(engine, "cached", range(145))]
    assert first_tokens(engine, cold, *waiting) == ["cached", "short", "cold"]


@each_manager
def test_a_waiting_prompt_moves_up_when_its_prefix_is_computed(manager):
    engine = roomy(manager)
    requests = [
        send(engine, "first", range(80)),
        send(engine, "other", range(500, 590)),
        send(engine, "kin", range(100)),
    ]
    assert first_tokens(engine, *requests) == ["first", "kin", "other"]


def test_chunks_stay_aligned_for_recurrent_layers():
    engine = roomy("advisor", layout=(STATE, FULL))
    long = send(engine, "long", LONG)
    engine.step()
    short = send(engine, "short", range(3))
    assert step(engine) == {"long": 12, "short": 3}
    assert first_tokens(engine, long, short) == ["short", "long"]


@each_manager
def test_a_prompt_does_not_overtake_one_that_computes_its_tokens(manager):
    engine = roomy(manager)
    send(engine, "long", LONG, 1)
    engine.step()
    send(engine, "same document", [*LONG[:120], 7], 1)
    engine.drain()
    assert engine.first_hits["same document"] == 120


@each_manager
def test_priorities_come_first(manager):
    engine = roomy(manager, policy="priority")
    running = send(engine, "running", range(300, 360), priority=1)
    engine.step()
    waiting = [send(engine, "short", range(4), priority=2), send(engine, "urgent", LONG, priority=0)]
    assert first_tokens(engine, running, *waiting) == ["urgent", "running", "short"]


@each_manager
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_flood_of_short_prompts_starves_nobody(manager, has_begun):
    engine, names = roomy(manager), itertools.count()
    long = send(engine, "long", LONG)
    if has_begun:
        engine.step()
    steps = 0
    while not long.num_output_tokens and steps < 1000:
        steps += 1
        while len(engine.scheduler.waiting) < 4:
            send(engine, name := next(names), range(2000 + 8 * name, 2008 + 8 * name), 1)
        engine.step()
    assert 100 < steps < 21 * len(LONG) / 16 + 5


@each_manager
def test_max_num_seqs_holds_and_a_full_batch_wastes_no_step(manager):
    engine = roomy(manager, max_num_seqs=2)
    for number, length in enumerate([150, 100, 50, 6]):
        send(engine, number, range(1000 * number, 1000 * number + length))
        assert sum(step(engine).values()) == 16
    assert [request.request_id for request in engine.scheduler.running] == ["0", "1"]


@each_manager
def test_nobody_overtakes_into_the_room_that_a_begun_prompt_needs(manager):
    engine = roomy(manager, blocks=45)
    send(engine, "long", LONG, 1)
    engine.step()
    send(engine, "shorter", range(60), 1)
    assert step(engine) == {"long": 16}
    engine.drain()
    assert engine.seen["preemptions"] == 0


@each_manager
def test_one_step_at_most_is_left_to_a_request_that_vllm_does_not_admit(manager):
    engine = roomy(manager, watermark=0.99)
    send(engine, "long", LONG)
    engine.step()
    send(engine, "short", range(20))
    assert [step(engine) for _ in range(3)] == [{}, {"long": 16}, {"long": 16}]


@each_manager
def test_no_more_adapters_run_than_vllm_has_room_for(manager):
    engine = roomy(manager)
    engine.scheduler.lora_config = LoRAConfig(max_loras=1)
    long = send(engine, "long", LONG, lora_request=ADAPTERS[0])
    engine.step()
    short = send(engine, "short", range(20), 30, lora_request=ADAPTERS[2])
    assert first_tokens(engine, long, short) == ["long", "short"]


@each_manager
def test_a_request_that_waits_for_its_grammar_holds_nobody_up(manager):
    engine = roomy(manager)
    send(engine, "long", LONG)
    engine.step()
    json = {"structured_outputs": StructuredOutputsParams(json_object=True)}
    send(engine, "grammar", range(6), sampling=json).structured_output_request.grammar = Future()
    assert step(engine) == {"long": 16}
    send(engine, "short", range(10, 16))
    assert step(engine) == {"long": 10, "short": 6}


def test_requests_whose_kv_another_engine_computes_keep_their_order():
    engine = roomy("advisor", parts={"kv_transfer_config": connector.CONFIG})
    engine.scheduler.connector.paused = True
    for name, prompt in ("long", LONG), ("short", range(9)):
        send(engine, name, prompt, sampling=connector.remote())
    send(engine, "local", range(300, 340))
    assert step(engine) == {"local": 16}
    assert [load[0].request_id for load in engine.scheduler.connector.loads] == ["long", "short"]
    engine.scheduler.connector.paused = False
    engine.drain()
    assert_nothing_is_held(engine)


class PatchableQueue(WorkQueue):
    pass


@each_manager
@pytest.mark.parametrize(
    ("owner", "method"), [(PatchableQueue, "plan"), (PatchableQueue, "advance"), (LeastWorkFirst, "_look_up")]
)
def test_an_order_that_fails_says_so_once_and_serves_by_arrival(manager, owner, method, monkeypatch):
    records = logged(monkeypatch)
    monkeypatch.setattr("radixlib.integrations.vllm._order.WorkQueue", PatchableQueue)
    engine = roomy(manager)
    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    play(engine, seed=1, count=40)
    assert [record.getMessage() for record in records if record.exc_info] == [
        "radixlib failed, and leaves the order of work to the engine from now on"
    ]
    assert first_tokens(engine, send(engine, "long", LONG), send(engine, "short", range(900, 920))) == ["long", "short"]
