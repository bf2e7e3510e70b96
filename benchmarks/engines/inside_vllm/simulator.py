"""vLLM's stock scheduler beside one worker of `radixlib simulate`, with the same requests and step times."""

import math
import statistics
from dataclasses import replace

import numpy as np

from benchmarks.engines.inside_vllm.engine import STOCK, Engine, conditions, missed
from benchmarks.harness.answers import make_answers_up
from benchmarks.harness.report import LiveTable, figure
from radixlib.replay import Hardware, Trace, simulate


def step_seconds(hardware: Hardware, chunks: list[tuple[int, int]], contexts: list[int]) -> float:
    """The simulator's time for a step of these prompt chunks (start, tokens) and decodes."""
    seconds = max(hardware.step_overhead * bool(chunks), bool(contexts) / hardware.decode_rate)
    for start, tokens in chunks:
        seconds += tokens * (1 + (start + tokens / 2) / hardware.attention_length) / hardware.prefill_rate
    seconds += max(len(contexts) - 1, 0) * hardware.batch_slowdown / hardware.decode_rate
    return seconds + sum(contexts) / hardware.kv_read_rate


def serve_in_time(trace: Trace, hardware: Hardware, speedup: float) -> tuple[float, float, float]:
    """The stock scheduler's hit rate, and its mean and 99th percentile of the time to the first token."""
    settings = {"max_num_seqs": 256, "max_num_batched_tokens": hardware.prefill_chunk}
    engine = Engine.start(STOCK, hardware.capacity, trace.block_size, **settings)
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
    return engine.hit_tokens / sum(prompt_lens), statistics.mean(waits.values()), np.percentile([*waits.values()], 99)


def simulator(trace: Trace) -> bool:
    """The trace does not spell out answers, so neither side can hit them."""
    make_answers_up()
    trace, hardware = trace[:1000], replace(Hardware.load("llama-70b-h100x4"), capacity=3 * 10**6)
    table = LiveTable(["Pace", "Prefill load", "", "Hit rate", "Mean first token, s", "p99, s"])
    good = True
    for speedup in (0.15, 0.25):
        real = serve_in_time(trace, hardware, speedup)
        result = simulate(trace, workers=1, hardware=hardware, speedup=speedup)
        simulated = result.hit_rate, result.ttft_mean, result.ttft_p99
        agree = abs(simulated[0] - real[0]) <= 0.01 and np.allclose(simulated[1:], real[1:], rtol=0.1, atol=0)
        for side, (rate, *waits) in ("vLLM", real), (f"Simulated{missed(agree)}", simulated):
            table.add([f"{speedup}x", f"{result.prefill_load:.0%}", side, f"{rate:.2%}", *map(figure, waits)])
        good &= agree
    table.save("vllm_simulator", conditions())
    return good
