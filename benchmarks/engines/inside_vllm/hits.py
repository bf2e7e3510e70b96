"""The hit rate of the stock cache and of each manager, from a roomy pool to a crowded one."""

import numpy as np

from benchmarks.engines.inside_vllm.engine import ADVISOR, LEASES, LONGEST, STOCK, Engine, conditions, missed
from benchmarks.harness.report import LiveTable
from radixlib.replay import Trace

BLOCK = 512  # as in the trace, which says nothing of shorter prefixes
ANSWER_DIVISOR = 16  # shorter answers save steps, and leave the prompts as they are
# The pool's tokens, the most running requests, and the least gain that passes.
SETTINGS = [(10**6, 8, 1.7), (10**6, 32, 0)]


def hash_prompts_once(engines: list[Engine]) -> None:
    """The engines get each request in turn, so the hashes of the last prompt serve them all."""
    stock_hasher, last = engines[0].hasher, {}

    def hasher(request):
        if request.num_output_tokens:
            return stock_hasher(request)
        if request.request_id not in last:
            last.clear()
            last[request.request_id] = stock_hasher(request)
        return last[request.request_id]

    for engine in engines:
        engine.hasher = engine.hasher and hasher


def serve(trace: Trace, capacity: int, most_running: int) -> list[Engine]:
    scheduling = {"max_num_seqs": most_running, "max_num_batched_tokens": LONGEST}
    engines = [Engine.start(options, capacity, BLOCK, **scheduling) for options in (STOCK, ADVISOR, LEASES)]
    hash_prompts_once(engines)
    for index, answer_len in enumerate(trace.output_lengths.tolist()):
        prompt = trace.tokens(index).tolist()
        for engine in engines:
            engine.feed(index, prompt, -(-answer_len // ANSWER_DIVISOR))
    for engine in engines:
        engine.drain()
    return engines


def hits(trace: Trace) -> bool:
    table = LiveTable(["Pool, tokens", "`--max-num-seqs`", "Mean running", "Stock", "`advisor`", "`leases`"])
    good = True
    for capacity, most_running, must in SETTINGS:
        engines = serve(trace, capacity, most_running)
        stock, *ours = (engine.hit_tokens / trace.input_lengths.sum() for engine in engines)
        gains = [f"{rate:.1%} ({rate / stock:.2f}x){missed(rate >= must * stock)}" for rate in ours]
        running = f"{np.mean(engines[0].running):.0f}"
        table.add([f"{capacity // 10**6}M", str(most_running), running, f"{stock:.1%}", *gains])
        good &= min(ours) >= must * stock
    table.save("vllm_hits", conditions())
    return good
