"""Engines of vLLM's real scheduler and a fake worker, and requests to send them."""

import logging
import random
from logging.handlers import BufferingHandler

import pytest
import torch
from vllm.config import KVEventsConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.request import RequestStatus

from tests.support.vllm.connector import remote
from tests.support.vllm.fake_worker import VOCABULARY, FakeEngine, greedy
from tests.support.vllm.schedulers import FULL, RELEASE, hasher_for, make_config, make_request, make_scheduler

BLOCK = 4
# vLLM 0.30's own hashes take an adapter for any other adapter or salt of the same name.
RELOADED, SALTS = ("a", "ab") if RELEASE > (0, 30) else ("c", "de")
ADAPTERS = [LoRARequest("a", 1, "/a"), LoRARequest(RELOADED, 2, "/other-weights"), LoRARequest("b", 3, "/a")]
SETUPS = {
    "plain": {},
    "priority": {"policy": "priority", "scheduler_reserve_full_isl": False, "long_prefill_token_threshold": 9},
    "watermark": {"watermark": 0.2, "scheduler_reserve_full_isl": False},
    "drafts": {"drafts": 3},
    "lookahead": {"drafts": 2, "lookahead": 5},
    "no caching": {"caching": False},
}

needs_leases = pytest.mark.skipif(RELEASE < (0, 32), reason="`leases` does not run on this release")
each_manager = pytest.mark.parametrize("manager", ["advisor", pytest.param("leases", marks=needs_leases)])
both_schedulers = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def start(manager, is_async=False, *, eviction="adaptive", order="least_work", blocks=48, layout=(FULL,), **setup):
    """An engine with that manager, or with the stock one for None."""
    drafts, lookahead, caching = setup.pop("drafts", 0), setup.pop("lookahead", 0), setup.pop("caching", True)
    retention, parts = setup.pop("retention", 0), setup.pop("parts", {}).copy()
    if drafts:
        parts["speculative_config"] = SpeculativeConfig(model="ngram", num_speculative_tokens=drafts)
    if setup.pop("events", False):
        parts["kv_events_config"] = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    options = manager and {"manager": manager, "eviction": eviction, "order": order}
    config = make_config(options, blocks=blocks, block_size=BLOCK, caching=caching, scheduling=setup, **parts)
    config.scheduler_config.async_scheduling = is_async
    scheduler = make_scheduler(config, layout, retention=retention)
    scheduler.num_lookahead_tokens = lookahead
    scheduler.max_num_encoder_input_tokens, scheduler.encoder_cache_manager = 1000, EncoderCacheManager(10_000)
    engine = FakeEngine(scheduler, 2 if is_async else 1, layout)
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
                {"cache_salt": rng.choice(SALTS)},
                {"lora_request": rng.choice(ADAPTERS)},
                {"mm_features": [image(rng.choice("xy"), rng.choice([1, 3]), min(6, len(prompt) - 3))]},
                {"prompt_embeds": torch.tensor(prompt)[:, None] + rng.choice([0.0, 0.5])},
                {"sampling": {"skip_reading_prefix_cache": True}},
                *[{"sampling": remote()}] * 4 * (engine.scheduler.connector is not None),
            ]
        )
        answer_len, tokens = rng.choice([1, 4, 9, 30]), None if "prompt_embeds" in options else prompt
        request = send(engine, number, tokens, answer_len, priority=rng.randrange(4), arrival_time=number, **options)
        earlier.append(prompt if options else greedy(request, answer_len)[0])
        for _ in range(rng.choice([0, 0, 1, 4, 12])):
            engine.step()
        if rng.random() < 0.08:
            engine.scheduler.finish_requests(str(number - rng.randrange(3)), RequestStatus.FINISHED_ABORTED)
        if rng.random() < 0.01 and engine.scheduler.connector is None:
            assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.drain()


def assert_nothing_is_held(engine):
    scheduler = engine.scheduler
    assert scheduler.kv_cache_manager.usage == 0
    if hasattr(scheduler, "order"):
        assert not scheduler.order.advice.has_failed and not scheduler.order.queue
        assert not any(map(scheduler.order.queue.knows, engine.requests))
    if hasattr(scheduler, "advisor"):
        assert not scheduler.advisor.advice.has_failed
        tree, pool = scheduler.advisor.ranking.tree, scheduler.kv_cache_manager.block_pool
        tree.check()
        assert tree.protected_size == 0
        assert len(pool.free_block_queue.get_all_free_blocks()) == pool.num_gpu_blocks - 1
    elif hasattr(scheduler.kv_cache_manager, "manager"):
        scheduler.kv_cache_manager.manager.check()


def logged(monkeypatch):
    """A list that gets the plug-in's log records."""
    logger, handler = logging.getLogger("vllm.radixlib"), BufferingHandler(1000)
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    return handler.buffer
