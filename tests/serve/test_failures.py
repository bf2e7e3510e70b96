"""Workers that refuse, break and hang, and clients that are slow or go away."""

import asyncio
import io
import json
import socket

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.serve.mocks import WORDS, Engine, chat_answer, chat_body, event, in_fleet, until

pytestmark = pytest.mark.usefixtures("either_path")

ROUND_ROBIN = "--policy round_robin --disable-health-check"


def states(fleet):
    return [worker.state for worker in fleet.router.workers]


@pytest.mark.parametrize("fault", ["down", 500, 404, 307, ("stall", 0), ("crash", 0), ("stop", 0), ("error", 0)])
@in_fleet
async def test_a_failure_before_the_first_token_goes_to_another_worker_and_is_blamed(fleet, fault):
    await fleet.start(fault, None, flags=ROUND_ROBIN + " --token-timeout-secs 1" * (fault == ("stall", 0)))
    assert await fleet.chat() == WORDS
    assert [stats.failures for stats in fleet.router.worker_stats()] == [1, 0]


@pytest.mark.parametrize("status", [429, 503, 404])
@in_fleet
async def test_a_worker_that_refuses_at_once_draws_no_traffic(fleet, status):
    await fleet.start(status, None, None, None, flags="")
    for batch in range(10):
        assert await asyncio.gather(*(fleet.chat(f"{batch} {one} " * 500) for one in range(8))) == [WORDS] * 8
    assert fleet.counts()[0] <= 16


@pytest.mark.parametrize("status", [503, 429, 500, 404, 400])
@in_fleet
async def test_what_every_worker_refuses_opens_no_circuit(fleet, status):
    await fleet.start(status, status, status, flags="")
    for _ in range(12):
        assert await fleet.post("/generate", {"text": "hi"}) == (status, '{"error": {"message": "from the worker"}}')
    assert sum(fleet.counts()) == 12 * {503: 5, 429: 5, 400: 1}.get(status, 3)
    assert (fleet.router.stats().failures, fleet.router.stats().index_size) == (0, 0)
    for engine in fleet.engines:
        engine.fault = None
    assert await fleet.chat() == WORDS


@pytest.mark.parametrize("flags, attempts", [("--disable-retries", 1), ("--retry-max-retries 2", 2)])
@in_fleet
async def test_the_retry_flags_bound_the_attempts(fleet, flags, attempts):
    await fleet.start(500, 500, 500, flags=flags)
    assert (await fleet.chat(), sum(fleet.counts())) == (500, attempts)


@in_fleet
async def test_a_lone_worker_is_asked_again_after_a_wait(fleet):
    await fleet.start(503, flags="--retry-initial-backoff-ms 200")
    chat = asyncio.create_task(fleet.chat())
    await until(lambda: fleet.engines[0].seen)
    fleet.engines[0].fault = None
    assert await chat == WORDS


@pytest.mark.parametrize("fault, flags, status", [("never up", "", 503), ("down", "--disable-health-check", 502)])
@in_fleet
async def test_what_the_client_hears_when_every_worker_is_down(fleet, fault, flags, status):
    await fleet.start(fault, flags=flags)
    with pytest.raises(openai.APIStatusError) as caught:
        await fleet.openai().chat.completions.create(**chat_body())
    assert (caught.value.status_code, caught.value.type) == (status, "api_error")


@pytest.mark.parametrize("stream, size, status", [(True, 10, 502), (True, 2**24, 502), (False, 2**24, 504)])
@in_fleet
async def test_a_frozen_worker_that_never_reads_the_body_times_out(fleet, stream, size, status, tmp_path):
    frozen = fleet.enter_context(socket.create_server(("127.0.0.1", 0)))  # the kernel still accepts connections
    timeout = "--token-timeout-secs" if stream else "--request-timeout-secs"
    url = f"http://127.0.0.1:{frozen.getsockname()[1]}"
    (config := tmp_path / "fleet.json").write_text(json.dumps({"workers": [{"url": url, "model": "m"}]}))
    await fleet.serve(
        *f"{timeout} 0.3 --health-check-timeout-secs 0.01 --disable-health-check --config {config}".split()
    )
    body = io.BytesIO(json.dumps({"prompt": "x" * size, "stream": stream}).encode())
    async with fleet.http.post("/v1/completions", data=body) as response:
        assert response.status == status


