"""vLLM's scheduler beside one worker of `radixlib simulate`, with the same requests and step times."""

import itertools
from dataclasses import replace

import numpy as np

from benchmarks.engines.inside_vllm.engine import STOCK, conditions, missed
from benchmarks.engines.inside_vllm.timing import serve_in_time
from benchmarks.harness.answers import make_answers_up
from benchmarks.harness.report import LiveTable, figure
from radixlib.replay import Hardware, Trace, simulate

ORDERS = {"fcfs": STOCK, "least_work": {"eviction": "lru"}}


def simulator(trace: Trace) -> bool:
    """The trace does not spell out answers, so neither side can hit them."""
    make_answers_up()
    trace, hardware = trace[:1000], replace(Hardware.load("llama-70b-h100x4"), capacity=3 * 10**6)
    table = LiveTable(["vLLM / simulated", "Pace", "Prefill load", "Hit rate, %", "Mean first token, s", "p99, s"])
    good = True
    for (order, options), speedup in itertools.product(ORDERS.items(), (0.15, 0.25)):
        real = serve_in_time(trace, hardware, speedup, options)
        result = simulate(trace, workers=1, hardware=hardware, speedup=speedup, order=order)
        simulated = result.hit_rate, result.ttft_mean, result.ttft_p99
        agree = abs(simulated[0] - real[0]) <= 0.01 and np.allclose(simulated[1:], real[1:], rtol=0.1, atol=0)
        cells = [f"{100 * real[0]:.2f} / {100 * simulated[0]:.2f}"]
        cells += [f"{figure(one)} / {figure(other)}" for one, other in zip(real[1:], simulated[1:], strict=True)]
        table.add([f"`{order}`{missed(agree)}", f"{speedup}x", f"{result.prefill_load:.0%}", *cells])
        good &= agree
    table.save("vllm_simulator", conditions())
    return good
