"""The relay passes on every byte, in order, and to nobody else."""

import asyncio
import itertools
import os
import resource
import socket
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import uvloop
from aiohttp import ClientPayloadError, web

from radixlib.serve._http import relay
from radixlib.serve._http.clients import HttpClient
from radixlib.serve._requests.handler import Handler
from tests.support.serve.marked_streams import KINDS, MarkedStreams
from tests.support.serve.mocks import WORDS, Engine, Fleet, chat_body, event, http_chunk, in_fleet, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the relay needs epoll")

CLIENTS = 48
TOKEN = event({"choices": [{"index": 0, "delta": {"content": "word"}}]})
LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def loans(monkeypatch):
    """Counts how they end, and makes two rare moments common.

    Clients' sockets get small buffers, so that a slow reader soon fills its own. And every other hang-up reaches its
    request late, so that the closed socket's number is in use again while the stream is still lent.
    """
    counts, take_back, idle_socket, handle = Counter(), relay.Relay.take_back, HttpClient.idle_socket, Handler.handle
    delays = itertools.cycle([0, 0.02])

    async def slow_to_cancel(self, client):
        request = asyncio.create_task(handle(self, client))
        try:
            await asyncio.shield(request)
        finally:
            request.done() or asyncio.get_running_loop().call_later(next(delays), request.cancel)

    def counted(self, loan):
        unsent, unread, read_at, _ = ending = take_back(self, loan)
        counts.update({"used": read_at > 0, "short write": bool(unsent), "given back": bool(unread), loan.thread: 1})
        return ending

    def with_small_buffer(self):
        if (descriptor := idle_socket(self)) is not None:
            self._request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return descriptor

    monkeypatch.setattr(relay.Relay, "take_back", counted)
    monkeypatch.setattr(HttpClient, "idle_socket", with_small_buffer)
    monkeypatch.setattr(Handler, "handle", slow_to_cancel)
    return counts


def run_marked_streams(count, loop, threads):
    async def main():
        async with Fleet() as fleet:
            workers = [await asyncio.start_server(streams.work, "127.0.0.1", 0) for _ in range(3)]
            for worker in workers:
                fleet.callback(worker.close)
            urls = [f"http://127.0.0.1:{worker.sockets[0].getsockname()[1]}" for worker in workers]
            flags = f"--relay-threads {threads} --disable-health-check --disable-circuit-breaker --policy round_robin"
            await fleet.serve("--worker-urls", *urls, *flags.split())
            numbers, port = iter(range(count)), int(fleet.url.rpartition(":")[2])
            clients = [asyncio.create_task(streams.ask(port, numbers)) for _ in range(CLIENTS)]
            while not (streams.faults or all(client.done() for client in clients)):
                await asyncio.sleep(0.05)
            for client in clients:
                client.cancel() or client.result()
            if not streams.faults:
                await until(lambda: fleet.load() == fleet.server.in_flight == 0)

    streams = MarkedStreams()
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        runner.run(main())
    return streams


@pytest.mark.parametrize(("loop", "threads", "count"), [("uvloop", 3, 2400), ("asyncio", 1, 800), ("uvloop", 0, 800)])
def test_each_client_gets_exactly_its_own_bytes(loop, threads, count, loans):
    streams, each = run_marked_streams(count, loop, threads), count // len(KINDS)
    assert streams.faults == []
    assert streams.endings == {"whole": 5 * each, "hung up": 2 * each, "broken off": each}
    if threads:
        assert loans["used"] > count / 2 and loans["given back"] > count / 4 and loans["short write"] > each / 10
    assert all(loans[thread] for thread in range(threads)) and not loans[threads]


@pytest.mark.parametrize("guard", ["duplicates", "an empty write buffer"])
def test_that_check_fails_without_a_guard(guard, loans, monkeypatch):
    if guard == "duplicates":
        lent = set()
        stand_in = {"dup": lambda number: lent.add(number) or number, "close": lambda n: n in lent or os.close(n)}
        monkeypatch.setattr(relay, "os", SimpleNamespace(**vars(os) | stand_in))
    else:
        monkeypatch.setattr(HttpClient, "idle_socket", socket_however_busy(HttpClient.idle_socket))
    assert run_marked_streams(20_000, "uvloop", 1).faults


