"""The CPU time of `radixlib serve` and the real gateways, for a long request and for a streamed chunk.

Each figure is the router's own process time, the median of rounds in which the routers take turns.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from statistics import median

from aiohttp import web

from benchmarks.harness import report
from benchmarks.harness.measure import machine
from tests.support.serve.mocks import Engine, chat_answer, event
from tests.support.serve.routers import COMMANDS, OURS, SGLANG_ROUTER, RouterProcess, running, sglang_pages

WORKERS, CLIENTS, STREAMS = 8, 16, 200
REQUESTS, CHUNKS = 160, 10  # in a round: requests in all, and chunks of each stream
TURNS, TURN_CHARS = 13, 4000  # 13,000 tokens
GOAL = 1.5  # sglang-router's CPU for a request over ours
PATH, JSON = "/v1/chat/completions", {"Content-Type": "application/json"}
CHUNK = event(
    {
        "id": "chatcmpl-0123456789abcdef0123456789abcdef",
        "object": "chat.completion.chunk",
        "created": 1_700_000_000,
        "model": "m",
        "choices": [{"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}],
    }
)


class Worker(Engine):
    """Gives a long request a short answer. A short request's stream is left to the driver, in `streams`."""

    def __init__(self, streams: list[web.StreamResponse]) -> None:
        super().__init__(pages=sglang_pages())
        self.streams = streams

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path != PATH:
            return await super().handle(request)
        is_long = len(await request.content.read()) > TURN_CHARS
        start, chunks, end, _ = chat_answer(self)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in [start, *chunks, end] if is_long else [CHUNK]:
            await response.write(chunk)
            await asyncio.sleep(0)
        if not is_long:
            self.streams.append(response)
            await self.go_on.wait()
        return response


def long_bodies(first: int) -> list[bytes]:
    """Turns of 50 conversations, each with a new last message."""
    words = ["the", "quick", "brown", "fox,", "and", "why", "it", "jumps;", "café\n"]
    prose = " ".join(random.Random(0).choices(words, k=TURN_CHARS))[:TURN_CHARS]
    bodies = []
    for number in range(first, first + REQUESTS):
        texts = [f"{number % 50} {prose}"] * (TURNS - 1) + [f"{number} {prose}"]
        messages = [
            {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)
        ]
        bodies.append(json.dumps({"model": "m", "messages": messages, "stream": True}).encode())
    return bodies


async def cost_of_a_request(router: RouterProcess, bodies: list[bytes]) -> float:
    async def client(own: list[bytes]) -> None:
        for body in own:
            async with router.http.post(PATH, data=body, headers=JSON, raise_for_status=True) as response:
                if not (await response.read()).endswith(b"[DONE]\n\n"):
                    raise RuntimeError("an answer was cut short")

    before = router.cpu_seconds()
    await asyncio.gather(*(client(bodies[number::CLIENTS]) for number in range(CLIENTS)))
    return (router.cpu_seconds() - before) / len(bodies)


async def cost_of_a_chunk(router: RouterProcess, streams: list[web.StreamResponse]) -> float:
    """Each chunk is read before the next of its stream is written, so that no router can pass on two at once."""
    body = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    streams.clear()
    replies = await asyncio.gather(*(router.http.post(PATH, json=body, raise_for_status=True) for _ in range(STREAMS)))
    for reply in replies:
        await reply.content.readuntil(b"\n\n")
    while len(streams) < STREAMS:
        await asyncio.sleep(0.01)
    before = router.cpu_seconds()
    for _ in range(CHUNKS):
        for stream in streams:
            await stream.write(CHUNK)
        for reply in replies:
            await reply.content.readuntil(b"\n\n")
    cost = (router.cpu_seconds() - before) / (STREAMS * CHUNKS)
    for stream in streams:
        await stream.write_eof(b"data: [DONE]\n\n")
    for reply in replies:
        await reply.read()
    return cost


async def measure(names: Sequence[str], rounds: int) -> dict[str, tuple[float, float]]:
    streams: list[web.StreamResponse] = []
    async with AsyncExitStack() as stack:
        workers = [await Worker(streams).start() for _ in range(WORKERS)]
        for worker in workers:
            stack.push_async_callback(worker.stop)
        flags = ["--worker-urls", *(worker.url for worker in workers)]
        routers = {}
        for name in names:  # no polls, whose cost goes by the second and not by the request
            quiet = ["--disable-health-check", *["--load-monitor-interval", "3600"] * (name != SGLANG_ROUTER)]
            routers[name] = await stack.enter_async_context(running(name, [*flags, *quiet], WORKERS))
        requests: dict[str, list[float]] = {name: [] for name in names}
        chunks: dict[str, list[float]] = {name: [] for name in names}
        for number in range(rounds + 1):
            bodies = long_bodies(number * REQUESTS)
            for name, router in routers.items():
                requests[name].append(await cost_of_a_request(router, bodies))
        for _, name in itertools.product(range(rounds), names):
            for worker in workers:
                worker.go_on.clear()
            chunks[name].append(await cost_of_a_chunk(routers[name], streams))
            for worker in workers:
                worker.go_on.set()
        return {name: (median(requests[name][1:]), median(chunks[name])) for name in names}  # the first warms up


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--routers", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args(argv)
    costs = asyncio.run(measure(options.routers, options.rounds))
    rows = [[name, *(report.figure(cost * 1e6) for cost in pair)] for name, pair in costs.items()]
    text = f"{report.table(['Router', 'A request (µs)', 'A chunk (µs)'], rows)}\n\n"
    text += f"CPU time, the median of {options.rounds} rounds. {machine()}"
    print(text)
    if not costs.keys() >= {OURS, SGLANG_ROUTER}:
        return 0
    request, chunk = (theirs / ours for theirs, ours in zip(costs[SGLANG_ROUTER], costs[OURS], strict=True))
    print(f"{SGLANG_ROUTER}'s over ours: {request:.2f} for a request (goal: {GOAL}), {chunk:.2f} for a chunk")
    report.save("serve_cpu.md", text)
    return int(request < GOAL)


if __name__ == "__main__":
    sys.exit(main())
