"""Mock engines on loopback, and a harness that puts the server in front of them."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import socket
import time
from typing import NamedTuple

import aiohttp
from aiohttp import web

from tests.support.serve.pages import models

WORDS = ["Hello", ", data: [DONE]", " world"]
CACHED_TOKENS = 7
STEP_SECONDS = 0.001  # between two tokens, so that each is a read of its own
RESPONSE_NUMBERS = itertools.count()
PLAIN_HTTP = {"trust_env": False, "verify": False}  # no proxy, and no time spent loading certificates


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict


def event(document, *, named=False):
    return ((f"event: {document['type']}\n" if named else "") + f"data: {json.dumps(document)}\n\n").encode()


def http_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def chat_answer(_):
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    chunks = [event({"choices": [{"index": 0, "delta": {"content": word}}]}) for word in WORDS]
    start = event({"id": "chat", "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "".join(WORDS)}}
    stop = event({"choices": [{"index": 0, "delta": {"content": ""}, "finish_reason": "stop"}]})
    end = stop + event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
    return start, chunks, end, {"id": "chat", "choices": [choice], "usage": usage}


def completion_answer(_):
    chunks = [event({"choices": [{"index": 0, "text": word}]}) for word in WORDS]
    return b"", chunks, b"data: [DONE]\n\n", {"choices": [{"index": 0, "text": "".join(WORDS)}]}


def responses_answer(engine):
    response = {"id": f"resp_{next(RESPONSE_NUMBERS)}", "object": "response", "status": "in_progress", "output": []}
    engine.stored.add(response["id"])
    start = event({"type": "response.created", "response": response}, named=True)
    chunks = [event({"type": "response.output_text.delta", "delta": word}, named=True) for word in WORDS]
    usage = {"input_tokens": 9, "input_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    whole = {**response, "status": "completed", "usage": usage}
    return start, chunks, event({"type": "response.completed", "response": whole}, named=True), whole


def messages_answer(_):
    usage = {"input_tokens": 2, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": 0}
    message = {"id": "msg", "type": "message", "role": "assistant", "content": [], "usage": usage}
    block = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    start = event({"type": "message_start", "message": message}, named=True) + event(block, named=True)
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    chunks = [event({"type": "content_block_delta", "index": 0, "delta": delta}, named=True) for delta in deltas]
    whole = {**message, "content": [{"type": "text", "text": "".join(WORDS)}]}
    return start, chunks, event({"type": "message_stop"}, named=True), whole


def generate_answer(engine):
    info = {"cached_tokens": CACHED_TOKENS, "input_token_logprobs": engine.prompt_logprobs, **engine.meta_info}
    texts = itertools.accumulate(WORDS)
    parts = [{"text": text, "meta_info": {**info, "completion_tokens": n}} for n, text in enumerate(texts, 1)]
    return b"", [event(part) for part in parts], b"data: [DONE]\n\n", parts[-1]


ANSWERS = {
    "/v1/chat/completions": chat_answer,
    "/v1/completions": completion_answer,
    "/v1/responses": responses_answer,
    "/v1/messages": messages_answer,
    "/generate": generate_answer,
    "/v1/embeddings": lambda _: (b"", [], b"", {"data": [{"index": 0, "embedding": [0.5]}]}),
    "/v1/messages/count_tokens": lambda _: (b"", [], b"", {"input_tokens": 9}),
}


class Engine:
    """Answers WORDS in the dialect of each route, and GET requests from `pages`.

    `fault` is a status to give, or (what, n): "stall", "crash", "stop" or "error" after n words. A stall lasts until
    `go_on` is set. Any of these may be changed while it runs. A `Fleet` stops an engine that is "never up" at once, and
    one that is "down" once the server has read it.
    """

    def __init__(self, fault=None, pages=None):
        self.fault, self.pages = fault, {"/health": "", **models("someone", "m"), **(pages or {})}
        self.seen, self.stored, self.prompt_logprobs, self.meta_info = [], set(), [], {}
        self.busy = self.port = 0
        self.go_on = asyncio.Event()
        self.runner = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        """On the same port as before, if it has been stopped."""
        self.runner = web.ServerRunner(web.Server(self.handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        self.port = self.runner.addresses[0][1]
        return self

    async def stop(self):
        if self.runner is not None:
            runner, self.runner = self.runner, None
            await runner.cleanup()

    async def handle(self, request):
        if request.path.startswith("/v1/responses/"):
            name = request.path.split("/")[3]
            return web.json_response({"id": name}, status=200 if name in self.stored else 404)
        if request.method == "GET" or request.path not in ANSWERS:
            page = self.pages.get(request.path, 404)
            if isinstance(page, int):
                return web.Response(status=page)
            return web.Response(text=page) if isinstance(page, str) else web.json_response(page)
        body = json.loads(await request.content.read())
        self.seen.append(Seen(request.path_qs, request.headers, body))
        self.busy += 1
        try:
            return await self.answer(request, body)
        except ConnectionError:
            return web.Response()
        finally:
            self.busy -= 1

    async def answer(self, request, body):
        fault = self.fault
        if body.get("previous_response_id") not in {None, *self.stored}:
            fault = 404
        if isinstance(fault, int):
            return web.json_response({"error": {"message": "from the worker"}}, status=fault)
        what, after = fault or (None, None)
        start, chunks, end, whole = ANSWERS[request.path](self)
        if not body.get("stream"):
            if what == "stall":
                await self.go_on.wait()
            elif what is not None:
                request.transport.abort()
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": keep-alive\n\n" + start)
        for sent, chunk in enumerate([*chunks, end, b""]):
            if sent == after and what == "stall":
                await self.go_on.wait()
            elif sent == after:
                await asyncio.sleep(0.02)
                if what == "crash":
                    request.transport.abort()
                elif what == "error":
                    await response.write(event({"error": {"message": "from the worker"}}) + b"data: [DONE]\n\n")
                return response
            await response.write(chunk)
            await asyncio.sleep(STEP_SECONDS)
        return response


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Fleet(contextlib.AsyncExitStack):
    """Engines, a server in this process, and a client of it."""

    router = None
    skipped = 0.0  # seconds by which the router's clock is ahead

    def __init__(self):
        super().__init__()
        self.engines = []

    def clock(self):
        return time.monotonic() + self.skipped

    async def add(self, fault=None, pages=None, kind=Engine):
        self.engines.append(engine := await kind(fault, pages).start())
        self.push_async_callback(engine.stop)
        if fault == "never up":
            await self.take_down(engine)
        return engine

    async def take_down(self, engine):
        await engine.stop()
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", engine.port))  # keeps the port ours

    async def start(self, *faults, flags="--policy round_robin"):
        """A server in front of the engines added so far, and of one more for each fault."""
        for fault in faults:
            await self.add(fault)
        await self.serve(*flags.split(), "--worker-urls", *(engine.url for engine in self.engines))

    async def serve(self, *argv):
        from radixlib.serve._command import make_router
        from radixlib.serve._flags import parse_options
        from radixlib.serve._server import Server

        self.options = parse_options(["--port", "0", "--retry-initial-backoff-ms", "1", *argv])
        self.router = make_router(self.options, self.clock)
        self.server = await self.enter_async_context(Server(self.router, self.options))
        await self.connect(self.server.url)
        for engine in self.engines:
            if engine.fault == "down":
                await self.take_down(engine)

    async def connect(self, url):
        self.url = url
        self.http = await self.enter_async_context(aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)))

    def openai(self, key="key"):
        import openai

        direct = openai.DefaultAsyncHttpxClient(**PLAIN_HTTP)
        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)
        self.push_async_callback(client.close)
        return client

    def anthropic(self, key="key"):
        import anthropic

        direct = anthropic.DefaultAsyncHttpxClient(**PLAIN_HTTP)
        client = anthropic.AsyncAnthropic(base_url=self.url, api_key=key, max_retries=0, http_client=direct)
        self.push_async_callback(client.close)
        return client

    async def post(self, path, body, **options):
        async with self.http.post(path, json=body, **options) as response:
            return response.status, await response.text()

    async def get(self, path, **options):
        async with self.http.get(path, **options) as response:
            return response.status, await (response.json() if "json" in response.content_type else response.text())

    async def chat(self, *texts, **fields):
        """The words of a streamed answer, or the status of an error."""
        status, text = await self.post("/v1/chat/completions", chat_body(*texts, **fields))
        events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
        words = [choice["delta"]["content"] for one in events for choice in one.get("choices", [])]
        return list(filter(None, words)) if status == 200 else status

    def counts(self):
        return [len(engine.seen) for engine in self.engines]

    def load(self):
        stats = self.router.stats()
        return stats.load + stats.pending_tokens


def chat_body(*texts, **fields):
    messages = [{"role": "user", "content": text} for text in texts or ["hi"]]
    return {"model": "m", "messages": messages, "stream": True, **fields}


def in_fleet(test=None, *, patience=120):
    """Runs an async test on a `fleet`. Afterwards every load must be back at zero, and no engine be generating."""
    if test is None:
        return functools.partial(in_fleet, patience=patience)

    async def main(arguments):
        async with asyncio.timeout(patience), Fleet() as fleet:
            await test(fleet, **arguments)
            await until(lambda: not any(engine.busy for engine in fleet.engines))
            if fleet.router is not None:
                await until(lambda: fleet.load() == fleet.server.in_flight == 0)
                fleet.router.check()

    def run(**arguments):
        asyncio.run(main(arguments))

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run
