"""What each eviction policy and each hybrid kind costs beside the plain LRU cache."""

from benchmarks.cycles import Ours, cache_cycles
from benchmarks.hybrid_cycles import hybrid_cycles
from benchmarks.peers.harness import Row, Within
from benchmarks.workloads import CACHE_CAPACITY
from radixlib import HostTier

PAGE_SIZE = 16
HOST_CAPACITY = 2 * CACHE_CAPACITY
EVICTION_POLICIES = ("mru", "fifo", "filo", "lfu", "priority", "slru", "adaptive")

# Each pool is small enough that it has to evict.
_WINDOW = {"window": 4_096, "window_capacity": CACHE_CAPACITY // 4}
_STATE = {"recurrent": True, "state_capacity": 128}
_HOST = {"host": HostTier(HOST_CAPACITY, write_policy="write_through")}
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
    )


def kind_row(kind: str, plain_capacity: int, goal: Within, name: str = "kind") -> Row:
    return Row(
        f"{name}-{kind}",
        f"Cache cycle, {kind.replace('+', ' + ').replace('-', ' ')}",
        f"Plain, {plain_capacity // 10**6}M",
        lambda: hybrid_cycles(PAGE_SIZE, **KINDS[kind]),
        lambda: hybrid_cycles(PAGE_SIZE, plain_capacity),
        goal,
        tolerance=None,
    )


TITLE = "Eviction policies and hybrid caches"
ROWS = [
    *map(policy_row, EVICTION_POLICIES),
    # A cycle's cost follows the tokens remembered and matched, so a host tier is held to a plain cache of its size.
    *(kind_row(kind, HOST_CAPACITY if "host" in kind else CACHE_CAPACITY, Within(2)) for kind in KINDS),
    *(kind_row(kind, CACHE_CAPACITY, Within(), "kind-beside-device") for kind in KINDS if "host" in kind),
]
