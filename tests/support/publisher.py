"""An engine's end of the KV event protocol, on loopback, that can lose batches, forget them and restart."""

import itertools
import time
from collections import deque

import zmq

from radixlib.integrations.kv_events import encode_batch

PATIENCE = 10  # seconds; only a failing test waits this long
CLOCK = itertools.count()


class Publisher:
    def __init__(
        self, context, endpoint="tcp://127.0.0.1:*", *, topic_in_replay=True, keep=10_000, connect=False, topic="kv"
    ):
        self.topic = topic.encode()
        self.topic_in_replay, self.kept, self.next, self.answers = topic_in_replay, deque(maxlen=keep), 0, True
        self.live, self.replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)  # XPUB tells who has joined
        self.live.xpub_verbose = True
        (self.live.connect if connect else self.live.bind)(endpoint)
        self.replay.bind("tcp://127.0.0.1:*")
        self.endpoint, self.replay_endpoint = self.live.last_endpoint.decode(), self.replay.last_endpoint.decode()

    def await_subscriber(self):
        assert self.live.poll(1000 * PATIENCE)
        assert self.live.recv().startswith(b"\1")

    def publish(self, events, *, lose=False):
        payload = events if isinstance(events, bytes) else encode_batch(events, timestamp=next(CLOCK))
        self.kept.append((self.next, payload))
        if not lose:
            self.live.send_multipart([self.topic, self.next.to_bytes(8), payload])
        self.next += 1

    def restart(self):
        self.kept.clear()
        self.next = 0

    def serve_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the subscriber did not get there"
            if self.replay.poll(2):
                client, empty, start = self.replay.recv_multipart()
                head = [client, empty, b"kv"] if self.topic_in_replay else [client, empty]
                batches = [(number, payload) for number, payload in self.kept if number >= int.from_bytes(start)]
                for number, payload in [*batches, (2**64 - 1, b"")] if self.answers else []:
                    self.replay.send_multipart([*head, number.to_bytes(8), payload])

    def close(self):
        self.live.close(0)
        self.replay.close(0)
