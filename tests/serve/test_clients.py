"""What real clients send and expect: other routes, forms, browsers, compression, patience and retries."""

import asyncio
import json
import sys
from email.utils import formatdate
from time import time

import aiohttp
import pytest
from aiohttp import web

from radixlib.serve._http import clients
from radixlib.serve._requests import keep_alive
from radixlib.serve._requests.routes import FORM_PATHS, PATHS
from tests.support.serve import pages
from tests.support.serve.mocks import WORDS, Engine, Seen, chat_body, in_fleet, until

pytestmark = pytest.mark.usefixtures("either_path")

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT, PAGE = "/v1/chat/completions", "https://chat.example"


class Fixed(Engine):
    """Its `fault` is the arguments of its reply to any POST."""

    async def handle(self, request):
        if request.method != "POST":
            return await super().handle(request)
        self.seen.append(Seen(request.path, request.headers, await request.read()))
        return web.Response(**{"text": "{}", "content_type": "application/json"} | (self.fault or {}))


@in_fleet
async def test_each_route_has_the_same_key_and_choice_of_model(fleet):
    _, right = [await fleet.add(None, pages.vllm(model=name), Fixed) for name in "ab"]
    await fleet.start(flags="--api-key k")
    key = {"X-Api-Key": "k"}
    for path in sorted(PATHS - FORM_PATHS):
        assert (await fleet.post(path, {"model": "b"}))[0] == 401
        assert (await fleet.post(path, {"model": "c"}, headers=key))[0] == 404
        assert await fleet.post(path, {"model": "b"}, headers=key) == (200, "{}")
        assert right.seen[-1].path == path
    for path in "/sleep", "/flush_cache", "/v1/load_lora_adapter", "/lora-adapters", "/slots/0", "/abort_request":
        assert (await fleet.post(path, {"model": "b"}, headers=key))[0] == 404
    assert fleet.counts() == [0, len(PATHS - FORM_PATHS)]


@in_fleet
async def test_a_form_chooses_by_its_model_and_its_file_is_left_alone(fleet):
    _, right = [await fleet.add(None, pages.vllm(model=name), Fixed) for name in ("a", "whisper")]
    await fleet.start(flags="--model-alias ears=whisper")
    sound = b'\xff\r\nContent-Disposition: form-data; name="model"\r\n\r\na\r\n'
    form = aiohttp.FormData()
    form.add_field("file", sound, filename="a.wav")
    form.add_field("model", "ears")
    async with fleet.http.post("/v1/audio/transcriptions", data=form) as reply:
        assert reply.status == 200
    assert sound in right.seen[0].body
    assert b'name="model"\r\n\r\nwhisper\r\n' in right.seen[0].body
    assert (await fleet.post("/v1/audio/transcriptions", {"model": "a"}))[0] == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("origin", [PAGE, "https://other.example"])
@in_fleet
async def test_only_listed_pages_may_call_from_a_browser(fleet, origin, stream):
    await fleet.start(None, flags=f"--api-key k --cors-allowed-origins {PAGE}")
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    async with fleet.http.options(CHAT, headers=asked) as reply:
        allowed = reply.status, reply.headers.get("Access-Control-Allow-Headers")
    assert allowed == ((204, "x-api-key") if origin == PAGE else (403, None))
    async with fleet.http.post(CHAT, json=chat_body(stream=stream), headers=asked | {"X-Api-Key": "k"}) as reply:
        assert reply.headers.get("Access-Control-Allow-Origin") == (PAGE if origin == PAGE else None)


@in_fleet
async def test_an_engine_cannot_open_the_server_to_every_page(fleet):
    await fleet.add({"headers": {"Access-Control-Allow-Origin": "*"}}, kind=Fixed)
    await fleet.start()
    async with fleet.http.post(CHAT, json=chat_body(stream=False), headers={"Origin": PAGE}) as reply:
        assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (200, None)


@in_fleet
async def test_a_zstd_body_and_a_long_header_are_served(fleet):
    await fleet.add(kind=Fixed)
    await fleet.start()
    body = json.dumps(chat_body(stream=False)).encode()
    headers = {"Content-Encoding": "zstd", "Content-Type": "application/json"}
    async with fleet.http.post(CHAT, data=zstd.compress(body), headers=headers) as reply:
        assert (reply.status, fleet.engines[0].seen[0].body) == (200, body)
    assert (await fleet.get("/health", headers={"Cookie": "x" * 20_000}))[0] == 200


