"""A mock engine whose steps take the times of some `Hardware`, on a clock that skips all waiting."""

import asyncio
import random
import selectors

from aiohttp import web

from tests.support.serve import pages
from tests.support.serve.mocks import Engine, event


class SkippingLoop(asyncio.SelectorEventLoop):
    """Its time jumps to the next timer whenever no socket has anything to say. Loopback delivers at once."""

    def __init__(self):
        loop, self._now = self, 0.0

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not (ready := super().select(0)):
                    loop._now += timeout
                return ready

        super().__init__(Selector())

    def time(self):
        return self._now


class TimedEngine(Engine):
    """It batches as vLLM does. `noise` is the spread of each request's own pace, as a share. A word is 1.3 tokens."""

    def __init__(self, hardware, context, *, noise=0, seed=0, dialect=pages.vllm):
        super().__init__(pages=dialect())
        self.hardware, self.context, self.noise, self.random = hardware, context, noise, random.Random(seed)
        self.requests, self.running, self.served = [], [], 0
        self.pages["/v1/models"]["data"][0]["max_model_len"] = context
        self.dialect, self.others = dialect, 0

    async def handle(self, request):
        if self.dialect is pages.vllm:
            size = f'kv_cache_size_tokens="{self.hardware.capacity}"'
            running = f'vllm:num_requests_running{{engine="0"}} {len(self.running) + self.others}\n'
            self.pages["/metrics"] = pages.vllm(served=self.served, size=size)["/metrics"] + running
        return await super().handle(request)

    async def answer(self, request, body):
        length, tokens = round(1.3 * len(body["prompt"].split())), body["max_tokens"]
        self.requests.append(length + tokens)
        if length + tokens > self.context:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(self.hardware.request_overhead)
        job = {"left": length, "done": 0, "tokens": tokens, "response": response, "ended": asyncio.Event()}
        self.running.append(job)
        if len(self.running) == 1:
            self.stepping = asyncio.create_task(self.step_while_busy())
        await job["ended"].wait()
        self.served += length
        usage = {"prompt_tokens": length, "completion_tokens": tokens}
        await response.write(event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return response

    async def step_while_busy(self):
        hardware = self.hardware
        prefill_pace, decode_pace = (max(self.random.gauss(1, self.noise), 0.05) for _ in range(2))
        while self.running:
            decoding, budget = [job for job in self.running if not job["left"]], hardware.prefill_chunk
            fixed = 1 / hardware.decode_rate if decoding else 0
            seconds = fixed * hardware.batch_slowdown * (len(decoding) - 1)
            seconds += sum(job["done"] for job in decoding) / hardware.kv_read_rate
            stepped = list(self.running)
            for job in stepped:
                if tokens := min(job["left"], budget):
                    seconds += (
                        tokens * (1 + (job["done"] + tokens / 2) / hardware.attention_length) / hardware.prefill_rate
                    )
                    job["left"], job["done"], budget = job["left"] - tokens, job["done"] + tokens, budget - tokens
                    fixed = max(fixed, hardware.step_overhead)
            await asyncio.sleep((fixed + seconds) * (decode_pace if decoding else prefill_pace))
            for job in stepped:
                if not job["left"]:
                    job["done"], job["tokens"] = job["done"] + 1, job["tokens"] - 1
                    await job["response"].write(event({"choices": [{"index": 0, "text": " a"}]}))
                    if not job["tokens"]:
                        self.running.remove(job)
                        job["ended"].set()
