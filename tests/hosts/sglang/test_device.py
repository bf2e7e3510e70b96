"""The backend never reads the device. Tensors on torch's `meta` device have no values, so any read raises."""

import os
import subprocess
import sys
from array import array

import pytest

from tests.support.sglang.calls import Caller
from tests.support.sglang.flags import ADAPTIVE
from tests.support.sglang.worker import traffic


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("eagle_and_events", [False, True])
def test_it_decides_the_same_without_seeing_any_page(page_size, eagle_and_events):
    hits = {}
    for device in "cpu", "meta":
        caller = Caller(
            ADAPTIVE, 512, page_size, device, is_eagle=eagle_and_events, enable_kv_cache_events=eagle_and_events
        )
        hits[device] = [caller.serve(array("q", request.prompt), request.answer_len) for request in traffic(100)]
        assert caller.cache.tree.stats().evicted_tokens
        assert caller.allocator.available_size() + caller.cache.evictable_size() == 512
    assert hits["meta"] == hits["cpu"] and sum(hits["meta"])

    for tensor in caller.rows.req_to_token, caller.allocator.free_pages:
        with pytest.raises(NotImplementedError, match="meta"):
            tensor.cpu()


def test_the_rank_that_publishes_events_frees_the_same_pages_as_the_others():
    free_pages = []
    for events in False, True:
        caller = Caller(ADAPTIVE, 512, 4, enable_kv_cache_events=events)
        for request in traffic(100):
            caller.serve(array("q", request.prompt), request.answer_len)
        free_pages.append((caller.allocator.free_pages.tolist(), caller.rows.req_to_token[:, :256].tolist()))
    assert free_pages[0] == free_pages[1]


def test_adaptive_evicts_the_same_pages_in_every_process():
    """Tensor-parallel ranks each decide alone, in processes where a namespace has different hashes and addresses."""
    script = """
import random
from radixlib import RadixCache
cache, rng = RadixCache(2, "adaptive"), random.Random(0)
for request in range(5000):
    chat = int(rng.expovariate(0.02)) + request // 10
    tokens, namespace = [chat] * 2 * rng.randint(10, 200), (None, rng.choice([None, "a", "b"]))
    cache.count_request(cache.match_prefix(tokens, namespace, count=False).node, tokens, namespace)
    cache.insert(tokens, range(request * 200, request * 200 + len(tokens) // 2), namespace, answer_len=chat % 200)
    print(cache.evict(max(0, cache.total_size - 10_000)).slots.tobytes().hex())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and len(first.split()) > 1000
