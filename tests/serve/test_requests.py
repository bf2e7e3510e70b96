"""Each route and dialect, through the official clients where they have one."""

import asyncio
import gzip
import json

import aiohttp
import pytest

from tests.support.serve.mocks import CACHED_TOKENS, WORDS, chat_body, in_fleet, until

pytestmark = pytest.mark.usefixtures("either_path")

HI = [{"role": "user", "content": "hi " * 50}]
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "hi " * 50},
    "/v1/responses": {"input": "hi " * 50},
    "/v1/messages": {"messages": HI},
    "/generate": {"text": "hi " * 50},
}


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions route
@in_fleet
async def test_the_official_clients_get_whole_and_streamed_answers(fleet):
    await fleet.start(None, flags="--api-key key")
    openai, anthropic, text = fleet.openai(), fleet.anthropic(), "".join(WORDS)
    assert (await openai.chat.completions.create(model="m", messages=HI)).choices[0].message.content == text
    chunks = await openai.completions.create(model="m", prompt="hi", stream=True)
    assert [chunk.choices[0].text async for chunk in chunks] == WORDS
    events = await openai.responses.create(model="m", input="hi", stream=True)
    assert [event.delta async for event in events if event.type.endswith("delta")] == WORDS
    assert (await openai.embeddings.create(model="m", input=["hi"])).data[0].embedding == [0.5]
    assert (await anthropic.messages.create(model="m", messages=HI, max_tokens=9)).content[0].text == text
    events = await anthropic.messages.create(model="m", messages=HI, max_tokens=9, stream=True)
    assert [event.delta.text async for event in events if event.type.endswith("delta")] == WORDS
    assert (await anthropic.messages.count_tokens(model="m", messages=HI)).input_tokens == 9
    for _, headers, _ in fleet.engines[0].seen:
        assert (headers.getall("Authorization"), headers["X-Request-Id"][:4]) == (["Bearer key"], "req-")
        assert "Accept-Encoding" not in headers


@in_fleet
async def test_conversations_stay_with_their_workers_under_the_default_policy(fleet):
    await fleet.start(None, None, None, flags="")
    assert fleet.router.policies.default_policy.name == "least_delay"
    for turns in range(1, 4):
        chats = [fleet.chat(*[f"{topic} " * 2000] * turns) for topic in range(6)]
        assert await asyncio.gather(*chats) == [WORDS] * 6
    topics = [{seen.body["messages"][0]["content"] for seen in engine.seen} for engine in fleet.engines]
    assert sum(map(len, topics)) == 6
    assert all(topics)


@pytest.mark.parametrize("path", BODIES)
@in_fleet
async def test_prefill_ends_at_the_first_content_and_the_answer_at_its_last_event(fleet, path):
    await fleet.start(("stall", 0))
    (engine,), (worker,) = fleet.engines, fleet.router.workers
    body = {**BODIES[path], "stream": True}
    request = asyncio.create_task(fleet.post(path, body))
    await until(lambda: engine.busy)
    await asyncio.sleep(0.05)  # the comment and the opening events arrive
    assert worker.pending_tokens > 30
    request.cancel()

    engine.fault = ("stall", 1)
    async with fleet.http.post(path, json=body):
        assert (worker.load, worker.pending_tokens) == (1, 0)

    engine.fault = ("stall", len(WORDS) + 1)  # leaves the body open after the last event
    status, text = await fleet.post(path, body)
    assert (status, worker.load) == (200, 0)
    assert WORDS[-1] in text
    engine.go_on.set()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", sorted(BODIES.keys() - {"/v1/completions"}))
@in_fleet
async def test_the_engines_count_of_cached_tokens_reaches_the_router(fleet, path, stream):
    await fleet.start(None)
    await fleet.post(path, {**BODIES[path], "stream": stream})
    assert fleet.router.worker_stats()[0].cached_tokens == CACHED_TOKENS


