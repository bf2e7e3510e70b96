"""What a simulation records of each request, and the figures made from that."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radixlib.replay._common.turns import turns_of
from radixlib.replay.hardware import Hardware, prefill_seconds
from radixlib.replay.target import Target, within
from radixlib.replay.trace import Trace

# A fleet falls behind once its queues grow by this many seconds in each second, and by this many in all.
_STEADY_GROWTH = 0.02
_NOTICEABLE_WAIT = 1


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
    """Requests too long for their worker's memory, or over every `max_load`. They are misses, and have no times."""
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
    tpot_p99: float = 0
    """The 99th percentile of the requests' own means of that time."""
    session_mean: float = 0
    """Seconds from a conversation's first arrival to the end of its last answer."""
    within_target: float | None = None
    """The share of requests that meet the target, if one was given. A rejected request misses it."""
    host_capacity: int = 0
    """Tokens of KV in the host tier of a worker that prefills."""
    host_hit_tokens: int = 0
    """Of `hit_tokens`, those that were loaded from a host tier."""
    routers: int = 1
    order: str = "fcfs"
    """The engines' order of work."""
    hardware: str = ""
    """The name of the workers' hardware."""
    keeps_up: bool = True
    """Whether the fleet serves requests as fast as they come. If not, its times depend on the trace's length."""


class Log:
    """Columns with a row for each request. A rejected request keeps the worker -1."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.block_size = trace.block_size
        self.workers = array("q", [-1]) * len(trace)
        self.hit_tokens = array("q", [0]) * len(trace)
        self.host_hit_tokens = array("q", [0]) * len(trace)
        self.waited_for_memory = bytearray(len(trace))
        self.arrivals = array("d", [0]) * len(trace)
        self.first_tokens = array("d", [0]) * len(trace)
        self.ends = array("d", [0]) * len(trace)

    def figures(self, prefillers: Sequence[Hardware], warmup: int, target: Target | None) -> dict[str, Any]:
        """The measured fields of a `SimulationResult`."""
        trace = self._trace
        served = warmup + np.flatnonzero(np.array(self.workers)[warmup:] >= 0)
        if len(served) == 0:
            raise ValueError(
                f"no request fits in a worker's capacity of {max(h.capacity for h in prefillers):,} tokens"
            )
        arrivals, first_tokens, ends = (
            np.array(times)[served] for times in (self.arrivals, self.first_tokens, self.ends)
        )
        outputs = trace.output_lengths[served]
        later_tokens = np.maximum(outputs - 1, 0)
        waits, decoding = first_tokens - arrivals, ends - first_tokens
        tpots = decoding / np.maximum(later_tokens, 1)
        prefills = self._prefill_seconds(served, prefillers)
        work = np.bincount(np.array(self.workers)[served], prefills, len(prefillers))
        # A trace that arrives all at once has no span of its own, and is measured over the time taken to serve it.
        duration = max(float(ends.max() - arrivals.min()), float(work.max()))
        span = float(np.ptp(arrivals))
        prefill_load = float(work.mean()) / (span or duration)
        requests, input_tokens = len(trace) - warmup, int(trace.input_lengths[warmup:].sum())
        hit_tokens = sum(self.hit_tokens[warmup:])
        return {
            "requests": requests,
            "rejected": requests - len(served),
            "waited_for_memory": self.waited_for_memory.count(True, warmup),
            "input_tokens": input_tokens,
            "hit_tokens": hit_tokens,
            "host_hit_tokens": sum(self.host_hit_tokens[warmup:]),
            "hit_rate": hit_tokens / max(input_tokens, 1),
            "ttft_mean": float(waits.mean()),
            "ttft_p50": float(np.percentile(waits, 50)),
            "ttft_p99": float(np.percentile(waits, 99)),
            "tpot_mean": float(decoding.sum() / max(later_tokens.sum(), 1)),
            "tpot_p99": float(np.percentile(tpots[later_tokens > 0], 99)) if later_tokens.any() else 0.0,
            "session_mean": _mean_span(turns_of(trace).conversations[served], arrivals, ends),
            "within_target": target and int((within(waits, target.ttft) & within(tpots, target.tpot)).sum()) / requests,
            "requests_per_second": len(served) / duration,
            "output_tokens_per_second": int(outputs.sum()) / duration,
            "prefill_load": prefill_load,
            "keeps_up": not span or (prefill_load < 1 and not _queues_grow(arrivals, waits - prefills)),
            "imbalance": float(work.max() / work.mean()),
        }

    def _prefill_seconds(self, served: NDArray[np.intp], prefillers: Sequence[Hardware]) -> NDArray[np.float64]:
        """Of each request, if all its steps had been full."""
        workers, ends = np.array(self.workers)[served], self._trace.input_lengths[served]
        starts = np.minimum(np.array(self.hit_tokens)[served], ends - 1)
        prefills = np.zeros(len(served))
        for hardware in set(prefillers):
            seconds = prefill_seconds(hardware, starts, ends)
            seconds += hardware.step_overhead * (ends - starts) / hardware.prefill_chunk
            prefills += seconds * np.array([other == hardware for other in prefillers])[workers]
        return prefills


def _queues_grow(arrivals: NDArray[np.float64], waits: NDArray[np.float64]) -> bool:
    """From the first quarter of the requests to the last. Decoding and memory can hold them up, as prefill can."""
    first, last = (arrivals <= np.quantile(arrivals, 0.25)), (arrivals >= np.quantile(arrivals, 0.75))
    growth, elapsed = (np.median(values[last]) - np.median(values[first]) for values in (waits, arrivals))
    return bool(growth > max(_STEADY_GROWTH * elapsed, _NOTICEABLE_WAIT))


def _mean_span(groups: NDArray[np.int64], starts: NDArray[np.float64], ends: NDArray[np.float64]) -> float:
    first, last = np.full(groups.max() + 1, np.inf), np.zeros(groups.max() + 1)
    np.minimum.at(first, groups, starts)
    np.maximum.at(last, groups, ends)
    return float((last - first)[np.isfinite(first)].mean())
