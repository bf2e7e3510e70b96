"""vLLM's real scheduler with each manager, and a fake worker. Run by `make test-vllm`."""

import functools
import importlib
from collections import Counter
from types import SimpleNamespace

import pytest
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import RequestStatus

from radixlib import CacheManager, RadixCache
from radixlib.integrations.vllm import _ranking
from tests.support.vllm.fake_worker import WrongPage
from tests.support.vllm.schedulers import RELEASE, hasher_for, make_config, make_request, make_scheduler, model_output
from tests.support.vllm.traffic import (
    BLOCK,
    SETUPS,
    ask,
    assert_nothing_is_held,
    both_schedulers,
    each_manager,
    logged,
    needs_leases,
    play,
    send,
    start,
)

LEASES_MODULE = "radixlib.integrations.vllm._leases"  # which older releases cannot import


@each_manager
@both_schedulers
@pytest.mark.parametrize("setup", SETUPS)
def test_every_page_that_is_read_is_the_requests_own(manager, is_async, setup):
    engine = start(manager, is_async, **SETUPS[setup])
    play(engine, seed=f"{setup}{is_async}", count=300)
    assert_nothing_is_held(engine)
    assert engine.seen["preemptions"] > 0
    assert (sum(engine.first_hits.values()) > 500) == (setup != "no caching")
    assert bool(engine.seen["rejected drafts"]) == ("drafts" in SETUPS[setup])


@each_manager
@pytest.mark.parametrize("eviction", ["lru", "mru", "fifo", "filo", "lfu", "priority", {"name": "slru"}], ids=str)
def test_any_policy_is_safe(manager, eviction):
    engine = start(manager, eviction=eviction)
    play(engine, seed=1, count=80)
    assert_nothing_is_held(engine)


@each_manager
def test_steps_may_overlap_as_with_pipeline_parallelism(manager):
    engine = start(manager)
    engine.in_flight = 3
    play(engine, seed=2)
    assert_nothing_is_held(engine)


@needs_leases
@both_schedulers
def test_the_worker_reads_a_wrong_page_without_stable_slots(is_async, monkeypatch):
    unstable = functools.partial(CacheManager, stable_slots=False)
    monkeypatch.setattr(f"{LEASES_MODULE}.CacheManager", unstable)
    with pytest.raises(WrongPage):
        play(start("leases", is_async), seed=f"plain{is_async}", count=300)


@each_manager
@both_schedulers
@pytest.mark.parametrize("setup", ["plain", "drafts"])
def test_hits_are_the_stock_caches_while_nothing_is_evicted(manager, is_async, setup):
    ours, stock = (start(one, is_async, order="fcfs", blocks=4000, **SETUPS[setup]) for one in (manager, None))
    for engine in (ours, stock):
        play(engine, seed=3)
    assert ours.first_hits == stock.first_hits


@each_manager
@pytest.mark.parametrize(("eviction", "kept"), [("lru", [0, 8]), ("mru", [8, 0]), ("priority", [8, 0])])
def test_the_policy_chooses_the_victim(manager, eviction, kept):
    older, newer = range(10, 19), range(20, 29)
    for prompt, expected in zip([older, newer], kept, strict=True):
        engine = start(manager, eviction=eviction, blocks=8)
        ask(engine, older, 1, priority=-(2**63))
        ask(engine, newer, 1, priority=2**64 - 1)
        ask(engine, range(30, 49), 1)
        assert ask(engine, prompt, 1) == expected


@each_manager
def test_a_request_is_counted_once_however_long_it_waits_or_often_it_is_preempted(manager):
    engine = start(manager, blocks=20)
    requests = [send(engine, number, range(number, number + 20), 30) for number in range(6)]
    engine.drain()
    assert any(request.num_preemptions for request in requests)
    cache = (
        engine.scheduler.advisor.ranking.tree
        if manager == "advisor"
        else engine.scheduler.kv_cache_manager.manager.cache
    )
    assert cache.stats().requests == 6


@each_manager
def test_blocks_that_were_scheduled_but_never_computed_are_not_served(manager):
    setup = {"policy": "priority", "scheduler_reserve_full_isl": False, "long_prefill_token_threshold": 8}
    engine = start(manager, blocks=8, order="fcfs", **setup)
    send(engine, "waits", [0], 1, priority=9, arrival_time=2)  # a lone request would not be cut into chunks
    victim = send(engine, "victim", range(26), 1, priority=5, arrival_time=0)
    engine.step()
    send(engine, "urgent", range(30, 46), 1, priority=0, arrival_time=1)
    engine.drain()
    assert victim.num_preemptions


