"""Hit rate against capacity, for one pooled cache that serves requests one after another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from radixlib import CacheManager, ConfigError, EvictionSpec
from radixlib._core.arguments import check_number
from radixlib.replay._bounds.optimal import Future
from radixlib.replay._common.runs import (
    Progress,
    check_capacity,
    end_turn,
    in_batches,
    is_optimal,
    label_of,
    warmup_requests,
)
from radixlib.replay.trace import Trace, check_trace

_PRECISION = 1.01  # of a search for capacity


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """One cache's hits on one trace. Requests of the warm-up are left out of every figure."""

    eviction: str
    capacity: int | None
    """In tokens; None is unlimited."""
    requests: int
    input_tokens: int
    hit_tokens: int
    hit_rate: float
    """`hit_tokens` over all `input_tokens`, though only whole blocks can hit."""


def curve(
    trace: Trace,
    capacities: Sequence[int | None] | None = None,
    *,
    eviction: EvictionSpec = "lru",
    warmup: int | float = 0,
    progress: Progress | None = None,
) -> list[CurvePoint]:
    """The hit rate of one pooled cache at each capacity in tokens. A capacity of None is unlimited.

    Without `capacities`, they are round sizes up to one that holds the whole trace. `eviction` is a policy spec, or
    `"optimal"` for furthest next use. `warmup` is a number of requests, or a fraction of them, that fill the cache
    but are not counted. `progress` is called now and then with the number of requests replayed since its last call.
    """
    replay = _Replay(trace, eviction, warmup, progress)
    if capacities is None:
        capacities = default_capacities(trace)
    if isinstance(capacities, str | int | float):
        raise TypeError(f"capacities must be a list of sizes in tokens, not {capacities!r}")
    checked = [None if capacity is None else check_capacity(trace, capacity) for capacity in capacities]
    return [replay.point(capacity) for capacity in checked]


def capacity_for(
    trace: Trace,
    hit_rate: float,
    *,
    eviction: EvictionSpec = "lru",
    warmup: int | float = 0,
    progress: Progress | None = None,
) -> CurvePoint:
    """The smallest pooled cache that reaches `hit_rate` (a fraction), found to within 1% by bisection.

    Raises `ValueError` if not even an unlimited cache reaches it. The options are those of `curve`.
    """
    replay = _Replay(trace, eviction, warmup, progress)
    hit_rate = check_number(hit_rate, "hit_rate", 0, 1)
    check_reachable(hit_rate, replay.point(None).hit_rate)
    too_small, enough = 0, max(distinct_blocks(trace), 1)
    best = None
    while enough > max(too_small + 1, too_small * _PRECISION):
        blocks = max(math.isqrt(max(too_small, 1) * enough), too_small + 1)
        point = replay.point(blocks * trace.block_size)
        if point.hit_rate >= hit_rate:
            enough, best = blocks, point
        else:
            too_small = blocks
    return best or replay.point(enough * trace.block_size)


def check_reachable(hit_rate: float, ceiling: float) -> None:
    if ceiling < hit_rate:
        # A table rounds the ceiling, so the figure that a user copies from it can be just too high.
        digits = next((digits for digits in range(2, 12) if f"{ceiling:.{digits}%}" != f"{hit_rate:.{digits}%}"), 12)
        raise ValueError(
            f"no cache reaches a hit rate of {hit_rate:.{digits}%}: an unlimited one hits {ceiling:.{digits}%}"
        )


def distinct_blocks(trace: Trace) -> int:
    is_whole = np.ones(len(trace._ids), np.bool_)
    is_whole[trace._offsets[1:] - 1] = False
    return int(np.count_nonzero(np.bincount(trace._ids[is_whole])))


def default_capacities(trace: Trace) -> list[int]:
    """The last six sizes of the series 1, 3, 10, 30, ... up to the first that holds every block."""
    everything = max(distinct_blocks(trace), 1) * trace.block_size
    series = [step * 10**power for power in range(19) for step in (1, 3)]
    usable = [size for size in series if size >= trace.block_size]
    return usable[: 1 + sum(size < everything for size in usable)][-6:]


def _check_eviction(eviction: EvictionSpec) -> None:
    try:
        CacheManager(capacity=1, eviction=eviction)
    except ConfigError as error:
        if isinstance(eviction, str):
            raise ConfigError(f"{error}; and, as a ceiling, optimal") from error
        raise


class _Replay:
    def __init__(self, trace: Trace, eviction: EvictionSpec, warmup: int | float, progress: Progress | None) -> None:
        check_trace(trace)
        self._trace = trace
        self._eviction = eviction
        self._warmup = warmup_requests(trace, warmup)
        self._progress = progress
        self._hit_blocks: Callable[[int], list[int]] = self._replay_optimal
        if not is_optimal(eviction):
            _check_eviction(eviction)
            self._hit_blocks = self._replay_cache

    def point(self, capacity: int | None) -> CurvePoint:
        trace = self._trace
        # More room than the trace has ids changes nothing, and could pass the limit on slots.
        blocks = len(trace._ids) if capacity is None else min(capacity // trace.block_size, len(trace._ids))
        hits = self._replay_optimal(blocks) if capacity is None else self._hit_blocks(blocks)
        hit_tokens = sum(hits[self._warmup :]) * trace.block_size
        input_tokens = int(trace.input_lengths[self._warmup :].sum())
        return CurvePoint(
            eviction=label_of(self._eviction),
            capacity=capacity,
            requests=len(trace) - self._warmup,
            input_tokens=input_tokens,
            hit_tokens=hit_tokens,
            hit_rate=hit_tokens / max(input_tokens, 1),
        )

    @cached_property
    def _future(self) -> Future:
        return Future(self._trace)

    def _replay_optimal(self, blocks: int) -> list[int]:
        hits = self._future.hit_blocks(blocks, self._warmup)
        if self._progress:
            self._progress(len(hits))
        return hits

    def _replay_cache(self, blocks: int) -> list[int]:
        # The one slot more is for the running request's partial block, which is never cached.
        manager = CacheManager(capacity=blocks + 1, page_size=1, eviction=self._eviction)
        ids, offsets = self._trace._ids, self._trace._offsets.tolist()
        hits = []
        for index in in_batches(len(self._trace), self._progress):
            key = ids[offsets[index] : min(offsets[index + 1], offsets[index] + blocks + 1)]
            with manager.acquire(key) as lease:
                hits.append(lease.cached_len)
                lease.commit(len(key) - 1)
                end_turn(lease, self._trace, index)
        return hits
