"""vLLM's real scheduler, with a worker that computes nothing."""

import time
from collections import deque
from dataclasses import dataclass, field

import vllm

from benchmarks.harness.measure import machine
from tests.support.vllm.schedulers import (
    FULL,
    STATE,
    Group,
    hasher_for,
    make_config,
    make_request,
    make_scheduler,
    model_output,
)

LONGEST = 2**18
STOCK, ADVISOR, LEASES = None, {"manager": "advisor"}, {"manager": "leases"}
# The KV groups of models like Llama, gpt-oss and Qwen3.5.
LAYOUTS = {"Dense": (FULL,), "Window": (Group("window", 128), FULL), "Recurrent": (STATE, STATE, STATE, FULL)}


@dataclass
class Engine:
    """A scheduler, and a worker that only samples. `seconds` is the CPU time of all that vLLM's engine would do."""

    scheduler: object
    hasher: object
    seconds: float = 0
    hit_tokens: int = 0
    preemptions: int = 0
    running: list[int] = field(default_factory=list)
    unreported: deque = field(default_factory=deque)

    @classmethod
    def start(cls, options, capacity, block_size, *, layout="Dense", retention=0, hashing=False, **scheduling):
        """`capacity` is in tokens of one KV group. All groups draw on it."""
        blocks = capacity // block_size + 1
        scheduling.setdefault("watermark", 0.0)
        config = make_config(options, blocks=blocks, block_size=block_size, max_len=LONGEST, scheduling=scheduling)
        scheduler = make_scheduler(config, LAYOUTS[layout], retention=retention)
        if hashing:
            scheduler.skips_block_hashes = False
        return cls(scheduler, hasher_for(scheduler))

    def add(self, name: int, prompt: list[int], answer_len: int) -> None:
        assert len(prompt) + answer_len < LONGEST, "the scheduler would wait for ever"
        start = time.process_time()
        self.scheduler.add_request(make_request(name, prompt, max(answer_len, 1), self.hasher))
        self.seconds += time.process_time() - start

    def step(self):
        """Returns the scheduler's output, and the tokens sampled for each request."""
        scheduler = self.scheduler
        start = time.process_time()
        output = scheduler.schedule()
        self.seconds += time.process_time() - start
        requests = scheduler.requests
        for new in output.scheduled_new_reqs:
            self.hit_tokens += 0 if requests[new.req_id].num_preemptions else new.num_computed_tokens
        self.preemptions += len(output.preempted_req_ids or ())
        self.running.append(len(scheduler.running))
        sampled = {name: [] if requests[name].is_prefill_chunk else [int(name)] for name in output.num_scheduled_tokens}
        self.unreported.append((output, model_output(sampled)))
        if len(self.unreported) > scheduler.scheduler_config.async_scheduling:
            start = time.process_time()
            scheduler.update_from_output(*self.unreported.popleft())
            self.seconds += time.process_time() - start
        return output, sampled

    def feed(self, name: int, prompt: list[int], answer_len: int, waiting: int = 16) -> None:
        """Adds a request, and runs until only so many wait. So the engine never lacks work."""
        self.add(name, prompt, answer_len)
        while len(self.scheduler.waiting) > waiting:
            self.step()

    def drain(self) -> None:
        while self.scheduler.has_unfinished_requests():
            self.step()


def hash_prompts_once(engines: list[Engine]) -> None:
    """The engines get each request in turn, so the hashes of the last prompt serve them all."""
    stock_hasher, last = engines[0].hasher, {}

    def hasher(request):
        if request.num_output_tokens:
            return stock_hasher(request)
        if request.request_id not in last:
            last.clear()
            last[request.request_id] = stock_hasher(request)
        return list(last[request.request_id])

    for engine in engines:
        engine.hasher = engine.hasher and hasher


def conditions() -> str:
    return f"vLLM {vllm.__version__}; {machine()}."


def missed(reached: bool) -> str:
    return "" if reached else " MISSED"
