"""The advisor under SGLang's real scheduler. These also run on the oldest release that it is tested with."""

import logging
import random
from logging.handlers import BufferingHandler

import pytest

from radixlib import ReturnModel
from tests.support.sglang.engine import Engine, Request, as_on_a_gpu, sampling
from tests.support.sglang.flags import ADVISOR, HOST_TIER, RADIXLIB
from tests.support.sglang.models import DENSE, GPT_OSS, QWEN3_5
from tests.support.sglang.worker import CheckingWorker, answer_to, chats, traffic

# isort: split
from sglang.srt.managers import scheduler
from sglang.srt.mem_cache.evict_policy import LRUStrategy

from radixlib.integrations.sglang import _advisor, _ranks

SHAPE = "--page-size 16 --context-length 1024 --max-running-requests 4 --disable-overlap-schedule"
LAYOUTS = {
    "window": (GPT_OSS, "--max-total-tokens 6400"),
    "small window pool": (GPT_OSS, "--max-total-tokens 64000 --swa-full-tokens-ratio 0.025"),
    "recurrent": (QWEN3_5, "--max-total-tokens 25600 --max-mamba-cache-size 200"),
    "few states": (QWEN3_5, "--max-total-tokens 256000 --max-mamba-cache-size 40"),
    "host tier": (DENSE, f"--max-total-tokens 3200 {HOST_TIER}"),
    "all tiers": (QWEN3_5, f"--max-total-tokens 12800 --max-mamba-cache-size 40 {HOST_TIER}"),
}
TIGHT = "--context-length 256 --chunked-prefill-size 32 --max-running-requests 6 --max-total-tokens 512"


@pytest.fixture(autouse=True)
def gpu_paths(monkeypatch):
    as_on_a_gpu(monkeypatch)


@pytest.fixture
def records(monkeypatch):
    logger, handler = logging.getLogger("sglang.radixlib"), BufferingHandler(1000)
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: True)
    return handler.buffer


def hits(engine, requests, at_once=4):
    replies = engine.run(requests, at_once=at_once)
    assert not any(reply.aborted for reply in replies)
    engine.cache.sanity_check()
    assert not (hasattr(engine.cache, "advisor") and engine.cache.advisor.advice.has_failed)
    return [reply.cached_tokens for reply in replies]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_flag_gives_more_hits_than_the_stock_cache_has(layout):
    model, pools = LAYOUTS[layout]
    requests = chats(700, block=64 if model is QWEN3_5 else 16)
    scale = "--context-length 4096" if model is QWEN3_5 else ""
    stock, ours = (sum(hits(Engine(f"{SHAPE} {pools} {scale} {flags}", model), requests)) for flags in ("", RADIXLIB))
    assert ours > 1.15 * stock > 0


@pytest.mark.parametrize("flags", ["--page-size 1", "--page-size 4 --disable-overlap-schedule --schedule-policy lpm"])
def test_every_page_is_right_through_eviction_retraction_and_aborts(flags, monkeypatch):
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    monkeypatch.setattr(scheduler, "TEST_RETRACT_INTERVAL", 7)
    monkeypatch.setattr(_advisor, "_MANY_LEAVES", 4)
    engine, requests = Engine(f"{TIGHT} {ADVISOR} {flags}"), traffic(150, aborts=True)
    CheckingWorker(engine)
    replies = engine.run(requests, at_once=10)
    for request, reply in zip(requests, replies, strict=True):
        assert reply.answer == answer_to(request)[: len(reply.answer) if reply.aborted else None]
    assert any(reply.retractions for reply in replies) and sum(reply.cached_tokens for reply in replies)
    assert not engine.cache.advisor.advice.has_failed
    engine.cache.sanity_check()


class ShuffledSet(set):
    """Nodes hash by their addresses, so each rank's sets have an order of their own."""

    def __iter__(self):
        return iter(self.rng.sample(items := list(super().__iter__()), len(items)))


@pytest.mark.parametrize("layout", ["window", "all tiers"])
def test_every_rank_chooses_the_same_victims(layout):
    model, pools = LAYOUTS[layout]
    requests, results = chats(300, block=64 if model is QWEN3_5 else 16), []
    for rank in range(2):
        engine = Engine(f"{SHAPE} {pools} --context-length 4096 {RADIXLIB}", model)
        core = engine.cache.tree_core
        core.evictable_device_leaves, core.evictable_host_leaves = ShuffledSet(), ShuffledSet()
        core.evictable_device_leaves.rng = core.evictable_host_leaves.rng = random.Random(rank)
        results.append((hits(engine, requests), engine.scheduler.req_to_token_pool.req_to_token.tolist()))
    assert results[0] == results[1]


