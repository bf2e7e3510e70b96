"""`radixlib serve` among workers that hang, refuse, abort, sleep, die and return, and clients that hang up.

It passes if every load ends at zero, the server's memory and open sockets are level, and no request is lost: each pool
keeps a worker that is well. Only a stream whose worker failed after the first token may be broken off.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import aiohttp
from aiohttp import web

from benchmarks.harness import report
from tests.support.serve import pages
from tests.support.serve.mocks import Engine, until
from tests.support.serve.recording import recorded
from tests.support.serve.routers import OURS, RouterProcess, running

WORKERS, CLIENTS, SAMPLES = 6, 32, 12
TOPICS = 20  # few, so that the queue's bounded table of conversations is full before memory is compared
FAULT_EVERY = 100  # requests
FAULTS = [None, None, "down", 429, 503, 500, *itertools.product(["stall", "crash"], [0, 1])]
FAULTS += ["full", "aborted", "html", "frozen", "asleep"]
SGLANG, ASLEEP = recorded("sglang"), recorded("vllm")["/metrics, asleep"]["body"]
MAX_GROWTH = 500  # bytes a request, from the middle third of the run to the last
FLAGS = "--token-timeout-secs 1 --request-timeout-secs 110 --health-check-interval-secs 1 --load-monitor-interval 1"
FLAGS += " --cb-timeout-duration-secs 1 --retry-initial-backoff-ms 5"
MODES = {"regular": [], "queue": ["--queue"], "split": []}


class Quirky(Engine):
    async def answer(self, request: web.BaseRequest, body: dict) -> web.StreamResponse:
        stream = ", streamed" * body["stream"]
        if said := SGLANG.get(f"{self.fault}{stream}"):
            return web.Response(status=said["status"], text=said["body"], content_type=said["type"])
        if self.fault in ("html", "aborted"):
            return web.Response(text="<html>", content_type="text/html")
        while self.fault in ("frozen", "asleep"):
            await self.go_on.wait()
        return await (self.answer(request, body) if isinstance(self.fault, str) else super().answer(request, body))


class Soak:
    def __init__(self, router: RouterProcess, engines: list[Engine], requests: int) -> None:
        self.router, self.engines, self.requests = router, engines, requests
        self.random, self.numbers = random.Random(0), iter(range(requests))
        self.changing = asyncio.Lock()
        self.outcomes: Counter[str] = Counter()
        self.memory: list[int] = []

    async def client(self) -> None:
        for number in self.numbers:
            if number % FAULT_EVERY == 0:
                # The first and the last worker stay well, so that each pool has one that can answer.
                await self.set_fault(self.random.choice(self.engines[1:-1]), self.random.choice(FAULTS), number)
            if number % (self.requests // SAMPLES) == 0:
                self.memory.append(self.router.resident_bytes())
            self.outcomes[await self.request(number)] += 1

    async def set_fault(self, engine: Engine, fault: object, number: int) -> None:
        async with self.changing:
            engine.seen.clear()
            if fault == "down":
                await engine.stop()
                return
            engine.fault = fault
            engine.go_on.set()
            engine.go_on = asyncio.Event()
            # SGLang's probe generates a token, so it fails when the engine hangs.
            engine.pages["/health"] = 503 if fault == "frozen" else ""
            engine.pages.update(
                pages.vllm() | {"/metrics": ASLEEP} if fault == "asleep" else pages.models("sglang", "m")
            )
            if engine.runner is None:
                engine.pages["/v1/loads"] = pages.sglang(started=number)["/v1/loads"]
                await engine.start()

    async def request(self, number: int) -> str:
        draw = self.random.random
        text = f"{number % TOPICS} " * 2100 + f"{number} " * 100  # the queue names a prompt by its first 7/8
        path, body = self.random.choice(
            [
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
                ("/v1/messages", {"messages": [{"role": "user", "content": text}]}),
                ("/v1/responses", {"input": text, "store": False}),
                ("/generate", {"text": text}),
            ]
        )
        data, hangs_up = json.dumps({**body, "model": "m", "stream": draw() < 0.8}), draw() < 0.15
        try:
            async with (
                asyncio.timeout(draw() / 20 if hangs_up else 120),
                self.router.http.post(path, data=data) as reply,
            ):
                if b"event: error" in await reply.read():  # after keep-alives
                    return "error"
                return "answered" if reply.status == 200 else "refused" if reply.status in (429, 503) else "error"
        except TimeoutError:
            return "hung up" if hangs_up else "unanswered"
        except aiohttp.ClientPayloadError:
            return "broken off"

    async def open_load(self) -> float:
        async with self.router.http.get("/metrics") as reply:
            lines = (await reply.text()).splitlines()
        names = ("radixlib_router_load ", "radixlib_router_pending_tokens ", "radixlib_serve_requests_in_flight ")
        values = [float(line.split()[1]) for line in lines if line.startswith(names)]
        if len(values) != len(names):
            raise RuntimeError(f"/metrics lacks one of {names}")
        return sum(map(abs, values))


async def soak(mode: str, requests: int, table: report.LiveTable) -> bool:
    async with AsyncExitStack() as stack:
        engines = [await Quirky(pages=pages.sglang()).start() for _ in range(WORKERS)]
        flags = [*FLAGS.split(), *MODES[mode]]
        for number, engine in enumerate(engines):
            stack.push_async_callback(engine.stop)
            flags += ["--worker-urls" if mode != "split" else "--prefill" if number < 3 else "--decode", engine.url]
        router = await stack.enter_async_context(running(OURS, flags, WORKERS))
        run = Soak(router, engines, requests)
        await asyncio.gather(*(run.client() for _ in range(CLIENTS)))

        await until(lambda: not any(engine.busy for engine in engines))
        await asyncio.sleep(5)  # for idle connections to the workers to close
        load, files = await run.open_load(), len(list(Path(f"/proc/{router.pid}/fd").iterdir()))
    third = SAMPLES // 3
    middle, last = median(run.memory[third : 2 * third]), median(run.memory[2 * third :])
    shown = [run.outcomes[name] for name in ("answered", "hung up", "broken off", "refused", "error", "unanswered")]
    table.add([mode, *map(str, shown), f"{load:g}", str(files), f"{middle / 1e6:.1f}, {last / 1e6:.1f}"])
    is_level = last - middle <= MAX_GROWTH * requests / 3 and files < 3 * CLIENTS
    lost = sum(run.outcomes[name] for name in ("refused", "error", "unanswered"))
    return is_level and load == lost == 0 and run.outcomes["answered"] > requests / 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=9000, help="in each mode; a much shorter run is all warm-up")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args(argv)
    outcomes = ["Answered", "Hung up", "Broken off", "429 or 503", "Other errors", "Unanswered"]
    table = report.LiveTable(["Mode", *outcomes, "Load at the end", "Open files", "MB in the middle, at the end"])
    failed = [mode for mode in options.modes if not asyncio.run(soak(mode, options.requests, table))]
    print(f"FAILED: {', '.join(failed)}" if failed else "Passed")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
