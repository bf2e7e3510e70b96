"""vLLM's real scheduler with each manager, and a fake worker. Run by `make test-vllm`."""

import functools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVEventsConfig, SpeculativeConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from radixlib import CacheManager, RadixCache
from radixlib.integrations.vllm import _advisor, _leases
from tests.support.vllm.fake_worker import VOCABULARY, FakeEngine, WrongPage, greedy
from tests.support.vllm.schedulers import hasher_for, make_config, make_request, make_scheduler, model_output

MANAGERS = ["advisor", "leases"]
BLOCK = 4
ADAPTERS = [LoRARequest("a", 1, "/a"), LoRARequest("a", 2, "/other-weights"), LoRARequest("b", 3, "/a")]
SETUPS = {
    "plain": {},
    "priority": {"policy": "priority", "scheduler_reserve_full_isl": False, "long_prefill_token_threshold": 9},
    "watermark": {"watermark": 0.2, "scheduler_reserve_full_isl": False},
    "drafts": {"drafts": 3},
    "lookahead": {"drafts": 2, "lookahead": 5},
    "no caching": {"caching": False},
}

each_manager = pytest.mark.parametrize("manager", MANAGERS)
both_schedulers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def start(manager, is_async=False, *, eviction="adaptive", blocks=48, events=False, **setup):
    """An engine with that manager, or with the stock one for None."""
    drafts, lookahead, caching = setup.pop("drafts", 0), setup.pop("lookahead", 0), setup.pop("caching", True)
    parts = {}
    if drafts:
        parts["speculative_config"] = SpeculativeConfig(model="ngram", num_speculative_tokens=drafts)
    if events:
        parts["kv_events_config"] = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    options = manager and {"manager": manager, "eviction": eviction}
    config = make_config(options, blocks=blocks, block_size=BLOCK, caching=caching, scheduling=setup, **parts)
    config.scheduler_config.async_scheduling = is_async
    scheduler = make_scheduler(config)
    scheduler.num_lookahead_tokens = lookahead
    scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager = 1000, EncoderCacheManager(10_000)
    engine = FakeEngine(scheduler, in_flight=2 if is_async else 1)
    engine.events = []
    scheduler.kv_event_publisher.publish = lambda batch: engine.events.extend(batch.events)
    return engine


def send(engine, name, prompt, answer_len=3, **options):
    request = make_request(name, prompt and list(prompt), answer_len, hasher_for(engine.scheduler), **options)
    engine.scheduler.add_request(request)
    return request


def ask(engine, prompt, answer_len=3, **options):
    """The tokens that a request hits when it runs alone."""
    name = send(engine, f"alone{len(engine.first_hits)}", prompt, answer_len, **options).request_id
    engine.drain()
    return engine.first_hits[name]


def image(identity, offset, length):
    position = PlaceholderRange(offset=offset, length=length)
    identifier = f"{identity}:{length}"
    return MultiModalFeatureSpec(
        data=MultiModalKwargsItem.dummy(), modality="image", identifier=identifier, mm_position=position
    )


def play(engine, seed, count=150):
    """Repeats, follow-ups and near misses. Equal tokens come with other salts, adapters, images and embeddings."""
    rng, earlier = random.Random(seed), [[1] * 2 * BLOCK]
    for number in range(count):
        prompt = rng.choice(earlier[-12:])[: rng.choice([7, 16, 24, 40, 70])]
        if rng.random() < 0.5:
            prompt = prompt + rng.choices(range(VOCABULARY), k=rng.randrange(1, 30))
        if rng.random() < 0.5:
            prompt = prompt[: max(BLOCK, len(prompt) - len(prompt) % BLOCK)]
        options = rng.choice(
            [
                *[{}] * 6,
                {"cache_salt": rng.choice("ab")},
                {"lora_request": rng.choice(ADAPTERS)},
                {"mm_features": [image(rng.choice("xy"), rng.choice([1, 3]), min(6, len(prompt) - 3))]},
                {"prompt_embeds": torch.tensor(prompt)[:, None] + rng.choice([0.0, 0.5])},
                {"sampling": {"skip_reading_prefix_cache": True}},
            ]
        )
        answer_len, tokens = rng.choice([1, 4, 9, 30]), None if "prompt_embeds" in options else prompt
        request = send(engine, number, tokens, answer_len, priority=rng.randrange(4), arrival_time=number, **options)
        earlier.append(prompt if options else greedy(request, answer_len)[0])
        for _ in range(rng.choice([0, 0, 1, 4, 12])):
            engine.step()
        if rng.random() < 0.08:
            engine.scheduler.finish_requests(str(number - rng.randrange(3)), RequestStatus.FINISHED_ABORTED)
        if rng.random() < 0.01:
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()


