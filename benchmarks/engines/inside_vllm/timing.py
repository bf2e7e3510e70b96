"""vLLM's real scheduler in simulated time, with the step times of `radixlib simulate`."""

import math
import statistics
from typing import NamedTuple

import numpy as np

from benchmarks.engines.inside_vllm.engine import Engine
from radixlib.replay import Hardware, Trace


def step_seconds(hardware: Hardware, chunks: list[tuple[int, int]], contexts: list[int]) -> float:
    """The simulator's time for a step of these prompt chunks (start, tokens) and decodes."""
    seconds = max(hardware.step_overhead * bool(chunks), bool(contexts) / hardware.decode_rate)
    for start, tokens in chunks:
        seconds += tokens * (1 + (start + tokens / 2) / hardware.attention_length) / hardware.prefill_rate
    seconds += max(len(contexts) - 1, 0) * hardware.batch_slowdown / hardware.decode_rate
    return seconds + sum(contexts) / hardware.kv_read_rate


class Served(NamedTuple):
    hit_rate: float
    mean: float  # seconds to the first token
    p99: float


def serve_in_time(trace: Trace, hardware: Hardware, speedup: float, options, **scheduling) -> Served:
    settings = {"max_num_seqs": 256, "max_num_batched_tokens": hardware.prefill_chunk}
    engine = Engine.start(options, hardware.capacity, trace.block_size, **settings, **scheduling)
    arrivals, prompt_lens = [*(trace.times / speedup), math.inf], trace.input_lengths.tolist()
    now, arrived, computed, waits = 0.0, 0, {}, {}
    while arrived < len(trace) or engine.scheduler.has_unfinished_requests():
        if not engine.scheduler.has_unfinished_requests():
            now = max(now, arrivals[arrived])
        while arrivals[arrived] <= now:
            engine.add(arrived, trace.tokens(arrived).tolist(), int(trace.output_lengths[arrived]))
            arrived += 1
        output, sampled = engine.step()
        computed.update((new.req_id, new.num_computed_tokens) for new in output.scheduled_new_reqs)
        chunks, contexts = [], []
        for name, tokens in output.num_scheduled_tokens.items():
            if computed[name] < prompt_lens[int(name)]:
                chunks.append((computed[name], tokens))
            else:
                contexts.append(computed[name] + 1)
            computed[name] += tokens
        now += step_seconds(hardware, chunks, contexts)
        for name in filter(sampled.get, sampled):
            waits.setdefault(name, now - arrivals[int(name)])
    assert engine.preemptions == 0
    seconds = list(waits.values())
    return Served(engine.hit_tokens / sum(prompt_lens), statistics.mean(seconds), np.percentile(seconds, 99))
