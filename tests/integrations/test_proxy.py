import asyncio
import contextlib
import io
import json
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import openai
import pytest
from aiohttp import web

from radixlib import Router

ROOT = Path(__file__).parents[2]
Proxy = runpy.run_path(str(ROOT / "docs/examples/proxy.py"))["Proxy"]
WORDS = ["Hello", ", data: [DONE]", " world"]


class Engine:
    """A worker that streams WORDS, or goes wrong as `fault` says."""

    def __init__(self, fault=None):
        self.fault, self.seen, self.busy = fault, [], 0
        self.app = web.Application()
        self.app.add_routes([web.post("/v1/chat/completions", self.handle)])

    async def handle(self, request):
        self.seen.append((request.headers, await request.json()))
        self.busy += 1
        try:
            return await self.answer(request)
        finally:
            self.busy -= 1

    async def answer(self, request):
        if isinstance(self.fault, int):
            return web.json_response({"error": {"message": "from the worker"}}, status=self.fault)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for sent, word in enumerate(WORDS):
            if self.fault == ("stall", sent):
                await asyncio.sleep(30)
            if self.fault == ("crash", sent):
                await asyncio.sleep(0.05)
                request.transport.abort()
                return response
            chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": word}}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response


class Fleet(contextlib.AsyncExitStack):
    async def serve(self, app):
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    def refusing_url(self):
        """A port that is ours, and on which nothing listens."""
        bound = self.enter_context(socket.socket())
        bound.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{bound.getsockname()[1]}"

    async def start(self, *faults, policy="round_robin", suffix="", **options):
        self.router, self.engines = Router(policy, seed=0), [Engine(fault) for fault in faults]
        for engine in self.engines:
            url = self.refusing_url() if engine.fault == "down" else await self.serve(engine.app)
            self.router.add_worker(url + suffix)
        await self.connect(await self.serve(Proxy(self.router, **options).app))

    async def connect(self, url):
        self.url = url
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        self.client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0, http_client=direct)
        self.push_async_callback(self.client.close)

    async def open_stream(self, *texts):
        messages = [{"role": "user", "content": text} for text in texts or ["hi"]]
        return await self.client.chat.completions.create(model="m", messages=messages, stream=True)

    async def chat(self, *texts):
        return [chunk.choices[0].delta.content async for chunk in await self.open_stream(*texts)]

    def load(self):
        return sum(worker.load + worker.pending_tokens for worker in self.router.workers)

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition():
                await asyncio.sleep(0.005)


@pytest.fixture
def run():
    """Runs a scenario; then every load must be back at zero, and no worker be left generating."""

    async def main(scenario):
        async with Fleet() as fleet:
            await scenario(fleet)
            await fleet.until(lambda: fleet.load() == 0 and not any(engine.busy for engine in fleet.engines))

    return lambda scenario: asyncio.run(main(scenario))


def test_conversations_stream_and_stay_with_their_workers(run):
    async def scenario(fleet):
        await fleet.start(None, None, None, policy=None)
        for turns in range(1, 4):
            chats = [fleet.chat(*[f"{topic} " * 2000] * turns) for topic in range(6)]
            assert await asyncio.gather(*chats) == [WORDS] * 6
        topics = [{body["messages"][0]["content"] for _, body in engine.seen} for engine in fleet.engines]
        assert sum(map(len, topics)) == 6
        assert all(topics)
        headers, _ = fleet.engines[0].seen[0]
        assert (headers["Authorization"], headers["X-Request-Id"][:4]) == ("Bearer key", "req-")

    run(scenario)


@pytest.mark.parametrize("fault", ["down", 500, ("stall", 0), ("crash", 0)])
def test_a_failure_before_the_first_byte_goes_to_another_worker(run, fault):
    async def scenario(fleet):
        await fleet.start(fault, None, timeout=0.3 if fault == ("stall", 0) else 10)
        assert [await fleet.chat() for _ in range(2)] == [WORDS] * 2
        assert len(fleet.engines[1].seen) == 2
        assert fault == "down" or fleet.engines[0].seen

    run(scenario)


