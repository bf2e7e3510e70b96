"""Lock-step workers that publish tagged KV events for each long chat, as SGLang does."""

import itertools
import re
from collections import deque

import numpy as np
import zmq

from benchmarks.serve.lockstep import Workers
from radixlib.events import BlockRemoved, BlockStored
from radixlib.integrations.kv_events import encode_batch

BLOCK, SHARED_BLOCKS, NEW_BLOCKS = 16, 750, 62  # a conversation's first twelve turns, and its last
KEPT_TURNS = 50


class Publisher:
    def __init__(self, socket: zmq.Socket) -> None:
        self.socket, self.port = socket, socket.bind_to_random_port("tcp://127.0.0.1")
        self.sequence, self.random = itertools.count(), np.random.default_rng(0)
        self.last_shared: dict[bytes, int] = {}
        self.turns: deque[list[int]] = deque()

    def publish(self, conversation: bytes, tag: str) -> None:
        parent = self.last_shared.get(conversation)
        count = NEW_BLOCKS + SHARED_BLOCKS * (parent is None)
        hashes, tokens = (
            self.random.integers(2**63, size=count).tolist(),
            self.random.integers(10**5, size=count * BLOCK),
        )
        self.last_shared.setdefault(conversation, hashes[-NEW_BLOCKS - 1] if parent is None else parent)
        self.turns.append(hashes[-NEW_BLOCKS:])
        events = [BlockRemoved(self.turns.popleft()[::-1])] if len(self.turns) > KEPT_TURNS else []
        events.append(BlockStored(hashes, parent, tokens, BLOCK, session_id=tag))
        self.socket.send_multipart([b"", next(self.sequence).to_bytes(8), encode_batch(events)])


class PublishingWorkers(Workers):
    def __init__(self, count: int) -> None:
        super().__init__(count)
        context = zmq.Context()
        self.callback(context.destroy, 0)
        self.publishers = {address: Publisher(context.socket(zmq.PUB)) for address in self.addresses}

    def page(self, address: str, path: str) -> object:
        page = super().page(address, path)
        if path != "/server_info":
            return page
        events = {"endpoint_port_base": self.publishers[address].port}
        return page | {"kv_events": events, "enable_session_radix_cache": False}

    def begin_chat(self, address: str, start: bytes) -> None:
        if found := re.search(rb'"session_id":"(.*?)".*?"content": "(\d+) ', start):
            self.publishers[address].publish(found[2], found[1].decode())
