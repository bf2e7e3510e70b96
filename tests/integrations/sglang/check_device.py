"""The backend never reads the device. Tensors on torch's `meta` device have no values, so any read raises."""

from array import array

import pytest

from tests.integrations.sglang.calls import Caller
from tests.integrations.sglang.flags import ADAPTIVE
from tests.integrations.sglang.worker import traffic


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