@pytest.mark.parametrize("size, expect100", [(10, False), (10, True), (2**24, False)])
def test_a_frozen_worker_that_never_reads_the_body_times_out(run, size, expect100):
    async def scenario(fleet):
        await fleet.start(timeout=0.2)
        frozen = fleet.enter_context(socket.create_server(("127.0.0.1", 0)))  # the kernel still accepts connections
        fleet.router.add_worker(f"http://127.0.0.1:{frozen.getsockname()[1]}")
        url, body = f"{fleet.url}/v1/completions", io.BytesIO(json.dumps({"prompt": "x" * size}).encode())
        async with (
            asyncio.timeout(10),
            aiohttp.ClientSession() as session,
            session.post(url, data=body, expect100=expect100) as response,
        ):
            assert response.status == 502

    run(scenario)


@pytest.mark.parametrize("fault", [("stall", 1), ("crash", 1)])
def test_a_failure_after_the_first_byte_reaches_the_client_and_is_not_retried(run, fault):
    async def scenario(fleet):
        await fleet.start(fault, fault, timeout=0.3)
        stream = await fleet.open_stream()
        assert (await anext(stream)).choices[0].delta.content == "Hello"
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            await anext(stream)
        assert sum(len(engine.seen) for engine in fleet.engines) == 1

    run(scenario)


@pytest.mark.parametrize("sent", [0, 1])
def test_a_client_that_hangs_up_frees_its_worker(run, sent):
    async def scenario(fleet):
        await fleet.start(("stall", sent))
        for _ in range(12):  # more than would open the circuit breaker, if it were the worker's fault
            chat = asyncio.create_task(fleet.chat())
            await fleet.until(lambda: fleet.engines[0].busy)
            assert fleet.load() > 0
            chat.cancel()
            await fleet.until(lambda: fleet.load() == fleet.engines[0].busy == 0)
        assert len(fleet.engines[0].seen) == 12

    run(scenario)


@pytest.mark.parametrize(
    "faults, status, tried", [((), 503, 0), ((500,) * 4, 502, 3), ((500,), 502, 1), ((400,) * 2, 400, 1)]
)
def test_what_the_client_hears_when_no_worker_answers(run, faults, status, tried):
    async def scenario(fleet):
        await fleet.start(*faults, policy=None)
        with pytest.raises(openai.APIStatusError) as caught:
            await fleet.chat()
        assert (caught.value.status_code, sum(len(engine.seen) for engine in fleet.engines)) == (status, tried)
        assert fleet.router.stats().index_size == 0

    run(scenario)


def test_bad_and_oversized_bodies_reach_no_worker(run):
    async def scenario(fleet):
        await fleet.start(None, max_body=50_000)
        cases = [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b'{"messages": 1}', 400), (b" " * 50_001, 413)]
        async with aiohttp.ClientSession() as session:
            for body, status in [*cases, (b"[" * 40_000, 400), (json.dumps({"model": "m" * 5000}), 400)]:
                async with session.post(f"{fleet.url}/v1/chat/completions", data=body) as response:
                    assert (response.status, (await response.json())["error"]["code"]) == (status, status)
            async with session.post(response.url, data=b"not gzip", headers={"Content-Encoding": "gzip"}) as response:
                assert response.status == 400
        assert fleet.engines[0].seen == []

    run(scenario)


def test_a_rank_goes_into_the_body(run):
    async def scenario(fleet):
        await fleet.start(None, suffix="@2")
        assert await fleet.chat() == WORDS
        assert fleet.engines[0].seen[0][1]["data_parallel_rank"] == 2

    run(scenario)


def test_the_command_line_serves_on_loopback():
    async def scenario():
        async with Fleet() as fleet, asyncio.timeout(30):
            worker = await fleet.serve(Engine().app)
            script = "import runpy; runpy.run_path('docs/examples/proxy.py', run_name='__main__')"
            flags = ["--port", "0", "--policy", "cache_aware", "--worker-urls", worker]
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-u", "-c", script, *flags, cwd=ROOT, stdout=subprocess.PIPE
            )
            fleet.push_async_callback(process.wait)
            fleet.callback(process.terminate)
            (url,) = [word for word in (await process.stdout.readline()).decode().split() if "://" in word]
            assert url.startswith("http://127.0.0.1:")
            await fleet.connect(url)
            assert await fleet.chat() == WORDS

    asyncio.run(scenario())
