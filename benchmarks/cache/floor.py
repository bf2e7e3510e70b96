"""The memory traffic of the cache cycle and nothing else: what a cache with 32-bit tokens and slots has to move."""

import ctypes
from functools import cache

import numpy as np

from benchmarks.cache.cycles import Ours, empty_pool, replay
from benchmarks.harness.measure import now
from benchmarks.harness.rows import Sample
from benchmarks.harness.workloads import CACHE_CAPACITY, cache_workload

_WIDTH = 4
_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = _libc.memcpy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


@cache
def _matched_lengths(page_size: int) -> list[int]:
    ours = Ours(page_size)
    return replay(ours, empty_pool(ours))[1]


def _time(calls: list[tuple]) -> int:
    start = now()
    for function, target, source, size in calls:
        function(target, source, size)
    return now() - start


def memory_traffic(page_size: int) -> Sample:
    """Compare the matched tokens and copy out their slots, copy out the evicted slots, and copy in what is new.

    The store is a ring of the cache's size. The same calls on no bytes are subtracted, to take Python out of it.
    """
    lengths = [len(tokens) - len(tokens) % page_size for tokens in cache_workload().arrays()]
    room = CACHE_CAPACITY + max(lengths)
    stored_tokens, stored_slots = np.ones(room, np.int32), np.ones(room // page_size + 1, np.int32)
    rng, costs, written = np.random.default_rng(0), [], 0
    for length, matched in zip(lengths, _matched_lengths(page_size), strict=True):
        buffers = np.ones(length, np.int32), np.ones(length // page_size, np.int32), np.ones(length, np.int32)
        tokens, slots, output = (buffer.ctypes.data for buffer in buffers)
        hit_at, new_at = _WIDTH * int(rng.integers(CACHE_CAPACITY)), _WIDTH * (written % CACHE_CAPACITY)
        hit, new = _WIDTH * matched, _WIDTH * (length - matched)
        written += length - matched
        evicted = new if written > CACHE_CAPACITY else 0
        calls = [
            (_libc.memcmp, tokens, stored_tokens.ctypes.data + hit_at, hit),
            (_libc.memcpy, output, stored_slots.ctypes.data + hit_at // page_size, hit // page_size),
            (_libc.memcpy, output, stored_slots.ctypes.data + new_at // page_size, evicted // page_size),
            (_libc.memcpy, stored_tokens.ctypes.data + new_at, tokens + hit, new),
            (_libc.memcpy, stored_slots.ctypes.data + new_at // page_size, slots, new // page_size),
        ]
        empty_calls = [(*call[:3], 0) for call in calls]
        _time(empty_calls)
        costs.append((_time(calls) - _time(empty_calls)) / 1e3)
    return Sample(costs)
