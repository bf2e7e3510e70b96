"""Streams in which every event carries its request's number, between workers and clients that misbehave."""

import asyncio
import contextlib
import itertools
import json
import random
import re
import socket
import struct
from collections import Counter, defaultdict

from tests.support.serve.mocks import chat_body, event, http_chunk

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
NO_PAGE = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
KINDS = ["plain", "cut writes", "cut chunks", "two choices", "slow reader", "hang-up", "hang-up", "broken worker"]


def cut(data, rng, count):
    borders = [0, *sorted(rng.sample(range(1, len(data)), count)), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(borders)]


def reset(writer):
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


class Script:
    """What a worker writes for one request, and what its client does."""

    def __init__(self, number):
        self.number, self.rng = number, (rng := random.Random(number))
        self.kind = KINDS[number % len(KINDS)]
        padding = "." * (rng.randrange(8000) if self.kind == "slow reader" else 0)
        choices = [{"index": 0, "delta": {"content": f"{number}:{at}{padding}"}} for at in range(rng.randint(12, 30))]
        if self.kind == "two choices":
            choices[3] |= {"index": 1, "finish_reason": "stop"}
        choices[-1]["finish_reason"] = "stop"
        events = [event({"choices": [choice]}) for choice in choices] + [b"data: [DONE]\n\n"]
        self.body = b"".join(events)
        chunks = events[:3] + cut(b"".join(events[3:]), rng, 20) if self.kind == "cut chunks" else events
        self.writes = [*map(http_chunk, chunks), http_chunk(b"")]
        if self.kind in ("cut writes", "broken worker"):
            self.writes[3:] = cut(b"".join(self.writes[3:-3]), rng, 12) + self.writes[-3:]
        if self.kind == "broken worker":
            del self.writes[rng.randint(2, len(self.writes) - 4) :]


class MarkedStreams:
    """`faults` gets every byte that is not where it belongs, on either side of the server."""

    def __init__(self):
        self.faults, self.endings = [], Counter()
        self._begun = defaultdict(asyncio.Event)

    async def work(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n")
                if not re.fullmatch(rb"(GET|POST) /[\w/]+ HTTP/1.1\r\n", head):
                    return self.faults.append(f"a worker was sent {head[:100]}")
                head += await reader.readuntil(b"\r\n\r\n")
                if head.startswith(b"GET"):
                    writer.write(NO_PAGE)
                    continue
                length = int(re.search(rb"Content-Length: (\d+)", head)[1])
                await self._answer(Script(json.loads(await reader.readexactly(length))["seed"]), writer)

    async def _answer(self, script, writer):
        writer.write(STREAM_HEAD)
        for data in script.writes:
            if writer.is_closing():
                return
            writer.write(data)
            await writer.drain()
            await self._begun[script.number].wait()  # or a busy server would find it all in one read
            await asyncio.sleep(script.rng.choice([0, 0, 0.002]))
        if script.kind == "broken worker":
            await asyncio.sleep(0.005)
            reset(writer) if script.rng.random() < 0.5 else writer.close()

    async def ask(self, port, numbers):
        """One client, which keeps its connection while it can."""
        writer = None
        for number in numbers:
            script = Script(number)
            if writer is None or script.kind == "slow reader":
                writer and writer.close()
                reader, writer = await self._connect(port, is_slow=script.kind == "slow reader")
            body = json.dumps(chat_body(seed=number)).encode()
            writer.write(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            try:
                async with asyncio.timeout(60):
                    ending = await self._read(script, reader)
            except (AssertionError, OSError, ValueError, asyncio.IncompleteReadError) as error:
                self.faults.append(f"request {number}, {script.kind}: {error!r}"[:500])
                ending = "fault"
            self.endings[ending] += 1
            if ending != "whole":
                reset(writer) if number % 3 else writer.close()
                writer = None
        writer and writer.close()

    async def _connect(self, port, is_slow):
        own = socket.socket()
        own.setblocking(False)
        if is_slow:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        await asyncio.get_running_loop().sock_connect(own, ("127.0.0.1", port))
        return await asyncio.open_connection(sock=own, limit=2048)

    async def _read(self, script, reader):
        assert (status := await reader.readline()) == b"HTTP/1.1 200 OK\r\n", status
        assert b"data:" not in (head := await reader.readuntil(b"\r\n\r\n")), head
        self._begun[script.number].set()
        received, hangs_up_at = b"", script.rng.randrange(len(script.body) // 2)
        while line := await reader.readline():
            assert re.fullmatch(rb"[0-9a-f]+\r\n", line), line
            data = await reader.readexactly(int(line, 16) + 2)
            assert data.endswith(b"\r\n"), data
            if data == b"\r\n":
                assert received == script.body and script.kind != "broken worker", received
                return "whole"
            if data.startswith(b"event: error") and script.kind == "broken worker":
                assert received.endswith(b"\n\n") and await reader.read() == b""
                break
            received += data[:-2]
            assert script.body.startswith(received), data
            if script.kind == "hang-up" and len(received) > hangs_up_at:
                return "hung up"
            if script.kind == "slow reader":
                await asyncio.sleep(0.003)
        assert script.kind == "broken worker"
        return "broken off"
