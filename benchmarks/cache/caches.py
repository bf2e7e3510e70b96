"""Our cache beside SGLang's and vLLM's."""

from collections.abc import Callable

import numpy as np

from benchmarks.cache import peer_vllm, short_keys
from benchmarks.cache.cycles import Driver, FreeSlots, Ours, cache_cycles, lease_cycles, replay
from benchmarks.cache.floor import memory_traffic
from benchmarks.cache.peer_sglang import DefaultCache, OursOnTensors, RustCore, RustCoreOnLists
from benchmarks.harness.measure import resident_bytes
from benchmarks.harness.rows import SHORT_ROUNDS, AtMost, Faster, Row, Sample, Within, in_new_process
from benchmarks.harness.workloads import cache_workload

# In points of hit rate: we evict exactly what is asked for, and SGLang whole leaves.
HIT_RATE_TOLERANCE = 0.5
PEER_NAMES = dict.fromkeys([RustCore, RustCoreOnLists], "SGLang's Rust core") | {DefaultCache: "SGLang's default cache"}
FORM_NAMES = {"int32": "int32", "int64": "NumPy int64", "list": "lists", "tensor": '`array("q")` and tensors'}


def bytes_per_token(make_cache: Callable[[int], Driver], page_size: int) -> Sample:
    """Resident growth while the whole workload goes in, with scattered pages and no eviction."""
    cache, workload = make_cache(page_size), cache_workload()
    slots_per_page = page_size // cache.tokens_per_slot
    pages = np.random.default_rng(0).permutation(np.arange(workload.input_tokens // page_size, dtype=np.int32))
    free = FreeSlots((pages[:, None] * slots_per_page + np.arange(slots_per_page, dtype=np.int32)).ravel())
    # The workload makes its tokens on first use.
    next(workload.arrays())
    before = resident_bytes()
    replay(cache, free)
    return Sample([(resident_bytes() - before) / cache.size], cache.size)


def cycle_row(name: str, page_size: int, form: str, peer: type, goal: Faster) -> Row:
    """`form` is our input. SGLang gets an `array("q")` and an int64 tensor, unless the peer is `RustCoreOnLists`."""
    same_input = form == "tensor" or peer is RustCoreOnLists
    given = f"{FORM_NAMES[form]} on both sides" if same_input else f"{FORM_NAMES[form]} against its 64-bit arrays"
    return Row(
        name,
        f"Cache cycle, page {page_size}, {given}",
        PEER_NAMES[peer],
        lambda: cache_cycles(OursOnTensors(page_size) if form == "tensor" else Ours(page_size, form)),
        lambda: cache_cycles(peer(page_size)),
        goal,
        tolerance=HIT_RATE_TOLERANCE,
        least_rounds=SHORT_ROUNDS,
    )


def floor_row(page_size: int) -> Row:
    return Row(
        f"floor-p{page_size}",
        f"Cache cycle, page {page_size}, int32",
        "`memcmp` and `memcpy` alone",
        lambda: cache_cycles(Ours(page_size)),
        lambda: memory_traffic(page_size),
        Within(),
    )


def memory_row(page_size: int, goal: AtMost) -> Row:
    # A process a round, because memory that an earlier round left with the allocator would hide growth.
    return Row(
        f"bytes-p{page_size}",
        f"Bytes per cached token, page {page_size}",
        PEER_NAMES[DefaultCache],
        lambda: in_new_process(bytes_per_token, Ours, page_size),
        lambda: in_new_process(bytes_per_token, DefaultCache, page_size),
        goal,
        unit="B",
    )


TITLE = "The cache"
ROWS = [
    cycle_row("cycle-p1", 1, "int32", RustCore, Faster(3, 5)),
    cycle_row("cycle-p1-int64", 1, "int64", RustCore, Faster(4, 5)),
    cycle_row("cycle-p1-both-arrays", 1, "tensor", RustCore, Faster(4, 5)),
    cycle_row("cycle-p1-both-lists", 1, "list", RustCoreOnLists, Faster()),
    cycle_row("cycle-p1-list", 1, "list", RustCore, Faster()),
    cycle_row("cycle-p1-default", 1, "int32", DefaultCache, Faster(5, 10)),
    floor_row(1),
    cycle_row("cycle-p16", 16, "int32", RustCore, Faster(6, 10)),
    cycle_row("cycle-p16-int64", 16, "int64", RustCore, Faster(6, 8)),
    cycle_row("cycle-p16-both-arrays", 16, "tensor", RustCore, Faster(6, 8)),
    cycle_row("cycle-p16-both-lists", 16, "list", RustCoreOnLists, Faster()),
    cycle_row("cycle-p16-list", 16, "list", RustCore, Faster()),
    floor_row(16),
    Row(
        "lease",
        "Lease cycle, page 16, lists on both sides",
        "vLLM's `KVCacheManager`, with its SHA-256 block hashing",
        lambda: lease_cycles(16, "list"),
        lambda: peer_vllm.lease_cycles(16),
        Faster(30, 60),
        tolerance=HIT_RATE_TOLERANCE,
    ),
    Row(
        "lease-prehashed",
        "Lease cycle, page 16, lists on both sides",
        "vLLM's `KVCacheManager`, its hashing not timed",
        lambda: lease_cycles(16, "list"),
        lambda: peer_vllm.lease_cycles(16, time_hashing=False),
        Faster(),
        tolerance=HIT_RATE_TOLERANCE,
    ),
    Row(
        "match",
        "Match 256 tokens, with slots",
        PEER_NAMES[RustCore],
        lambda: short_keys.matches(Ours(1)),
        lambda: short_keys.matches(RustCore(1)),
        Faster(2, 4),
    ),
    Row(
        "evict",
        "Evict 16 tokens among 100,000 leaves",
        PEER_NAMES[RustCore],
        lambda: short_keys.evictions(Ours(1)),
        lambda: short_keys.evictions(RustCore(1)),
        Faster(500, 2_000),
    ),
    Row(
        "leaves",
        "Match, insert and evict at 1,000,000 leaves",
        "Our own at 100,000",
        lambda: short_keys.churn(Ours(1), 1_000_000),
        lambda: short_keys.churn(Ours(1), 100_000),
        Within(2.5, 1.5),
    ),
    memory_row(1, AtMost(9, 6)),
    memory_row(16, AtMost(5, 4.3)),
]
UNPUBLISHED = {"cycle-p1-int64", "cycle-p16-int64", "cycle-p1-default", "floor-p1", "floor-p16", "bytes-p1"}
