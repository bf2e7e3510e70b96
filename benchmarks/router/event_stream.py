"""A stream of KV events, as engines that serve conversations send them."""

from dataclasses import dataclass

import msgspec
import numpy as np

BLOCK_SIZE = 16
WORKERS = 8
CONVERSATION_BLOCKS = 800


@dataclass(frozen=True)
class Store:
    worker: int
    hashes: list[int]
    parent: int | None
    tokens: list[int]

    def payload(self, layout: str = "map") -> bytes:
        """One batch with this one event, in vLLM's present or its older layout."""
        fields = {
            "type": "BlockStored",
            "block_hashes": self.hashes,
            "parent_block_hash": self.parent,
            "token_ids": self.tokens,
            "block_size": BLOCK_SIZE,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": [None] * len(self.hashes),
        }
        event = {**fields, "group_idx": 0} if layout == "map" else list(fields.values())
        return msgspec.msgpack.encode([0.0, [event], 0])


def stores(blocks: int, total_blocks: int) -> list[Store]:
    """Events of `blocks` new blocks each. The workers take turns, and each conversation grows to 12,800 tokens."""
    rng = np.random.default_rng(blocks)
    tips: list[int | None] = [None] * WORKERS
    events = []
    for number in range(total_blocks // blocks):
        turn, worker = divmod(number, WORKERS)
        hashes = rng.integers(2**64, size=blocks, dtype=np.uint64).tolist()
        parent = tips[worker] if turn % (CONVERSATION_BLOCKS // blocks) else None
        events.append(Store(worker, hashes, parent, rng.integers(150_000, size=blocks * BLOCK_SIZE).tolist()))
        tips[worker] = hashes[-1]
    return events


def first_conversation(events: list[Store]) -> list[int]:
    """The tokens of worker 0's first conversation."""
    return [token for event in events[::WORKERS] for token in event.tokens][: CONVERSATION_BLOCKS * BLOCK_SIZE]
