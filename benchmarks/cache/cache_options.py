"""What each eviction policy and each hybrid kind costs beside the plain LRU cache."""

from benchmarks.cache.cycles import Ours, cache_cycles
from benchmarks.cache.hybrid_cycles import hybrid_cycles
from benchmarks.harness.rows import SHORT_ROUNDS, Row, Within
from benchmarks.harness.workloads import CACHE_CAPACITY
from radixlib import HostTier

PAGE_SIZE = 16
EVICTION_POLICIES = ("mru", "fifo", "filo", "lfu", "priority", "slru", "adaptive")

# Each pool is small enough that it has to evict.
_WINDOW = {"window": 4_096, "window_capacity": CACHE_CAPACITY // 4}
_STATE = {"recurrent": True, "state_capacity": 128}
_HOST = {"host": HostTier(2 * CACHE_CAPACITY, write_policy="write_through")}
KINDS = {
    "window": _WINDOW,
    "state": _STATE,
    "host": _HOST,
    "window+state": _WINDOW | _STATE,
    "window+host": _WINDOW | _HOST,
    "state+host": _STATE | _HOST,
    "window+state+host": _WINDOW | _STATE | _HOST,
    "no-sharing": {"sharing": False},
}


def policy_row(eviction: str) -> Row:
    return Row(
        f"eviction-{eviction}",
        f"Cache cycle, `{eviction}`",
        "`lru`",
        lambda: cache_cycles(Ours(PAGE_SIZE, eviction=eviction)),
        lambda: cache_cycles(Ours(PAGE_SIZE)),
        Within(3),
        tolerance=None,
        least_rounds=SHORT_ROUNDS,
    )


def kind_row(kind: str) -> Row:
    """Each kind has a bound. A combination does the work of all its kinds, and only reports."""
    return Row(
        f"kind-{kind}",
        f"Cache cycle, {kind.replace('+', ' + ').replace('-', ' ')}",
        "Plain",
        lambda: hybrid_cycles(PAGE_SIZE, **KINDS[kind]),
        lambda: hybrid_cycles(PAGE_SIZE),
        Within() if "+" in kind else Within(2),
        tolerance=None,
        least_rounds=SHORT_ROUNDS,
    )


TITLE = "Eviction policies and hybrid caches"
WORK = "Hit rates, %"
ROWS = [*map(policy_row, EVICTION_POLICIES), *map(kind_row, KINDS)]
