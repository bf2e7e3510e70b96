"""Event intake. Ours decodes the engine's payload; Dynamo is handed the tokens and its own JSON ready-made."""

import json
from functools import cache, partial

from benchmarks.event_stream import BLOCK_SIZE, Store, first_conversation, stores
from benchmarks.measure import now
from benchmarks.peers.harness import Faster, Row, Sample
from radixlib import EventIndex
from radixlib.integrations.kv_events import decode_batch

TITLE = "KV event intake"
TOTAL_BLOCKS = {1: 12_800, 32: 64_000, 200: 160_000}


@cache
def events_of(blocks: int) -> list[Store]:
    return stores(blocks, TOTAL_BLOCKS[blocks])


def ours(blocks: int) -> Sample:
    events, index, costs = events_of(blocks), EventIndex(), []
    for worker, payload in [(event.worker, event.payload()) for event in events]:
        start = now()
        index.apply(worker, decode_batch(payload).events)
        costs.append((now() - start) / 1e3)
    return Sample(costs, index.match(first_conversation(events))[0] // BLOCK_SIZE)


def dynamo(blocks: int) -> Sample:
    from dynamo._core import RadixTree, compute_block_hash_for_seq

    def message(number: int, event: Store) -> bytes:
        pairs = zip(event.hashes, compute_block_hash_for_seq(event.tokens, BLOCK_SIZE), strict=True)
        stored = {"parent_hash": event.parent, "blocks": [{"block_hash": a, "tokens_hash": b} for a, b in pairs]}
        return json.dumps({"event_id": number, "data": {"stored": stored}}).encode()

    events, tree, costs = events_of(blocks), RadixTree(), []
    for event, prepared in [(event, message(number, event)) for number, event in enumerate(events)]:
        start = now()
        compute_block_hash_for_seq(event.tokens, BLOCK_SIZE)
        tree.apply_event(event.worker, prepared)
        costs.append((now() - start) / 1e3)
    scores = tree.find_matches(compute_block_hash_for_seq(first_conversation(events), BLOCK_SIZE)).scores
    return Sample(costs, scores[0, 0])


ROWS = [
    Row(
        f"events-{blocks}",
        f"Decode and apply an event of {blocks} x {BLOCK_SIZE} tokens",
        "Dynamo 1.6.1 `compute_block_hash_for_seq` and `apply_event`",
        partial(ours, blocks),
        partial(dynamo, blocks),
        Faster(1, 5),
    )
    for blocks in TOTAL_BLOCKS
]
