"""Simulated seconds to the first token under vLLM's real scheduler: stock, with its best flag, and with the plug-in."""

from dataclasses import replace

import numpy as np

from benchmarks.engines.inside_vllm.engine import ADVISOR, LEASES, STOCK, conditions, missed
from benchmarks.engines.inside_vllm.timing import Served, serve_in_time
from benchmarks.harness import traffic
from benchmarks.harness.report import LiveTable, figure
from radixlib.replay import Hardware, Trace

REQUESTS, PACE, ANSWER = 1200, 0.2, 8
THRESHOLDS = (512, 1024, 2048, 4096)  # for --long-prefill-token-threshold
# The most that the plug-in may take: of stock's mean for each trace, of its best flag's mean, and of stock's p99.
TRACES = {"Conversation": (traffic.chat, 0.5), "Synthetic": (traffic.synthetic, 0.72)}
OF_BEST_FLAG, OF_P99 = 0.85, 1.25


def shown(served: Served) -> str:
    return f"{figure(served.mean)} ({figure(served.p99)})"


def first_token(_: Trace) -> bool:
    hardware = replace(Hardware.load("llama-70b-h100x4"), capacity=10**6, prefill_chunk=8192)
    table = LiveTable(["Trace", "Stock", "Stock's best flag", "`advisor`", "`leases`", "Against stock, its best flag"])
    good = True
    for name, (load, of_stock) in TRACES.items():
        trace = replace(load()[:REQUESTS], output_lengths=np.full(REQUESTS, ANSWER))
        stock, *ours = (serve_in_time(trace, hardware, PACE, options) for options in (STOCK, ADVISOR, LEASES))
        flagged = [serve_in_time(trace, hardware, PACE, STOCK, long_prefill_token_threshold=one) for one in THRESHOLDS]
        best = min(stock, *flagged, key=lambda served: served.mean)
        most = min(of_stock * stock.mean, OF_BEST_FLAG * best.mean)
        reached = all(served.mean <= most and served.p99 <= OF_P99 * stock.p99 for served in ours)
        ratios = f"{ours[0].mean / stock.mean:.2f}x, {ours[0].mean / best.mean:.2f}x{missed(reached)}"
        table.add([name, *map(shown, (stock, best, *ours)), ratios])
        good &= reached
    table.save("vllm_first_token", conditions())
    return good
