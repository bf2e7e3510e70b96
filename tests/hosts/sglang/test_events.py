"""The backend's KV events are the stock cache's, field for field, so whatever reads those reads these."""

from types import SimpleNamespace

import msgspec
import pytest
from sglang.srt.disaggregation.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.events import MM_ROUTING_LABELS

from tests.support.sglang.engine import Engine, Request, change_cache_params
from tests.support.sglang.flags import ADAPTIVE
from tests.support.sglang.worker import IMAGES, CheckingWorker, traffic

SHAPE = "--context-length 256 --chunked-prefill-size 32 --max-running-requests 6"


def publishing_engine(flags, *, dynamo):
    """An engine, and a function that returns what it has published since the last call."""
    config = {"publisher": "null"} | ({"format": "dynamo"} if dynamo else {})
    engine = Engine(f"{SHAPE} {flags} --kv-events-config {msgspec.json.encode(config).decode()}")
    CheckingWorker(engine)
    source, published = engine.scheduler.kv_events_publisher, []
    source.kv_event_publisher.publish = lambda batch: published.extend(batch.events)
    source.send_metrics_from_scheduler = SimpleNamespace(closed=True)

    def take():
        source.publish_kv_events()
        events, published[:] = published[:], []
        return events

    return engine, take


def single_blocks(events):
    """The events as they are sent, cut into one for each block: the two caches group them differently."""
    blocks = []
    for event in msgspec.msgpack.decode(msgspec.msgpack.encode(events)):
        hashes, size = event.get("block_hashes", []), event.get("block_size")
        for index, block_hash in enumerate(hashes):
            block = event | {"block_hashes": block_hash}
            if event["type"] == "BlockStored":
                block["parent_block_hash"] = hashes[index - 1] if index else event["parent_block_hash"]
                block["token_ids"] = event["token_ids"][index * size : (index + 1) * size]
                block["mm_routing_spans"] = (event.get("mm_routing_spans") or [[]] * len(hashes))[index]
            blocks.append(block)
    return blocks


@pytest.mark.parametrize(
    ("page_size", "eagle", "dynamo"), [(1, False, False), (4, False, True), (4, True, False), (1, True, True)]
)
def test_stores_and_removals_equal_the_stock_caches(page_size, eagle, dynamo, monkeypatch):
    change_cache_params(monkeypatch, is_eagle=eagle)
    MM_ROUTING_LABELS.register(IMAGES[:1], "a cat")
    adapter = {"lora_id": "0" * 32, "lora_name": "french"}
    # SGLang changes a salt that could be mistaken for one of its own.
    extras = adapter, adapter | {"cache_salt": "é"}, {"session_id": "chat"}, {"cache_salt": "sglang-mm-v1:"}
    requests = [*traffic(40), *(Request([9] * 9 + [IMAGES[0]] * 6, 6, options) for options in extras)]

    stored, removed = [], []
    for flags in "", ADAPTIVE:
        engine, take = publishing_engine(f"--max-total-tokens 16000 --page-size {page_size} {flags}", dynamo=dynamo)
        engine.run(requests, at_once=4)
        first, *events = take()
        assert first == AllBlocksCleared()
        stored.append(single_blocks(events))
        engine.cache.evict(EvictParams(16000))
        removed.append(sorted(single_blocks(take()), key=repr))
    assert stored[1] == stored[0]
    assert removed[1] == removed[0] and len(removed[1]) == len(stored[1])
    assert any(block.get("lora_name") for block in stored[1]) and any(block.get("session_id") for block in stored[1])
    assert any(block["mm_routing_spans"] for block in stored[1]) == (dynamo and not eagle)


def test_a_follower_knows_what_is_held_through_evictions_and_a_flush():
    engine, take = publishing_engine(f"--max-total-tokens 512 --page-size 4 {ADAPTIVE}", dynamo=True)
    parents, kinds = {}, set()

    def follow():
        for event in take():
            kinds.add(type(event))
            if isinstance(event, AllBlocksCleared):
                parents.clear()
            for block in single_blocks([event]):
                if isinstance(event, BlockRemoved):
                    del parents[block["block_hashes"]]
                else:
                    parents[block["block_hashes"]] = block["parent_block_hash"]
        assert 4 * len(parents) == engine.cache.total_size()
        assert set(parents.values()) <= {None, *parents}

    engine.after_step = follow
    for seed in range(2):
        engine.run(traffic(50, seed=seed, aborts=True), at_once=10)
        assert engine.scheduler.flush_cache()
    assert kinds == {AllBlocksCleared, BlockStored, BlockRemoved}