@in_fleet
async def test_media_have_their_weight(fleet):
    await fleet.start(None)
    await fleet.chat([{"type": "image_url", "image_url": {"url": f"data:,{number}"}} for number in range(30)])
    assert fleet.router.stats().input_tokens == pytest.approx(30 * 900, rel=0.02)


@in_fleet
async def test_salts_keep_prefixes_apart(fleet):
    await fleet.start(None, flags="")
    for salt in ["a", "b", None]:
        await fleet.chat("x" * 4000, cache_salt=salt)
    before = fleet.router.stats()
    assert before.matched_tokens == 0
    await fleet.chat("x" * 4000, cache_salt="b")
    after = fleet.router.stats()  # the engine's counts have changed how many characters make a token
    assert after.matched_tokens > 0.9 * (after.input_tokens - before.input_tokens) > 0


@in_fleet
async def test_a_routing_key_keeps_a_session_on_one_worker(fleet):
    await fleet.start(None, None, None, flags="--policy manual --routing-key-headers X-Other X-Session")
    for number in range(9):
        await fleet.post("/v1/chat/completions", chat_body(str(number)), headers={"X-Session": "s"})
    assert sorted(fleet.counts()) == [0, 0, 9]


@in_fleet
async def test_a_rank_goes_where_the_engines_read_it(fleet):
    engine = await fleet.add()
    await fleet.serve("--worker-urls", f"{engine.url}@2")
    await fleet.post("/v1/chat/completions?beta=true", chat_body(), headers={"x-data-parallel-rank": "0"})
    await fleet.post("/generate", {"text": "hi"})
    chat, generate = engine.seen
    assert (chat.path, chat.body) == ("/v1/chat/completions?beta=true", chat_body())
    assert chat.headers.getall("X-data-parallel-rank") == ["2"]
    assert generate.body == {"text": "hi", "routed_dp_rank": 2}


@in_fleet
async def test_a_compressed_body_is_passed_on_plain(fleet):
    await fleet.start(None)
    data, headers = gzip.compress(b'{"prompt": "hi"}'), {"Content-Encoding": "gzip"}
    async with fleet.http.post("/v1/completions", data=data, headers=headers, expect100=True) as response:
        assert response.status == 200
    assert fleet.engines[0].seen[0].body == {"prompt": "hi"}


@in_fleet
async def test_bad_and_oversized_bodies_reach_no_worker(fleet):
    await fleet.start(None, flags="--max-payload-size 50000")
    bad = [b"", b"{", b"[]", b"\xff", b'{"messages": 1}', b'{"a":' + b"[" * 40_000, json.dumps({"model": "m" * 5000})]
    zipped = {"Content-Encoding": "gzip"}
    cases = [(body, {}, 400) for body in bad]
    cases += [(b"not gzip", zipped, 400), (b" " * 50_001, {}, 413), (gzip.compress(b" " * 10**6), zipped, 413)]
    for body, headers, status in cases:
        async with fleet.http.post("/v1/chat/completions", data=body, headers=headers) as response:
            assert response.status == status
            assert headers or (await response.json())["error"]["code"] == status
    assert fleet.counts() == [0]


@in_fleet
async def test_an_oversized_body_is_refused_before_it_is_sent(fleet):
    await fleet.start(None)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(fleet.url.rpartition(":")[2]))
    writer.write(b"POST /generate HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 9000000000\r\n\r\n")
    assert (await reader.readline()).split()[1] == b"413"
    writer.close()


@in_fleet
async def test_odd_bytes_in_a_header_or_a_query_do_not_break_a_request(fleet):
    await fleet.start(None, flags="--policy manual")
    reader, writer = await asyncio.open_connection("127.0.0.1", int(fleet.url.rpartition(":")[2]))
    head = b"POST /generate?a=%zz%ff HTTP/1.1\r\nHost: a\r\nX-SMG-Routing-Key: caf\xe9\r\nContent-Length: 13\r\n\r\n"
    writer.write(head + b'{"text":"hi"}')
    assert (await reader.readline()).split()[1] == b"200"
    writer.close()


