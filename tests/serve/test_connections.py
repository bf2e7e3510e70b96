"""How the connections to a worker are made, kept and ended."""

import asyncio
import json

import pytest

from radixlib.serve._delay import Delay
from radixlib.serve._http import workers
from tests.support.serve.mocks import WORDS, Engine, in_fleet, until

pytestmark = pytest.mark.usefixtures("either_path")


class Counting(Engine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.transports = []

    async def answer(self, request, body):
        self.transports.append(request.transport)
        return await super().answer(request, body)


@in_fleet
async def test_one_connection_carries_streams_whole_answers_and_errors_until_it_has_been_idle(fleet, monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 100)
    engine = await fleet.add(kind=Counting)
    await fleet.start()
    for engine.fault, status in [(None, 200), (400, 400), (None, 200)]:
        assert (await fleet.post("/generate", {"text": "hi"}))[0] == status
    fleet.server._connections.idling = Delay(0.01)
    assert await fleet.chat() == WORDS
    (transport,) = set(engine.transports)
    await until(transport.is_closing)


@in_fleet
async def test_a_connection_that_the_worker_has_closed_is_not_used_again(fleet):
    engine = await fleet.add(kind=Counting)
    await fleet.start(flags="--disable-retries")
    assert await fleet.chat() == WORDS
    engine.transports[0].close()
    await fleet.get("/health")  # by then the server has seen it
    assert await fleet.chat() == WORDS


@in_fleet
async def test_bytes_that_no_request_asked_for_are_nobodys_answer(fleet):
    engine = await fleet.add(kind=Counting)
    await fleet.start(flags="--disable-retries")
    assert await fleet.chat() == WORDS
    await asyncio.sleep(0.05)
    engine.transports[0].write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
    await until(engine.transports[0].is_closing)
    assert await fleet.chat() == WORDS


@in_fleet
async def test_a_body_that_is_left_open_after_its_last_event_is_closed_and_never_used_again(fleet):
    engine = await fleet.add(("stall", len(WORDS) + 1), kind=Counting)
    await fleet.start()
    assert [await fleet.chat(), await fleet.chat()] == [WORDS] * 2
    assert len(set(engine.transports)) == 2


@pytest.mark.parametrize(
    "answer, status",
    [
        (b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}", 200),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", 200),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 502),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}", 502),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}HTTP/1.1 200 OK\r\n\r\nmore", 200),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nA: b\r\n\r\n", 200),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n", 502),
        (b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: a\r\n\r\n{}", 502),
        pytest.param(b"HTTP/1.1 200 OK\r\nA: " + b"a" * 2**20 + b"\r\n\r\n{}", 502, id="an endless head"),
        (b"-ERR unknown command\r\n", 502),
        (b"", 502),
    ],
)
@in_fleet
async def test_unusual_answers_from_a_worker_under_a_path(fleet, answer, status):
    heads = []

    async def reply(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if head.startswith(b"POST"):
            heads.append(head.decode().split("\r\n"))
            await reader.readexactly(len(json.dumps({"text": "hi"})))
            writer.write(answer)
        else:
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    worker = await fleet.enter_async_context(await asyncio.start_server(reply, "127.0.0.1", 0))
    host = f"127.0.0.1:{worker.sockets[0].getsockname()[1]}"
    await fleet.serve("--worker-urls", f"http://{host}/a/", "--disable-health-check", "--disable-retries")
    assert (await fleet.post("/generate", {"text": "hi"}))[0] == status
    assert heads[0][:2] == ["POST /a/generate HTTP/1.1", f"Host: {host}"]
