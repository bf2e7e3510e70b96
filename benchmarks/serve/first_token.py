"""Hit rate and time to first token behind `radixlib serve` and the real gateways, on Mooncake's two traces.

Each router is its own process. Each mock worker has a real LRU cache, prefills one request at a time at 10,000 uncached
tokens a second, and then holds the stream open for the answer's length. Arrivals are sped up until round robin would
keep the workers 70% or 90% busy.

The driver keeps the clock, so other work on the machine cannot move the times: it sends a request, sees which worker
gets it, and writes the first chunk and the end when they are due. `serve` reads that clock. For smg and `serve` the
clock stops at each second until the router has polled every worker's load, so a run takes its simulated time, mostly
idle, and all runs go side by side.
"""

import argparse
import asyncio
import heapq
import itertools
import json
import math
import mmap
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from statistics import geometric_mean
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from aiohttp import web

from benchmarks.harness import report
from benchmarks.harness.workloads import TRACES
from radixlib import CacheManager
from radixlib._units import format_count
from radixlib.replay import Trace, read_trace
from tests.support.serve.mocks import Engine, event
from tests.support.serve.routers import OURS, SGLANG_ROUTER, SMG, RouterProcess, running, sglang_pages

# vllm-router is left out: before these mocks it hardly ever follows a prefix, which would flatter us.
ROUTERS = [OURS, SGLANG_ROUTER, SMG]
PREFILL_RATE, DECODE_RATE = 10_000, 50  # tokens a second
CHARS_PER_TOKEN = 4
GOAL = 0.85  # our mean first token over each gateway's
FIRST_CHUNK = event({"choices": [{"index": 0, "text": "Hello"}]})
LAST_CHUNK = event({"choices": [{"index": 0, "text": "", "finish_reason": "stop"}]}) + b"data: [DONE]\n\n"


class Setting(NamedTuple):
    trace: str
    workers: int
    capacity: int
    load: int  # round robin's, in percent


SETTINGS = [
    Setting(trace, workers, capacity, load)
    for trace in ("conversation", "synthetic")
    for workers, capacity in ((8, 3_000_000), (32, 1_000_000))
    for load in (70, 90)
]


class Score(NamedTuple):
    mean: float
    p99: float
    hit_rate: float


@dataclass(eq=False)
class Job:
    index: int
    tokens: int
    uncached: int
    arrives: float
    starts: float
    first_token: float
    writer: web.StreamResponse
    ended: asyncio.Event
    reply: "asyncio.Future[aiohttp.ClientResponse]"


class Cache:
    """Holds one symbol for each of the trace's blocks."""

    def __init__(self, trace: Trace, capacity: int) -> None:
        self._trace, self._manager = trace, CacheManager(capacity // trace.block_size)

    def prefill(self, index: int) -> int:
        """The request's uncached tokens."""
        blocks = self._trace.blocks(index)
        with self._manager.acquire(np.append(blocks, 0)) as lease:
            hit = lease.cached_len * self._trace.block_size
            lease.commit(len(blocks))
        return max(int(self._trace.input_lengths[index]) - hit, 1)


class Worker(Engine):
    def __init__(self, replay: "Replay", capacity: int) -> None:
        super().__init__(pages=sglang_pages(capacity))
        self.replay, self.capacity, self.cache = replay, capacity, Cache(replay.trace, capacity)
        self.prefills: deque[Job] = deque()
        self.decodes: set[Job] = set()
        self.prefilled = 0
        self.polled = asyncio.Event()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/loads":
            self.polled.set()
            return web.json_response({"process_start_time": 1.0, "loads": [self.load()]})
        if request.path != "/v1/completions":
            return await super().handle(request)
        await request.content.read()
        writer, ended = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), asyncio.Event()
        await writer.prepare(request)
        self.replay.arrival.set_result((self, writer, ended))
        await ended.wait()
        return writer

    def load(self) -> dict[str, Any]:
        """As SGLang reports it: a request that is being prefilled runs, and what is left of its prompt still waits."""
        left = sum(min(job.uncached, (job.first_token - self.replay.now) * PREFILL_RATE) for job in self.prefills)
        running_jobs = [*self.decodes, *itertools.islice(self.prefills, 1)]
        used, waiting = sum(job.tokens for job in running_jobs), max(len(self.prefills) - 1, 0)
        return {
            "dp_rank": 0,
            "num_running_reqs": len(running_jobs),
            "num_waiting_reqs": waiting,
            "num_total_reqs": len(running_jobs) + waiting,
            "num_waiting_uncached_tokens": round(left),
            "num_used_tokens": used,
            "num_total_tokens": sum(job.tokens for job in [*self.decodes, *self.prefills]),
            "max_total_num_tokens": self.capacity,
            "max_running_requests": 256,
            "token_usage": min(used / self.capacity, 1),
            "gen_throughput": float(DECODE_RATE * len(self.decodes)),
            "total_prefill_uncached_tokens": self.prefilled,
            "total_prefill_busy_us": self.prefilled * 10**6 // PREFILL_RATE,
        }