def assert_nothing_is_held(engine):
    scheduler = engine.scheduler
    assert scheduler.kv_cache_manager.usage == 0
    if hasattr(scheduler, "advisor"):
        tree, pool = scheduler.advisor.ranking.tree, scheduler.kv_cache_manager.block_pool
        tree.check()
        assert tree.protected_size == 0
        assert len(pool.free_block_queue.get_all_free_blocks()) == pool.num_gpu_blocks - 1
    else:
        scheduler.kv_cache_manager.manager.check()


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


@both_schedulers
def test_the_worker_reads_a_wrong_page_without_stable_slots(is_async, monkeypatch):
    unstable = functools.partial(CacheManager, stable_slots=False)
    monkeypatch.setattr(_leases, "CacheManager", unstable)
    with pytest.raises(WrongPage):
        play(start("leases", is_async), seed=f"plain{is_async}", count=300)


@each_manager
@both_schedulers
@pytest.mark.parametrize("setup", ["plain", "drafts"])
def test_hits_are_the_stock_caches_while_nothing_is_evicted(manager, is_async, setup):
    ours, stock = (start(one, is_async, blocks=4000, **SETUPS[setup]) for one in (manager, None))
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
    engine = start(
        manager, blocks=8, policy="priority", scheduler_reserve_full_isl=False, long_prefill_token_threshold=8
    )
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
    engine = start(manager, is_async)
    session = send(engine, "session", range(7), 5, resumable=True)
    for chunk in ([9] * 6, [8] * 3):
        engine.drain()
        send(engine, "session", chunk, 6, resumable=True)
    engine.drain()
    tokens = session.all_token_ids[:]
    engine.scheduler.finish_requests("session", RequestStatus.FINISHED_ABORTED)
    assert ask(engine, tokens) == (len(tokens) - 1) // BLOCK * BLOCK
    assert_nothing_is_held(engine)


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


@each_manager
@pytest.mark.parametrize(
    ("marker", "answer", "ending"),
    [
        ("<tool_call>", [7, 1, 2], ("tool_call", 3)),
        ("[TOOL_CALLS]", [1, 7, 2], ("tool_call", 3)),
        ("<tool_call>", [1, 2], ("end_of_turn", 2)),
        ("<think>", [7, 2], (None, 2)),
        ("<tool_call>", [7, 1, 1, 1], (None, 4)),
        ("<tool_call>", [7], (None, None)),
    ],
    ids=["tool call", "another family's", "end of turn", "no marker", "cut short", "aborted"],
)
def test_the_cache_is_told_how_a_turn_ended(manager, marker, answer, ending, monkeypatch):
    endings = []
    for module, cache in (_advisor, RadixCache), (_leases, CacheManager):
        monkeypatch.setattr(module, cache.__name__, lambda *a, cache=cache, **k: Watched(cache(*a, **k), endings))
    tokenizer = SimpleNamespace(all_special_tokens=["</s>"], all_special_ids=[2], get_added_vocab=lambda: {marker: 7})
    scheduler = make_scheduler(make_config({"manager": manager}), tokenizer=tokenizer)
    scheduler.add_request(make_request("turn", [*range(9)], 4, hasher_for(scheduler), {"stop_token_ids": [2]}))
    for token in answer:
        scheduler.update_from_output(scheduler.schedule(), model_output({"turn": [token]}))
    scheduler.finish_requests("turn", RequestStatus.FINISHED_ABORTED)
    assert endings == [ending]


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


@both_schedulers
def test_leases_announce_the_blocks_that_the_stock_cache_does(is_async):
    ours, stock = (start(manager, is_async, blocks=4000, events=True) for manager in ("leases", None))
    for engine in (ours, stock):
        play(engine, seed=4)
        ask(engine, range(9))
        ask(engine, range(9), sampling={"extra_args": {"kv_cache_report_mode": "full"}})
    assert len(announced(stock.events)[0]) > 50
    assert announced(ours.events)[0] == announced(stock.events)[0]
    assert ours.events[-1] == stock.events[-1]


@pytest.mark.parametrize("setup", ["plain", "priority"])
def test_the_events_of_leases_add_up_to_what_is_cached(setup):
    engine = start("leases", events=True, **SETUPS[setup])
    play(engine, seed=5, count=300)
    _, copies = announced([*engine.events, *engine.scheduler.kv_cache_manager.take_events()])
    assert set(copies.values()) == {1}
    assert len(copies) * BLOCK == engine.scheduler.kv_cache_manager.manager.cache.total_size
