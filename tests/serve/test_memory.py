"""Open requests hold about their bodies until an answer begins, then next to nothing, and never more than a total."""

import asyncio
import gc
import json
import tracemalloc

import pytest
from aiohttp import ClientPayloadError, web

from tests.support.serve.mocks import CACHED_TOKENS, WORDS, Engine, chat_answer, chat_body, in_fleet, until

CHAT = "/v1/chat/completions"
SMALL_LIMITS = "--max-payload-size 100000 --max-buffered-size 250000"
TURNS = [f"{number} {'word ' * 400}" for number in range(250)] + ["Thanks \N{GRINNING FACE}"]
LOGPROBS = {"content": [{"token": "word", "logprob": -0.5, "top_logprobs": [{"token": '"]'}] * 20}] * 12_000}


class Forgetful(Engine):
    """It keeps nothing of a request, so that what the process holds is the server's."""

    async def answer(self, request, body):
        self.seen.clear()
        for name in body.keys() - {"stream"}:
            del body[name]
        return await super().answer(request, body)


@pytest.mark.parametrize(("words", "flags", "most"), [(0, "", 1.2), (0, "--queue", 1.2), (1, "", 0.15)])
@in_fleet
async def test_an_open_request_holds_its_body_only_until_its_first_token(fleet, words, flags, most):
    engine, data, answers = (
        await fleet.add(("stall", words), kind=Forgetful),
        json.dumps(chat_body(*TURNS)).encode(),
        [],
    )
    await fleet.start(flags=f"--policy round_robin {flags}")
    fleet.callback(tracemalloc.stop)
    tracemalloc.start()
    for count in range(1, 11):
        answers.append(asyncio.create_task(fleet.http.post(CHAT, data=data)))
        fleet.skipped += 100  # the queue then takes the worker to be free
        await until(lambda count=count: engine.busy == count and (not words or answers[-1].done()))
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] / 10 < most * len(data)
    engine.go_on.set()
    for answer in answers:
        await (await answer).read()


@in_fleet
async def test_a_retry_sends_the_whole_body_again(fleet):
    await fleet.start(500, 500, None)
    assert [await fleet.chat(*TURNS[:3]) for _ in range(3)] == [WORDS] * 3
    assert all(seen.body == chat_body(*TURNS[:3]) for engine in fleet.engines for seen in engine.seen)


@pytest.mark.parametrize("states_length", [True, False])
@in_fleet
async def test_past_the_total_a_body_gets_429_and_a_first_token_makes_room(fleet, states_length):
    async def pieces():
        yield data

    await fleet.start(("stall", 0), flags=SMALL_LIMITS)
    (engine,), data = fleet.engines, json.dumps(chat_body("x" * 90_000)).encode()
    waiting = [asyncio.create_task(fleet.chat("x" * 90_000)) for _ in range(2)]
    await until(lambda: engine.busy == 2)
    async with fleet.http.post(CHAT, data=data if states_length else pieces()) as reply:
        assert (reply.status, "250,000 bytes" in await reply.text(), engine.busy) == (429, True, 2)
    engine.go_on.set()
    assert await asyncio.gather(*waiting) == [WORDS] * 2
    engine.fault, engine.go_on = ("stall", 1), asyncio.Event()
    streams = [await fleet.http.post(CHAT, data=data) for _ in range(5)]
    assert [stream.status for stream in streams] == [200] * 5
    assert "radixlib_serve_buffered_bytes 0.0" in (await fleet.get("/metrics"))[1]
    for stream in streams:
        stream.close()


class Lengthy(Engine):
    """A whole answer of megabytes. It has the `status`, and all but its last byte comes before `go_on`."""

    status, is_cut = 200, False

    async def answer(self, request, body):
        whole = chat_answer(self)[-1] | {"id": "resp_1"}
        whole["choices"][0]["logprobs"] = LOGPROBS
        if self.status != 200:
            whole = {"error": {"message": "too long", "input": whole}}
        self.sent = json.dumps(whole).encode()
        response = web.StreamResponse(status=self.status, headers={"Content-Type": "application/json"})
        response.content_length = len(self.sent)
        await response.prepare(request)
        await response.write(self.sent[:-1])
        await self.go_on.wait()
        request.transport.abort() if self.is_cut else await response.write(self.sent[-1:])
        return response


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/embeddings"])
@in_fleet
async def test_a_long_whole_answer_is_passed_on_as_it_comes_and_still_read(fleet, path):
    engine = await fleet.add(kind=Lengthy)
    await fleet.start(flags=SMALL_LIMITS)
    async with fleet.http.post(path, json=chat_body("word " * 50, stream=False)) as reply:
        start = await reply.content.readexactly(len(engine.sent) - 1)
        engine.go_on.set()
        assert (reply.content_type, start + await reply.read()) == ("application/json", engine.sent)
    assert fleet.router.worker_stats()[0].cached_tokens == (0 if "embeddings" in path else CACHED_TOKENS)
    assert (fleet.router.recall("resp_1") is not None) == ("responses" in path)


@in_fleet
async def test_a_long_whole_answer_that_is_cut_does_not_look_whole(fleet):
    engine = await fleet.add(kind=Lengthy)
    await fleet.start()
    engine.is_cut = True
    async with fleet.http.post(CHAT, json=chat_body(stream=False)) as reply:
        engine.go_on.set()
        with pytest.raises(ClientPayloadError):
            await reply.read()
    assert fleet.router.stats().failures == 1


@in_fleet
async def test_of_a_long_error_the_client_gets_the_message(fleet):
    engine = await fleet.add(kind=Lengthy)
    await fleet.start()
    engine.status = 400
    engine.go_on.set()
    status, text = await fleet.post(CHAT, chat_body(stream=False))
    assert (status, json.loads(text)["error"]["message"]) == (400, "too long")


@in_fleet
async def test_an_answer_that_must_be_held_whole_counts_toward_the_total(fleet):
    engine = await fleet.add(kind=Lengthy)
    await fleet.start(flags=SMALL_LIMITS)
    engine.go_on.set()
    assert await fleet.chat() == 429  # it asks for a stream, and the worker gives none
    assert fleet.router.stats().failures == 0