class Replay:
    def __init__(self, trace: Trace, setting: Setting, clock: memoryview) -> None:
        self.trace, self.clock, self.now = trace, clock, 0.0
        self.workers = [Worker(self, setting.capacity) for _ in range(setting.workers)]
        caches = [Cache(trace, setting.capacity) for _ in self.workers]
        work = sum(caches[index % len(caches)].prefill(index) for index in range(len(trace))) / PREFILL_RATE
        self.times = trace.times / trace.times[-1] * work / len(caches) / (setting.load / 100)
        self.due: list[tuple[float, int, Any, tuple[Any, ...]]] = []
        self.order = itertools.count()
        self.waits: list[float] = []

    def at(self, time: float, step: Any, *arguments: Any) -> None:
        heapq.heappush(self.due, (time, next(self.order), step, arguments))

    async def run(self, router: RouterProcess, polls: bool) -> Score:
        for second in range(math.ceil(self.times[-1]) if polls else 0):
            self.at(second, self.wait_for_polls)
        for index, time in enumerate(self.times):
            self.at(float(time), self.send, router, index)
        while self.due:
            self.now, _, step, arguments = heapq.heappop(self.due)
            self.clock[0] = self.now
            async with asyncio.timeout(120):
                await step(*arguments)
        hit_rate = 1 - sum(worker.prefilled for worker in self.workers) / self.trace.input_lengths.sum()
        return Score(float(np.mean(self.waits)), float(np.quantile(self.waits, 0.99)), float(hit_rate))

    async def wait_for_polls(self) -> None:
        for worker in self.workers:
            worker.polled.clear()
        for worker in self.workers:
            await worker.polled.wait()
        await asyncio.sleep(0.1)  # for the router to take the answers in

    async def send(self, router: RouterProcess, index: int) -> None:
        self.arrival: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        body, headers = body_of(self.trace, index), {"Content-Type": "application/json"}
        reply = asyncio.ensure_future(router.http.post("/v1/completions", data=body, headers=headers))
        await asyncio.wait([reply, self.arrival], return_when=asyncio.FIRST_COMPLETED)
        if not self.arrival.done():
            raise RuntimeError(f"the router refused a request: {await reply.result().text()}")
        worker, writer, ended = self.arrival.result()
        uncached = worker.cache.prefill(index)  # its queue is in order, so the cache will be as it is now
        starts = worker.prefills[-1].first_token if worker.prefills else self.now
        tokens, ends = int(self.trace.input_lengths[index]), starts + uncached / PREFILL_RATE
        worker.prefills.append(job := Job(index, tokens, uncached, self.now, starts, ends, writer, ended, reply))
        self.at(ends, self.write_first_chunk, worker, job)

    async def write_first_chunk(self, worker: Worker, job: Job) -> None:
        worker.decodes.add(worker.prefills.popleft())
        worker.prefilled += job.uncached
        await job.writer.write(FIRST_CHUNK)
        await (await job.reply).content.readuntil(b"\n\n")
        self.waits.append(self.now - job.arrives)
        self.at(self.now + self.trace.output_lengths[job.index] / DECODE_RATE, self.write_end, worker, job)

    async def write_end(self, worker: Worker, job: Job) -> None:
        worker.decodes.remove(job)
        await job.writer.write_eof(LAST_CHUNK)
        job.ended.set()
        await job.reply.result().read()