@in_fleet
async def test_requests_past_the_limits_get_429(fleet):
    await fleet.start(("stall", 1), flags="--max-concurrent-requests 2")
    async with fleet.http.post("/v1/chat/completions", json=chat_body()):
        fleet.router.set_max_load(fleet.engines[0].url, 1)
        assert await fleet.chat() == 429
        fleet.router.set_max_load(fleet.engines[0].url, None)
        async with fleet.http.post("/v1/chat/completions", json=chat_body()):
            assert await fleet.chat() == 429
            assert (await fleet.get("/health"))[0] == 200
    assert fleet.counts() == [2]


@in_fleet
async def test_a_key_guards_everything_but_health(fleet, caplog):
    await fleet.start(500, flags="--api-key s3cret --log-level debug")
    caplog.set_level("DEBUG", "radixlib")
    for headers in [{}, {"Authorization": "Bearer s3cre"}, {"Authorization": "s3cret"}, {"X-Api-Key": "é"}]:
        status, text = await fleet.post("/v1/chat/completions", chat_body(), headers=headers)
        assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    pages = ["/health", "/metrics", "/workers", "/v1/models", "/v1/responses/resp_1"]
    assert [(await fleet.get(path))[0] for path in pages] == [200, 401, 401, 401, 401]
    assert fleet.counts() == [0]

    await fleet.post("/v1/chat/completions", chat_body("private words"), headers={"X-Api-Key": "s3cret"})
    with pytest.raises(aiohttp.ClientResponseError):
        await fleet.get("/health", headers={"Authorization": "Bearer " + "s3cret" * 12_000}, raise_for_status=True)
    assert "answered 500" in caplog.text
    assert "s3cret" not in caplog.text
    assert "private" not in caplog.text


@in_fleet
async def test_every_key_that_is_given_opens_the_server_and_workers_get_only_the_first(fleet):
    await fleet.start(None, flags="--api-key one --api-key two")
    for key, status in ("one", 200), ("two", 200), ("three", 401):
        assert (await fleet.post("/v1/chat/completions", chat_body(), headers={"X-Api-Key": key}))[0] == status
    sent = [(seen.headers["Authorization"], seen.headers.get("X-Api-Key")) for seen in fleet.engines[0].seen]
    assert sent == [("Bearer one", None)] * 2


@in_fleet
async def test_metrics_have_a_port_of_their_own_that_needs_no_key_and_serves_nothing_else(fleet):
    await fleet.start(None, flags="--api-key key --prometheus-port 0")
    assert fleet.engines[0].url in (await fleet.get("/metrics", headers={"X-Api-Key": "key"}))[1]
    assert fleet.server.metrics_url.startswith("http://127.0.0.1:")
    await fleet.connect(fleet.server.metrics_url)
    assert fleet.engines[0].url in (await fleet.get("/metrics"))[1]
    assert ((await fleet.get("/workers"))[0], await fleet.chat()) == (404, 404)


@in_fleet
async def test_other_paths_and_methods_reach_no_worker(fleet):
    await fleet.start(None)
    assert [(await fleet.post(path, {}))[0] for path in ["/flush_cache", "/workers", "/v1/responses/a/b"]] == [
        404,
        405,
        404,
    ]
    assert (await fleet.get("/generate"))[0] == 405
    assert fleet.router.stats().routes == 0


@in_fleet
async def test_the_status_pages(fleet):
    await fleet.start(None, flags="--capacity 5k")
    await fleet.chat()
    url = fleet.engines[0].url
    (row,) = (await fleet.get("/workers"))[1]["workers"]
    assert (row["url"], row["state"], row["capacity"], row["routes"]) == (url, "ready", 5000, 1)
    metrics = (await fleet.get("/metrics"))[1]
    assert f'radixlib_worker_routes_total{{worker="{url}"}} 1.0' in metrics
    assert 'radixlib_serve_first_token_seconds_count{model="m"} 1.0' in metrics
    assert 'radixlib_serve_requests_total{path="/v1/chat/completions",status="200"} 1.0' in metrics
