"""Match lengths under a sliding window and with recurrent state, held to SGLang's classes for those caches."""

import random
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

from benchmarks.cache import peer_sglang
from benchmarks.harness.measure import now
from benchmarks.harness.rows import Faster, Row, Sample
from radixlib import RadixCache

SEQUENCES = 100
STEPS = 100
WINDOW = 16


def steps(seed: int, page_size: int) -> Iterator[tuple[list[int], int, list[int]]]:
    """Tokens to insert, how many of the first have no window KV, and tokens to match next.

    Most keys fork from an earlier one or end inside it.
    """
    rng = random.Random(seed)
    keys: list[list[int]] = [[]]

    def variant() -> list[int]:
        base = rng.choice(keys[-10:])
        kept = base if rng.random() < 0.7 else base[: rng.randint(0, len(base))]
        return kept + rng.choices(range(3), k=rng.choice((0, rng.randint(1, 2 * WINDOW))))

    for _ in range(STEPS):
        tokens = variant()
        tokens += [0] * (-len(tokens) % page_size if tokens else page_size)
        keys.append(tokens)
        # SGLang requires the last page to have window KV.
        yield tokens, page_size * rng.randrange(len(tokens) // page_size), variant()


class Ours:
    def __init__(self, page_size: int, window: int | None) -> None:
        self._cache = RadixCache(page_size=page_size, window=window, recurrent=window is None)
        self._page_size = page_size
        self._windowed = window is not None
        self._next_slot = 0

    def insert(self, tokens: list[int], without_window: int) -> None:
        slots = range(self._next_slot, self._next_slot + len(tokens) // self._page_size)
        self._next_slot = slots.stop
        if self._windowed:
            self._cache.insert(tokens, slots, window_slots=slots[without_window // self._page_size :])
        else:
            self._cache.insert(tokens, slots, state=slots.start)

    def match(self, tokens: list[int]) -> int:
        return self._cache.match_prefix(tokens).length


class Theirs:
    """`SWARadixCache` if there is a window, else `MambaRadixCache`, over allocators that discard what is freed."""

    def __init__(self, page_size: int, window: int | None) -> None:
        self._state = peer_sglang.load_classic().tensor([0])
        self._calls, self._key = peer_sglang.module("base_prefix_cache"), peer_sglang.module("radix_cache").RadixKey
        if window is None:
            kind = peer_sglang.module("mamba_radix_cache").MambaRadixCache
            allocator = peer_sglang.module("allocator").TokenToKVPoolAllocator()
        else:
            kind = peer_sglang.module("swa_radix_cache").SWARadixCache
            allocator = peer_sglang.module("swa_memory_pool").SWATokenToKVPoolAllocator()
        allocator.device, allocator.free = "cpu", lambda slots: None
        settings = peer_sglang.module("cache_init_params").CacheInitParams(
            False, SimpleNamespace(mamba_pool=allocator), allocator, page_size, sliding_window_size=window
        )
        self._cache = kind(settings)

    def insert(self, tokens: list[int], without_window: int) -> None:
        key = self._key(tokens)
        self._cache.insert(self._calls.InsertParams(key, mamba_value=self._state, swa_evicted_seqlen=without_window))

    def match(self, tokens: list[int]) -> int:
        return len(self._cache.match_prefix(self._calls.MatchPrefixParams(self._key(tokens))).device_indices)


def replay(kind: type, page_size: int, window: int | None) -> Sample:
    costs, lengths = [], []
    for seed in range(SEQUENCES):
        cache = kind(page_size, window)
        for inserted, without_window, matched in steps(seed, page_size):
            start = now()
            cache.insert(inserted, without_window)
            lengths.append(cache.match(matched))
            costs.append((now() - start) / 1e3)
    return Sample(costs, sum(lengths) / len(lengths), answers=lengths)


def _row(name: str, label: str, against: str, page_size: int, window: int | None) -> Row:
    sides = (partial(replay, kind, page_size, window) for kind in (Ours, Theirs))
    return Row(name, f"Insert and match, {label}, page {page_size}", against, *sides, Faster())


TITLE = "Match lengths against SGLang 0.5.10.post1"
ROWS = [
    _row("agree-window-p1", f"window {WINDOW}", "`SWARadixCache`", 1, WINDOW),
    _row("agree-window-p4", f"window {WINDOW}", "`SWARadixCache`", 4, WINDOW),
    _row("agree-window-p4-uneven", f"window {WINDOW - 2}", "`SWARadixCache`", 4, WINDOW - 2),
    _row("agree-state-p1", "recurrent state", "`MambaRadixCache`", 1, None),
]