def body_of(trace: Trace, index: int) -> bytes:
    """Equal blocks have equal text, and a last partial block is the request's own."""
    repeats = trace.block_size * CHARS_PER_TOKEN // 8
    words = [*(trace.blocks(index).astype(np.uint32) * np.uint32(2654435761)), 2**32 - 1 - index]
    text = "".join(f"{word:08x}"[::-1] * repeats for word in words)[: trace.input_lengths[index] * CHARS_PER_TOKEN]
    return json.dumps({"model": "m", "prompt": text, "stream": True}).encode()


@cache
def load_trace(name: str, requests: int) -> Trace:
    return read_trace(TRACES / "mooncake" / f"{name}_trace.jsonl")[:requests]


async def measure(name: str, setting: Setting, options: argparse.Namespace, starting: asyncio.Lock) -> Score:
    polls = name != SGLANG_ROUTER and not options.no_polls  # its `cache_aware` reads no loads
    async with AsyncExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.truncate(8)
        replay = Replay(
            load_trace(setting.trace, options.requests), setting, memoryview(mmap.mmap(file.fileno(), 8)).cast("d")
        )
        for worker in replay.workers:
            stack.push_async_callback((await worker.start()).stop)
        flags = ["--worker-urls", *(worker.url for worker in replay.workers), "--disable-health-check"]
        flags += ["--load-monitor-interval", "1"] if polls else ["--disable-load-monitoring"] * (name != SGLANG_ROUTER)
        # Timeouts run on the real clock, which may be far ahead of the simulated one.
        flags += ["--request-timeout-secs", "86400", *["--token-timeout-secs", "86400"] * (name == OURS)]
        command = [sys.executable, "-m", "benchmarks.serve.clocked", file.name] if name == OURS else None
        async with starting:
            router = await stack.enter_async_context(running(name, flags, setting.workers, command=command))
        score = await replay.run(router, polls)
        print(f"{name}, {setting}: {score}", file=sys.stderr, flush=True)
        return score


async def measure_all(settings: list[Setting], options: argparse.Namespace) -> dict[str, list[Score]]:
    starting = asyncio.Lock()
    runs = {
        name: asyncio.gather(*(measure(name, one, options, starting) for one in settings)) for name in options.routers
    }
    return dict(zip(runs, await asyncio.gather(*runs.values()), strict=True))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=4000, help="from the start of each trace")
    parser.add_argument("--settings", nargs="+", type=int, choices=range(len(SETTINGS)), help="rows, from 0")
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--no-polls", action="store_true", help="no router reads loads; quick, but unfair to smg")
    options = parser.parse_args(argv)
    settings = SETTINGS if options.settings is None else [SETTINGS[row] for row in options.settings]
    scores = asyncio.run(measure_all(settings, options))

    rows = [
        [
            trace,
            f"{workers}x{format_count(capacity)}",
            f"{load}%",
            *(f"{one.mean:.3f} ({one.p99:.2f})" for one in row),
        ]
        for (trace, workers, capacity, load), *row in zip(settings, *scores.values(), strict=True)
    ]
    overall = {name: Score(*map(geometric_mean, zip(*column, strict=True))) for name, column in scores.items()}
    rows.append(["Geometric mean", "", "", *(f"{one.mean:.3f} ({one.p99:.2f})" for one in overall.values())])
    rows.append(["Hit rate", "", "", *(f"{one.hit_rate:.1%}" for one in overall.values())])
    table = report.table(["Trace", "Workers", "Load", *scores], rows)
    text = f"{table}\n\nThe first {options.requests:,} requests of each trace."
    print(f"Mean (p99) time to first token, in seconds\n\n{text}")
    ratios = {name: overall[OURS].mean / one.mean for name, one in overall.items() if OURS in overall and name != OURS}
    for name, ratio in ratios.items():
        print(f"Mean over {name}'s: {ratio:.3f}, against a goal of {GOAL}: {'met' if ratio <= GOAL else 'MISSED'}")
    if options.no_polls or options.routers != ROUTERS:
        return 0
    report.save("serve_first_token.md", text)
    return int(max(ratios.values()) > GOAL)


if __name__ == "__main__":
    sys.exit(main())