def test_a_scan_does_not_flush_what_has_come_back():
    hot = [Request([number] * 160, 1) for number in (1, 2)]
    scan = [Request([number] * 160, 1) for number in range(10, 70)]
    for flags, expected in ("", 0), (ADVISOR, 144):
        engine = Engine(f"{SHAPE} --max-total-tokens 1600 {flags}")
        assert hits(engine, hot * 2 + scan + hot, at_once=1)[-2:] == [expected] * 2


@pytest.mark.parametrize("flags", [RADIXLIB, f"{RADIXLIB} --radix-eviction-policy adaptive", ADVISOR])
def test_the_prefixes_of_waiting_requests_are_refreshed(flags):
    engine, touched = Engine(f"{SHAPE} --max-total-tokens 1600 --max-running-requests 1 {flags}"), []
    touch, match = engine.cache.touch_prefix, engine.cache.match_prefix
    engine.cache.touch_prefix = lambda key: touched.append(len(key)) or touch(key)
    engine.cache.match_prefix = lambda params: touched.append(len(params.key)) or match(params)
    requests = [Request([1] * 40, 30), *(Request([number] * 100, 30) for number in range(2, 5)), Request([9] * 300, 1)]
    engine.run(requests, at_once=5)
    assert touched.index(next(length for length in touched if length > 200)) < 8


class Listener:
    """A model that notes what it is told."""

    def __init__(self, page_size):
        self.model, self.requests, self.endings = ReturnModel(page_size), 0, []

    def __getattr__(self, name):
        return getattr(self.model, name)

    def observe(self, *arguments, **options):
        self.requests += 1
        return self.model.observe(*arguments, **options)

    def end(self, visit, outcome, answer_len):
        self.endings.append((outcome, answer_len))


def test_each_request_is_observed_once_and_each_answer_reported_once(monkeypatch):
    monkeypatch.setattr(_advisor, "ReturnModel", Listener)
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    engine = Engine(f"{TIGHT} {ADVISOR}")
    stops = {"sampling_params": sampling(9, ignore_eos=False, stop_token_ids=[1])}
    requests = [
        Request([2] * 70, 0, stops),
        Request([3] * 70, 25),
        Request([4] * 70, 24),
        Request([5], 99, abort_after=15),
    ]
    assert any(reply.retractions for reply in engine.run(requests, at_once=4))
    model = engine.cache.advisor.model
    assert (model.requests, sorted(model.endings)) == (4, [(None, 1), (None, 24), (None, 25)])


def test_a_flush_forgets_the_prefixes_and_the_advice_goes_on():
    model, pools = LAYOUTS["small window pool"]
    engine, requests = Engine(f"{SHAPE} {pools} {RADIXLIB}", model), chats(150)
    hits(engine, requests)
    assert engine.scheduler.flush_cache()
    again = hits(engine, requests)
    assert again[0] == 0 < sum(again)


@pytest.mark.parametrize(
    ("owner", "name"), [(_advisor.Advisor, "_path_to"), (_ranks.Ranks, "_worth"), (_advisor, "_stamp_upper_half")]
)
def test_an_advisor_that_fails_says_so_once_and_the_engine_goes_on(owner, name, monkeypatch, records):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    engine, requests = Engine(f"{TIGHT} {ADVISOR}"), traffic(60)
    CheckingWorker(engine)
    assert [reply.answer for reply in engine.run(requests, at_once=5)] == list(map(answer_to, requests))
    failures = [record.getMessage() for record in records if record.exc_info]
    assert failures == ["radixlib failed, and leaves the order of eviction to the engine from now on"]


def test_an_advisor_that_is_never_asked_says_so(records):
    engine = Engine(f"{TIGHT} {ADVISOR}")
    engine.cache.tree_core.eviction_strategy = LRUStrategy()
    engine.run(traffic(60))
    assert ["without asking" in str(record.exc_info[1]) for record in records if record.exc_info] == [True]


@pytest.mark.parametrize("flags", [RADIXLIB, ADVISOR])
def test_the_log_says_what_adaptive_gains(flags, monkeypatch, records):
    """A loop of prompts that is a little too long for the pool has no hits under LRU."""
    monkeypatch.setattr("radixlib.integrations._gain_log._FIRST_REPORT", 1200)
    requests = [Request([1 + number % 14] * 160 + [0], 1) for number in range(1200)]
    cached = sum(reply.cached_tokens for reply in Engine(f"{SHAPE} --max-total-tokens 1600 {flags}").run(requests))
    (record,) = [record for record in records if "gain over LRU" in record.msg]
    assert cached > 10_000 and record.args[1] == pytest.approx(cached, rel=0.3)
