"""What a simulation records of each request, and the figures made from that."""

from array import array
from dataclasses import dataclass

import numpy as np

from radixlib.replay.trace import Trace


@dataclass(frozen=True, kw_only=True)
class SimulationResult:
    """One fleet's service of one trace. Times are simulated seconds, and the warm-up is left out of every figure."""

    policy: str
    eviction: str
    workers: int
    """Workers that prefill: all of them, unless the pools are split."""
    decode_workers: int
    """Workers that only decode."""
    capacity: int
    """Tokens of KV cache on a worker that prefills; their mean, if they differ."""
    speedup: float
    requests: int
    rejected: int
    """Requests too long for their worker's whole memory. They count as misses, and have no times."""
    waited_for_memory: int
    """Requests whose turn had come, but for which running requests left no room."""
    input_tokens: int
    hit_tokens: int
    hit_rate: float
    """`hit_tokens` over all `input_tokens`, though only whole blocks can hit."""
    ttft_mean: float
    """Time to first token: from arrival through queueing, prefill and any transfer."""
    ttft_p50: float
    ttft_p99: float
    tpot_mean: float
    """Time per output token after the first, over all such tokens."""
    requests_per_second: float
    """Requests served, over the time from the first arrival to the last answer's end."""
    output_tokens_per_second: float
    prefill_load: float
    """Prefill work over what the fleet can compute while requests arrive. Near or above 1, queues keep growing."""
    imbalance: float
    """The prefill work of the worker that did most, over the mean. 1 is even."""


class Log:
    """Columns with a row for each request. A rejected request keeps the worker -1."""

    def __init__(self, trace: Trace, speedup: float) -> None:
        self._trace = trace
        self._speedup = speedup
        self.arrivals = array("d", (trace.times / speedup).tobytes())
        self.workers = array("q", [-1]) * len(trace)
        self.hit_tokens = array("q", [0]) * len(trace)
        self.waited_for_memory = bytearray(len(trace))
        self.first_tokens = array("d", [0]) * len(trace)
        self.ends = array("d", [0]) * len(trace)

    def summarise(
        self, *, policy: str, eviction: str, capacities: list[int], decode_workers: int, warmup: int, rate: float
    ) -> SimulationResult:
        """`capacities` are those of the workers that prefill, and `rate` is their speed."""
        trace = self._trace
        served = warmup + np.flatnonzero(np.array(self.workers)[warmup:] >= 0)
        if len(served) == 0:
            raise ValueError(f"no request fits in a worker's capacity of {max(capacities):,} tokens")
        arrivals, first_tokens, ends = (
            np.array(times)[served] for times in (self.arrivals, self.first_tokens, self.ends)
        )
        hits, outputs = np.array(self.hit_tokens)[served], trace.output_lengths[served]
        computed = np.maximum(trace.input_lengths[served] - hits, 1)
        work = np.bincount(np.array(self.workers)[served], computed, len(capacities)) / rate
        waits = first_tokens - arrivals
        # A trace that arrives all at once has no span of its own, and is measured over the time taken to serve it.
        duration = max(float(ends.max() - arrivals[0]), float(work.max()))
        arriving = float(arrivals[-1] - arrivals[0]) or duration
        input_tokens = int(trace.input_lengths[warmup:].sum())
        return SimulationResult(
            policy=policy,
            eviction=eviction,
            workers=len(capacities),
            decode_workers=decode_workers,
            capacity=sum(capacities) // len(capacities),
            speedup=self._speedup,
            requests=len(trace) - warmup,
            rejected=len(trace) - warmup - len(served),
            waited_for_memory=self.waited_for_memory.count(True, warmup),
            input_tokens=input_tokens,
            hit_tokens=int(hits.sum()),
            hit_rate=int(hits.sum()) / max(input_tokens, 1),
            ttft_mean=float(waits.mean()),
            ttft_p50=float(np.percentile(waits, 50)),
            ttft_p99=float(np.percentile(waits, 99)),
            tpot_mean=float((ends - first_tokens).sum() / max(np.maximum(outputs - 1, 0).sum(), 1)),
            requests_per_second=len(served) / duration,
            output_tokens_per_second=int(outputs.sum()) / duration,
            prefill_load=float(work.mean()) / arriving,
            imbalance=float(work.max() / work.mean()),
        )