@pytest.mark.parametrize(
    "useless",
    [{"text": "<html>", "content_type": "text/html"}, {"text": ""}, {"text": '{"error": {"message": "no"}}'}],
)
@in_fleet
async def test_a_200_that_is_no_answer_is_tried_elsewhere(fleet, useless):
    await fleet.add(useless, kind=Fixed)
    await fleet.start(None)
    for _ in range(2):
        assert "".join(WORDS) in (await fleet.post(CHAT, chat_body(stream=False)))[1]
    assert fleet.router.worker_stats()[0].failures > 0


@pytest.mark.parametrize("as_date", [False, True])
@in_fleet
async def test_retry_after_is_kept_and_obeyed(fleet, as_date):
    wait = formatdate(time() + 600, usegmt=True) if as_date else "600"
    await fleet.add({"status": 429, "headers": {"Retry-After": wait}}, kind=Fixed)
    await fleet.start()
    async with fleet.http.post(CHAT, json=chat_body()) as reply:
        assert (reply.status, reply.headers["Retry-After"], fleet.counts()) == (429, wait, [1])


@in_fleet
async def test_the_sdks_do_not_repeat_what_several_workers_have_failed(fleet):
    import openai

    await fleet.start(500, 500)
    with pytest.raises(openai.InternalServerError):
        await fleet.openai().with_options(max_retries=2).chat.completions.create(**chat_body())
    assert fleet.counts() == [1, 1]


@in_fleet
async def test_a_prompt_that_is_too_long_goes_to_a_worker_with_a_longer_context(fleet):
    refusal = {"status": 400, "text": '{"error": {"message": "This model\'s maximum context length is 100 tokens."}}'}
    for context, kind in (100, Fixed), (100, Fixed), (900, Engine):
        told = pages.vllm()
        told["/v1/models"]["data"][0]["max_model_len"] = context
        await fleet.add(refusal if kind is Fixed else None, told, kind)
    await fleet.start()
    assert [await fleet.chat() for _ in range(3)] == [WORDS] * 3
    assert (sum(fleet.counts()[:2]) in (1, 2, 3), fleet.router.stats().failures) == (True, 0)


@in_fleet
async def test_an_adapter_is_served_as_soon_as_it_is_loaded(fleet):
    for name in "mmn":
        await fleet.add(pages=pages.vllm(model=name))
    await fleet.start()
    fleet.engines[1].pages.update(pages.vllm(adapters=["sql"]))
    assert (await fleet.chat(model="sql"), fleet.counts()) == (WORDS, [0, 1, 0])


@pytest.mark.parametrize("second", [None, 400])
@in_fleet
async def test_a_stream_that_waits_is_kept_alive_and_can_still_be_retried(fleet, monkeypatch, second):
    monkeypatch.setattr(keep_alive, "INTERVAL", 0.02)
    first = await fleet.add(("stall", 0))
    await fleet.add(second, pages={"/health": 503})
    await fleet.start(flags="--health-check-interval-secs 0.02")
    async with fleet.http.post(CHAT, json=chat_body()) as reply:
        assert await reply.content.readuntil(b"\n\n") == keep_alive.COMMENT
        fleet.engines[1].pages["/health"] = ""
        await until(lambda: fleet.router.workers[1].healthy)
        await first.stop()
        text = await reply.text()
    assert ("event: error" in text, text.count('"role"')) == ((True, 0) if second else (False, 1))


@in_fleet
async def test_a_stalled_upload_gives_up_its_place(fleet, monkeypatch):
    monkeypatch.setattr(clients, "UPLOAD_SECONDS", 0.05)
    await fleet.start(None)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(fleet.url.rpartition(":")[2]))
    writer.write(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


@in_fleet
async def test_a_stream_to_an_http_10_client_is_closed(fleet):
    await fleet.start(None)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(fleet.url.rpartition(":")[2]))
    body = json.dumps(chat_body())
    writer.write(
        f"POST {CHAT} HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    assert (await reader.read()).endswith(b"data: [DONE]\n\n")
    writer.close()