@pytest.mark.parametrize("fault", [("stall", 1), ("crash", 1), ("stop", 1)])
@in_fleet
async def test_a_failure_after_the_first_token_reaches_the_client_and_is_not_retried(fleet, fault):
    await fleet.start(fault, fault, flags=ROUND_ROBIN + " --token-timeout-secs 1" * (fault[0] == "stall"))
    with pytest.raises(openai.APIError, match="broke off"):
        _ = [chunk async for chunk in await fleet.openai().chat.completions.create(**chat_body())]
    assert (sum(fleet.counts()), fleet.router.stats().failures) == (1, 1)
    if fault[0] != "stall":
        with pytest.raises(anthropic.APIError, match="broke off"):
            _ = [one async for one in await fleet.anthropic().messages.create(**chat_body(max_tokens=9))]
        with pytest.raises(aiohttp.ClientPayloadError):
            await fleet.chat()


@pytest.mark.parametrize("sent", [0, 1])
@in_fleet
async def test_clients_that_hang_up_free_a_healthy_worker_and_cost_it_nothing(fleet, sent):
    await fleet.start(("stall", sent))
    for _ in range(12):  # more than would open the circuit, if it were the worker's fault
        chat = asyncio.create_task(fleet.chat())
        await until(lambda: fleet.engines[0].busy)
        assert fleet.load() > 0
        chat.cancel()
        await until(lambda: fleet.load() == fleet.engines[0].busy == 0)
    assert (fleet.counts(), states(fleet)) == ([12], ["ready"])


@pytest.mark.parametrize("policy", ["least_delay", "cache_aware", "round_robin"])
@in_fleet
async def test_a_hung_worker_loses_its_traffic_though_clients_give_up_first(fleet, policy):
    await fleet.start(None, None, flags=f"--policy {policy}")
    prompt = "a long conversation " * 100
    await fleet.chat(prompt)
    (hung,) = [engine for engine in fleet.engines if engine.seen]
    hung.fault = ("stall", 0)
    for _ in range(12):
        chat, before = asyncio.create_task(fleet.chat(prompt)), len(hung.seen)
        await until(lambda: chat.done() or len(hung.seen) > before)  # noqa: B023
        if not chat.done():
            fleet.skipped += 20  # the client's patience
            chat.cancel()
            await until(lambda: not fleet.load())
    assert len(hung.seen) <= 1 + 4


class NoLastEvent(Engine):
    async def answer(self, request, body):
        start, chunks, end, _ = chat_answer(self)
        body = b"".join([start, *chunks, end.removesuffix(b"data: [DONE]\n\n")])
        return web.Response(body=body, content_type="text/event-stream")


@in_fleet
async def test_a_stream_that_gives_its_reason_to_stop_is_whole_without_a_last_event(fleet):
    await fleet.add(kind=NoLastEvent)
    await fleet.start()
    assert (await fleet.chat(), fleet.router.stats().failures) == (WORDS, 0)


class Flood(Engine):
    written = 0

    async def answer(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        chunk = event({"choices": [{"delta": {"content": "x" * 2**16}}]})
        while self.written < 2**27:
            await response.write(chunk)
            self.written += len(chunk)
        return response


@in_fleet
async def test_a_slow_client_slows_its_worker_which_is_not_blamed(fleet):
    engine = await fleet.add(kind=Flood)
    await fleet.start(flags="--token-timeout-secs 1")
    async with fleet.http.post("/v1/chat/completions", json=chat_body()) as response:
        await asyncio.sleep(1.3)
        held_back = engine.written
        assert held_back < 2**26  # what the sockets hold
        while engine.written == held_back:
            await response.content.readany()
    assert fleet.router.stats().failures == 0
