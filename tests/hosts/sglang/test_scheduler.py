"""The backend under SGLang's real scheduler, with SGLang's own cache as the oracle."""

import copy
from array import array

import pytest
import torch
from sglang.srt.managers import scheduler
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.managers.schedule_policies.policy import SchedulePolicy
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.multimodal.modality import Modality

from radixlib.integrations.sglang._cache import RadixlibCache
from tests.support.sglang.engine import Engine, Request, change_cache_params, sampling
from tests.support.sglang.flags import ADAPTIVE, RADIXLIB
from tests.support.sglang.worker import IMAGES, CheckingWorker, WrongPage, answer_to, traffic

SHAPE = "--context-length 256 --chunked-prefill-size 32 --max-running-requests 6"
ROOMY = f"{SHAPE} --max-total-tokens 16000"
TIGHT = f"{SHAPE} --max-total-tokens 512"


@pytest.fixture(autouse=True)
def leak_check_after_each_step(monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY", "1")


def serve(flags, requests, *, at_once=10, draft=False):
    """The engine and its replies, each of which was the right one."""
    engine = Engine(flags)
    CheckingWorker(engine, draft=draft)
    if isinstance(engine.cache, RadixlibCache):
        engine.after_step = engine.cache.tree.check
    replies = engine.run(requests, at_once=at_once)
    for request, reply in zip(requests, replies, strict=True):
        expected = answer_to(request)
        assert reply.answer == (expected[: len(reply.answer)] if reply.aborted else expected)
    assert engine.cache.protected_size() == 0
    return engine, replies


def assert_no_page_is_lost(engine):
    allocator = engine.scheduler.token_to_kv_pool_allocator
    engine.cache.evict(EvictParams(allocator.size))
    assert sorted(allocator.free_pages.tolist()) == list(range(1, allocator.size // allocator.page_size + 1))


def cached(replies):
    return [reply.cached_tokens for reply in replies]


@pytest.mark.parametrize("eagle", [False, True])
@pytest.mark.parametrize("flags", ["--page-size 1", "--page-size 16", "--page-size 4 --disable-overlap-schedule"])
def test_hits_equal_the_stock_caches_while_nothing_is_evicted(flags, eagle, monkeypatch):
    change_cache_params(monkeypatch, is_eagle=eagle)
    requests = traffic(80)
    _, stock = serve(f"{ROOMY} {flags}", requests, draft=eagle)
    _, ours = serve(f"{ROOMY} {flags} {ADAPTIVE}", requests, draft=eagle)
    assert cached(ours) == cached(stock)
    assert sum(cached(ours)) > 1000


@pytest.mark.parametrize(
    ("flags", "eagle"),
    [
        ("--page-size 1 --radix-eviction-policy adaptive", False),
        ("--page-size 16 --radix-eviction-policy adaptive", False),
        ("--page-size 4 --radix-eviction-policy adaptive", True),
        ("--page-size 1 --radix-eviction-policy lru --disable-overlap-schedule", True),
        ("--page-size 4 --radix-eviction-policy lfu --enable-mixed-chunk", False),
        ("--page-size 2 --radix-eviction-policy priority --enable-metrics", False),
        ('--page-size 2 --radix-eviction-policy slru --radix-eviction-policy-config {"protected_threshold":3}', False),
    ],
)
def test_every_page_is_right_through_eviction_retraction_and_aborts(flags, eagle, monkeypatch):
    change_cache_params(monkeypatch, is_eagle=eagle)
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    monkeypatch.setattr(scheduler, "TEST_RETRACT_INTERVAL", 7)
    engine, replies = serve(f"{TIGHT} {RADIXLIB} {flags}", traffic(100, seed=len(flags), aborts=True), draft=eagle)
    assert engine.cache.tree.stats().evicted_tokens > 1000
    assert any(reply.retractions for reply in replies) and any(reply.aborted for reply in replies)
    assert_no_page_is_lost(engine)


@pytest.mark.parametrize("policy", [policy.value for policy in SchedulePolicy])
def test_every_schedule_policy_runs_in_a_crowded_pool(policy):
    engine, replies = serve(f"{TIGHT} {ADAPTIVE} --page-size 4 --schedule-policy {policy}", traffic(60), at_once=20)
    assert engine.cache.tree.stats().evicted_tokens and sum(cached(replies))
    assert_no_page_is_lost(engine)


def test_a_request_may_preempt_one_of_lower_priority():
    """A request without a priority gets the lowest 64-bit integer."""
    flags = f"{TIGHT} {RADIXLIB} --radix-eviction-policy priority --enable-priority-scheduling"
    running = [Request([1] * 100, 60), Request([2] * 100, 60, {"priority": 0})]
    # The urgent request is sent when the one before it gives up waiting.
    later = [Request([3], 1, abort_after=20), Request([1] * 200, 40, {"priority": 100})]
    engine, replies = serve(f"{flags} --max-running-requests 2", running + later, at_once=3)
    assert [reply.retractions for reply in replies] == [1, 0, 0, 0]
    assert_no_page_is_lost(engine)


def test_a_request_is_counted_once(monkeypatch):
    """It is matched on each pass while it waits, admitted chunk by chunk, and admitted again after a retraction."""
    monkeypatch.setattr(scheduler, "TEST_RETRACT", True)
    requests = traffic(60)
    engine, replies = serve(f"{TIGHT} {ADAPTIVE} --schedule-policy lpm", requests, at_once=20)
    stats = engine.cache.tree.stats()
    assert any(reply.retractions for reply in replies)
    assert stats.requests == len(requests)
    assert stats.hit_rate == pytest.approx(sum(cached(replies)) / sum(len(request.prompt) for request in requests))


def test_media_ids_are_compared_whole():
    requests = [Request([1, 2, image, image, 3], 1) for image in (*IMAGES, *IMAGES)]
    _, replies = serve(f"{ROOMY} {RADIXLIB}", requests, at_once=1)
    assert cached(replies) == [0, 2, 2, 4, 4, 4]


def test_images_with_equal_ids_are_told_apart():
    """For some models SGLang offers to leave an image's identity beside the key, where the backend does not look."""

    def about(identity):
        item = MultimodalDataItem(modality=Modality.IMAGE, offsets=[(2, 5)], feature=torch.zeros(1))
        item.set_identity(identity * 32)
        item.pad_value, item.pad_values = IMAGES[0], IMAGES[:1]
        prompt = [1, 2, *[IMAGES[0]] * 4, 3]
        media = MultimodalProcessorOutput(mm_items=[item], padded_input_ids=prompt, causal_media_prefix=True)
        return Request(prompt, 1, {"mm_inputs": media})

    replies = Engine(f"{ROOMY} {RADIXLIB}").run([about(identity) for identity in (b"a", b"b", b"a", b"b")])
    assert cached(replies) == [0, 0, 6, 6]


def test_a_prompt_that_attends_both_ways_is_shared_as_by_the_stock_cache():
    prompts = [list(range(1, 21)), list(range(1, 26)), [*range(1, 9), *range(30, 40)]]
    requests = [Request(prompt, 3, {"bidir_prefix_len": 12}) for prompt in prompts * 2]
    hits = [cached(Engine(f"{ROOMY} {flags}").run(requests)) for flags in ("", RADIXLIB)]
    assert hits[0] == hits[1] == [0, 12, 0, 12, 12, 12]


def test_beam_search_reads_cached_prompts_and_loses_no_page():
    """Beams need logits, so the model runs here, with random weights."""
    beams = {"sampling_params": sampling(5, beam_width=3, n=3)}
    requests = [Request([1] * 40 + [token] * 160, 5, options) for token in (2, 3, 4) for options in ({}, beams)]
    results = []
    for flags in "", ADAPTIVE:
        engine = Engine(f"{TIGHT} {flags}")
        del engine.scheduler.tp_worker.forward_batch_generation
        results.append(engine.run(requests))
    assert results[0] == results[1] and cached(results[1]) == [0, 199, 40, 199, 40, 199]
    assert not any(reply.aborted for reply in results[1]) and engine.cache.tree.stats().evicted_tokens
    assert_no_page_is_lost(engine)


def test_a_flush_forgets_everything():
    requests = traffic(40)
    engine, before = serve(f"{ROOMY} {ADAPTIVE} --page-size 4", requests)
    assert engine.scheduler.flush_cache()
    assert engine.run(requests, at_once=10) == before
    assert_no_page_is_lost(engine)


def test_the_waiting_queue_is_ordered_and_charged_as_by_the_stock_cache():
    branches = [[1, 1, 1], [1, 1, 2], [1, 2], [2, 2]]
    waiting = [[2, 2], [1, 2], [1], [1, 1, 2], [3], [1, 1, 1], [1, 1, 2], [1, 1]]
    results = []
    for flags in "", RADIXLIB:
        engine, _ = serve(f"{ROOMY} {flags}", [Request(prompt, 1) for prompt in branches], at_once=1)
        keys = [RadixKey(array("q", prompt)) for prompt in waiting]
        nodes = [engine.cache.match_prefix(MatchPrefixParams(key)).last_device_node for key in keys]
        paths = engine.cache.path_token_lens([*nodes, None])
        numbers = {
            node: number for number, node in enumerate(dict.fromkeys(node for path in paths for node, _ in path))
        }
        steps = [[(numbers[node], tokens) for node, tokens in path] for path in paths]
        results.append((engine.cache.dfs_weight_order(nodes), steps))
    assert results[0] == results[1]


def test_an_eviction_frees_enough_for_many_decode_steps():
    engine = Engine(f"{RADIXLIB} --max-total-tokens 200000 --context-length 8192")
    engine.run([Request(list(range(5000)), 1)])
    assert [engine.cache.evict(EvictParams(tokens)).num_tokens_evicted for tokens in (0, 1, 2000)] == [0, 1025, 3024]


class TestTheWorkerNotices:
    """Faults that the tests above would catch."""

    @pytest.mark.parametrize("flags", ["", RADIXLIB])
    def test_an_append_only_block_table(self, flags):
        """A duplicate page is freed while the request runs, by either cache, so SGLang's row must follow the swap."""
        engine = Engine(f"{TIGHT} {flags}")
        CheckingWorker(engine)
        engine.cache.req_to_token_pool = rows = copy.copy(engine.cache.req_to_token_pool)
        rows.write = lambda place, indices: None
        with pytest.raises(WrongPage):
            engine.run(traffic(100), at_once=10)

    @pytest.mark.parametrize("ignored", ["cache_salt", "extra_key"])
    def test_a_namespace_that_is_ignored(self, ignored, monkeypatch):
        monkeypatch.setattr(RadixKey, ignored, property(lambda key: None, lambda key, value: None))
        with pytest.raises(WrongPage):
            serve(f"{ROOMY} {RADIXLIB}", traffic(100))

    def test_plain_keys_under_a_draft_model(self):
        with pytest.raises(WrongPage):
            serve(f"{ROOMY} {RADIXLIB}", traffic(100), draft=True)
