"""What no fleet can beat: each request alone on an idle worker that holds everything computed before it."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from radixlib._units import format_count, format_limit
from radixlib.replay._common.turns import NONE, turns_of
from radixlib.replay._simulation.fleet import Fleet
from radixlib.replay.hardware import Hardware, prefill_seconds
from radixlib.replay.target import Target, within
from radixlib.replay.trace import Trace


class BestCase:
    """Bounds for a fleet of any size whose workers are like those of `fleet`."""

    def __init__(self, trace: Trace, fleet: Fleet, warmup: int) -> None:
        self._prefillers = list({member.hardware for member in fleet.prefill})
        self._decoders = list({member.hardware for member in fleet.decode})
        caches_answers = not fleet.decode and any(hardware.decode_rate < math.inf for hardware in self._prefillers)
        self._inputs, self._outputs = trace.input_lengths[warmup:], trace.output_lengths[warmup:]
        self._cached = np.minimum(_most_cached(trace, caches_answers)[warmup:], self._inputs - 1)
        self._block_size = trace.block_size

    def prefill_work(self) -> float:
        """The fewest seconds that all prompts take."""
        return min(float(prefill_seconds(hardware, self._cached, self._inputs).sum()) for hardware in self._prefillers)

    def obstacle(self, target: Target, share: float) -> str | None:
        """Why not even an endless fleet lets `share` of the requests meet the target, if that is so."""
        capacity = max(hardware.capacity for hardware in self._decoders or self._prefillers)
        causes = {
            f"of the requests do not fit in a worker's {format_count(capacity)} tokens": ~self._fits(),
            f"of the prompts take longer than {format_limit(target.ttft)} on an idle worker, even with all the cache "
            "hits that the trace allows": ~within(self._first_tokens(self._cached), target.ttft),
            f"of the answers take longer than {format_limit(target.tpot)} a token on an idle worker": ~within(
                self._times_per_token(), target.tpot
            ),
        }
        if np.mean(~np.logical_or.reduce(list(causes.values()))) >= share:
            return None
        return ", and ".join(f"{_percent(misses)} {cause}" for cause, misses in causes.items() if misses.any())

    def slow_without_hits(self, target: Target) -> str | None:
        misses = ~within(self._first_tokens(np.minimum(0, self._cached)), target.ttft)
        return f"{_percent(misses)} of the prompts are too slow without a cache hit" if misses.any() else None

    def _fits(self) -> NDArray[np.bool_]:
        def fits(pool: Sequence[Hardware], *, decodes: bool) -> NDArray[np.bool_]:
            answers = self._outputs * (decodes and all(hardware.decode_rate < math.inf for hardware in pool))
            blocks = -(-(self._inputs + np.maximum(answers, 1)) // self._block_size)
            return blocks <= max(hardware.capacity for hardware in pool) // self._block_size

        return fits(self._prefillers, decodes=False) & fits(self._decoders or self._prefillers, decodes=True)

    def _first_tokens(self, cached: NDArray[np.int64]) -> NDArray[np.float64]:
        prefills = [
            hardware.request_overhead
            + prefill_seconds(hardware, cached, self._inputs)
            + hardware.step_overhead * np.ceil((self._inputs - cached) / hardware.prefill_chunk)
            for hardware in self._prefillers
        ]
        transfer_rate = max((hardware.transfer_rate for hardware in self._decoders), default=math.inf)
        seconds: NDArray[np.float64] = np.min(prefills, axis=0) + self._inputs / transfer_rate
        return seconds

    def _times_per_token(self) -> NDArray[np.float64]:
        steps = [
            (1 / hardware.decode_rate + (self._inputs + self._outputs / 2) / hardware.kv_read_rate)
            * (hardware.decode_rate < math.inf)
            for hardware in self._decoders or self._prefillers
        ]
        return np.where(self._outputs > 1, np.min(steps, axis=0), 0.0)


def _most_cached(trace: Trace, caches_answers: bool) -> NDArray[np.int64]:
    """The tokens of each prompt that an earlier request has computed."""
    is_repeat = np.ones(len(trace._ids), np.bool_)
    is_repeat[np.unique(trace._ids, return_index=True)[1]] = False
    is_repeat[trace._offsets[1:] - 1] = False  # a partial block
    blocks = np.add.reduceat(is_repeat, trace._offsets[:-1], dtype=np.int64)
    if caches_answers:
        sequels = turns_of(trace).sequels
        answered = (trace.input_lengths + trace.output_lengths - 1) // trace.block_size
        np.maximum.at(blocks, sequels[sequels != NONE], answered[sequels != NONE])
    return blocks * trace.block_size


def _percent(flags: NDArray[np.bool_]) -> str:
    return f"{100 * flags.mean():.3g}%"