def socket_however_busy(idle_socket):
    def busy_socket(self):
        idle_socket(self)
        transport = self._request.transport
        return None if transport is None or transport.is_closing() else transport.get_extra_info("socket").fileno()

    return busy_socket


@in_fleet
async def test_a_number_that_is_used_again_gets_nothing_of_its_earlier_stream(fleet):
    (engine, source), (sink, client), (stranger, strangers_end) = [
        map(fleet.enter_context, socket.socketpair()) for _ in range(3)
    ]
    fleet.callback((lender := relay.Relay(1)).close)
    loan = lender.lend(source.fileno(), sink.fileno(), False, lambda: None)
    os.dup2(stranger.fileno(), sink.fileno())
    engine.sendall(http_chunk(TOKEN))
    await until(lambda: lender.read_at(loan))
    lender.take_back(loan)
    assert client.recv(1000, socket.MSG_DONTWAIT) == http_chunk(TOKEN)
    with pytest.raises(BlockingIOError):
        strangers_end.recv(1000, socket.MSG_DONTWAIT)


class Endless(Engine):
    """It writes a token each `pause` seconds, until `go_on` is set. With no pause, it is silent."""

    pause = 0.01

    async def answer(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while not self.go_on.is_set():
            if self.pause:
                await response.write(TOKEN)
            await asyncio.sleep(self.pause or 0.01)
        await response.write(b"data: [DONE]\n\n")
        return response


async def relayed(fleet):
    _, page = await fleet.get("/metrics")
    return next(
        float(line.split()[1]) for line in page.splitlines() if line.startswith("radixlib_serve_streams_relayed")
    )


async def start_relayed_stream(fleet, flags=""):
    engine = await fleet.add(kind=Endless)
    await fleet.start(flags=flags)
    answer = asyncio.create_task(fleet.post("/v1/chat/completions", chat_body()))
    while not await relayed(fleet):
        await asyncio.sleep(0.01)
    return engine, answer


@in_fleet
async def test_relayed_tokens_put_off_the_token_timeout_and_silence_does_not(fleet):
    engine, answer = await start_relayed_stream(fleet, "--token-timeout-secs 1")
    await asyncio.sleep(1.5)
    assert (answer.done(), await relayed(fleet)) == (False, 1)
    engine.pause = None
    with pytest.raises(ClientPayloadError):
        await answer
    assert (await relayed(fleet), fleet.router.stats().failures) == (0, 1)


@in_fleet
async def test_draining_waits_for_a_relayed_stream(fleet):
    engine, answer = await start_relayed_stream(fleet)
    draining = asyncio.create_task(fleet.server.drain())
    await asyncio.sleep(0.1)
    assert not draining.done()
    engine.go_on.set()
    assert (await answer)[1].endswith("data: [DONE]\n\n")
    await draining


@in_fleet
async def test_a_stream_takes_the_plain_path_where_descriptors_are_scarce(fleet, monkeypatch, loans):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))
    await fleet.start(None)
    before = open_descriptors()
    for _ in range(10):
        assert await fleet.chat() == WORDS
    assert not loans and open_descriptors() < before + 10


def test_a_server_that_stops_leaves_no_thread_or_descriptor():
    async def main():
        async with Fleet() as fleet:
            _, answer = await start_relayed_stream(fleet, "--relay-threads 4")
            assert sum(thread.name == "relay" for thread in threading.enumerate()) == 4
        answer.cancel()

    before = open_descriptors()
    asyncio.run(main())
    assert open_descriptors() <= before and not any(thread.name == "relay" for thread in threading.enumerate())


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 1), (4, 3), (64, 8)])
def test_more_cores_get_more_threads(cores, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    assert relay.default_threads() == threads