@each_manager
def test_a_long_prompt_that_is_computed_again_fits_beside_its_cached_copy(manager):
    engine = start(manager, blocks=41, max_num_batched_tokens=16)
    ask(engine, range(150))
    assert ask(engine, range(150), sampling={"skip_reading_prefix_cache": True}) == 0
    assert ask(engine, range(150)) == 148


@each_manager
@both_schedulers
def test_streamed_input_continues_its_blocks(manager, is_async):
    hits = []
    for engine in start(None, is_async), start(manager, is_async):
        session = send(engine, "session", range(7), 5, resumable=True)
        for chunk in ([9] * 6, [8] * 3):
            engine.drain()
            send(engine, "session", chunk, 6, resumable=True)
        engine.drain()
        tokens = session.all_token_ids[:]
        engine.scheduler.finish_requests("session", RequestStatus.FINISHED_ABORTED)
        hits.append(ask(engine, tokens))
        assert_nothing_is_held(engine)
    # vLLM 0.30 keeps the hash of a block whose last token the next input has replaced, so its own hits end there.
    assert hits[1] == (hits[0] if RELEASE == (0, 30) else (len(tokens) - 1) // BLOCK * BLOCK)


@each_manager
def test_a_flush_is_refused_while_a_request_runs(manager):
    engine = start(manager)
    send(engine, "running", range(9), 9)
    engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    engine.drain()
    assert ask(engine, range(9)) == 8
    assert engine.scheduler.reset_prefix_cache()
    assert ask(engine, range(9)) == 0


class Watched:
    """Passes each call on, and notes the endings among them."""

    def __init__(self, inner, endings):
        self.inner, self.endings = inner, endings

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def acquire(self, *args, **options):
        return Watched(self.inner.acquire(*args, **options), self.endings)

    def release(self, outcome, answer_len, finished):
        self.endings.append((outcome, answer_len))
        self.inner.release(outcome, answer_len=answer_len, finished=finished)

    def insert(self, *args, **options):
        if "outcome" in options:
            self.endings.append((options["outcome"], options["answer_len"]))
        return self.inner.insert(*args, **options)


JSON = {"structured_outputs": StructuredOutputsParams(json_object=True)}


@each_manager
@pytest.mark.parametrize(
    ("marker", "answer", "more", "ending"),
    [
        pytest.param("<tool_call>", [7, 1, 2], {}, ("tool_call", 3), id="tool call"),
        pytest.param("[TOOL_CALLS]", [1, 7, 2], {}, ("tool_call", 3), id="another family's"),
        pytest.param("<tool_call>", [1, 2], {}, ("end_of_turn", 2), id="end of turn"),
        pytest.param("<think>", [7, 2], {}, (None, 2), id="no marker"),
        pytest.param("<tool_call>", [7, 1, 1, 1], {}, (None, 4), id="cut short"),
        pytest.param("<tool_call>", [7], {}, (None, None), id="aborted"),
        pytest.param("<tool_call>", [1, 5, 1], {"stop": ["5"]}, (None, 3), id="stop string"),
        pytest.param("<tool_call>", [7, 5], {"stop": ["5"]}, ("tool_call", 2), id="stop string after a call"),
        pytest.param("<tool_call>", [7, 1], {"stop": ["5"]}, (None, None), id="aborted before its stop string"),
        pytest.param("<|python_tag|>", [1, 2], {}, (None, 2), id="calls may have no token"),
        pytest.param("<|python_tag|>", [7, 2], {}, ("tool_call", 2), id="a built-in tool"),
        pytest.param("<function_call>", [1, 2], {}, (None, 2), id="a token that the template lacks"),
        pytest.param("<tool_call>", [1, 2], JSON, (None, 2), id="a grammar may force a call"),
    ],
)
def test_the_cache_is_told_how_a_turn_ended(manager, marker, answer, more, ending, monkeypatch):
    endings = []
    module, cache = (
        (_ranking, RadixCache) if manager == "advisor" else (importlib.import_module(LEASES_MODULE), CacheManager)
    )
    tokenizer = SimpleNamespace(
        all_special_tokens=["</s>"],
        all_special_ids=[2],
        get_added_vocab=lambda: {marker: 7},
        chat_template="<tool_call> [TOOL_CALLS] <|python_tag|>",
        decode=lambda tokens, skip_special_tokens: " ".join(map(str, tokens)),
    )
    monkeypatch.setattr(module, cache.__name__, lambda *a, **k: Watched(cache(*a, **k), endings))
    scheduler = make_scheduler(make_config({"manager": manager}), tokenizer=tokenizer)
    request = make_request("turn", [*range(9)], 4, hasher_for(scheduler), {"stop_token_ids": [2], **more})
    grammar, request.structured_output_request = request.structured_output_request, None  # no grammar is compiled here
    request.status = RequestStatus.WAITING
    scheduler.add_request(request)
    free = scheduler.kv_cache_manager.free
    scheduler.kv_cache_manager.free = lambda one: (setattr(one, "structured_output_request", grammar), free(one))
    for token in answer:
        scheduler.update_from_output(scheduler.schedule(), model_output({"turn": [token]}))
    scheduler.finish_requests("turn", RequestStatus.FINISHED_ABORTED)
    assert endings == [ending]


@each_manager
def test_the_log_says_what_adaptive_gains(manager, monkeypatch):
    """A loop of prompts that is a little too long for the pool has no hits under LRU."""
    records = logged(monkeypatch)
    monkeypatch.setattr("radixlib.integrations._gain_log._FIRST_REPORT", 600)
    engine = start(manager, blocks=41)
    hits = sum(ask(engine, range(100 * (number % 12), 100 * (number % 12) + 17), 1) for number in range(600))
    (record,) = [record for record in records if "gain over LRU" in record.msg]
    assert hits > 1000
    assert record.args[1] == pytest.approx(hits, rel=0.3) and record.args[2] == 600


@each_manager
def test_vllms_estimate_of_a_waiting_prefill_sees_the_cache(manager):
    engine = start(manager)
    if not hasattr(engine.scheduler, "prefill_estimator"):
        pytest.skip("from vLLM 0.36")
    ask(engine, range(9))
    assert engine.scheduler.prefill_estimator.num_prefill_tokens(send(engine, "waits", range(11))) == 3


def announced(events):
    """Each announced block with all that was said of it, and how many copies of it there are."""
    copies, described = Counter(), {}
    for event in events:
        if isinstance(event, AllBlocksCleared):
            copies.clear()
        elif isinstance(event, BlockRemoved):
            assert all(copies[block] > 0 for block in event.block_hashes)
            copies.subtract(event.block_hashes)
        elif isinstance(event, BlockStored):
            copies.update(event.block_hashes)
            parents = [event.parent_block_hash, *event.block_hashes]
            for place, block in enumerate(event.block_hashes):
                tokens = list(event.token_ids[place * BLOCK : (place + 1) * BLOCK])
                source = (event.lora_name, event.medium, event.group_idx, event.kv_cache_spec_kind)
                described[block] = (parents[place], tokens, event.extra_keys[place], source)
    return {block: described[block] for block in +copies}, +copies


@needs_leases
@both_schedulers
def test_leases_announce_the_blocks_that_the_stock_cache_does(is_async):
    ours, stock = (start(manager, is_async, order="fcfs", blocks=4000, events=True) for manager in ("leases", None))
    for engine in (ours, stock):
        play(engine, seed=4)
        ask(engine, range(9))
        ask(engine, range(9), sampling={"extra_args": {"kv_cache_report_mode": "full"}})
    assert len(announced(stock.events)[0]) > 50
    assert announced(ours.events)[0] == announced(stock.events)[0]
    assert ours.events[-1] == stock.events[-1]


@needs_leases
@pytest.mark.parametrize("setup", ["plain", "priority"])
def test_the_events_of_leases_add_up_to_what_is_cached(setup):
    engine = start("leases", events=True, **SETUPS[setup])
    play(engine, seed=5, count=300)
    _, copies = announced([*engine.events, *engine.scheduler.kv_cache_manager.take_events()])
    assert set(copies.values()) == {1}
    assert len(copies) * BLOCK == engine.scheduler.kv_cache_manager.manager.cache.total_size


@needs_leases
def test_a_look_up_finds_the_cached_start_of_the_tokens_that_a_request_has_by_then():
    scheduler, cached = start("leases").scheduler, list(range(1, 20 * BLOCK + 1))
    leases = scheduler.kv_cache_manager
    with leases.manager.acquire(cached) as lease:
        lease.commit(len(cached))
    for blocks in (0, 1, 2, 7, 8, 9, 20):
        prompt = cached[: blocks * BLOCK] + [0] * (21 - blocks) * BLOCK
        request = make_request("waiting", prompt, 1, hasher_for(scheduler))
        assert leases.get_num_cached_tokens(request) == blocks * BLOCK
    request = make_request("preempted", cached[:BLOCK], 5 * BLOCK, hasher_for(scheduler))
    assert leases.get_num_cached_tokens(request) == 0
    request.append_output_token_ids(cached[BLOCK : 2 * BLOCK + 1])
    assert leases.get_num_cached_tokens(request) == 2 * BLOCK
