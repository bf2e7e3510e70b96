"""Every kind of cache and every eviction policy, for the tests that run over all of them."""

import itertools
from array import array
from dataclasses import dataclass, replace

import numpy as np

from radixlib import CacheManager, EvictionPolicy, HostTier, RadixCache
from radixlib.cache.eviction.policy import _CATALOG

WRITE_POLICIES = ["write_through", "write_through_selective", "write_back"]
OUTCOMES = [None, "tool_call", "end_of_turn", "end_of_conversation"]


@dataclass(frozen=True)
class Kind:
    window: bool = False
    recurrent: bool = False
    host: str | None = None
    sharing: bool = True

    def __str__(self):
        parts = ["window" * self.window, "state" * self.recurrent, self.host, "unshared" * (not self.sharing)]
        return "+".join(filter(None, parts)) or "plain"

    def options(self, window, host_size):
        return {
            "window": window if self.window else None,
            "recurrent": self.recurrent,
            "host": HostTier(host_size, write_policy=self.host) if self.host else None,
            "sharing": self.sharing,
        }

    def cache(self, page_size=1, eviction="lru", window=4, host_size=64):
        return RadixCache(page_size, eviction, **self.options(window, host_size))

    def manager(self, capacity, page_size=1, eviction="lru", window=4, host_size=64, **others):
        sizes = {"window_capacity": capacity, "state_capacity": 8} | others
        if not self.window:
            del sizes["window_capacity"]
        if not self.recurrent:
            del sizes["state_capacity"]
        return CacheManager(capacity, page_size, eviction, **self.options(window, host_size), **sizes)


SHARING_KINDS = [Kind(*options) for options in itertools.product([False, True], [False, True], [None, *WRITE_POLICIES])]
KINDS = [*SHARING_KINDS, Kind(sharing=False), Kind(True, True, "write_through", sharing=False)]


class PopularFirst(EvictionPolicy):
    """A user's policy whose order is like no built-in one."""

    def priority(self, node):
        return -node.hit_count, node.priority / 2


POLICIES = {name: name for name in _CATALOG.names() if _CATALOG.find(name).__module__.startswith("radixlib.")} | {
    "slru-small": {"name": "slru", "protected_threshold": 2, "protected_fraction": 0.25},
    "slru-late": {"name": "slru", "protected_threshold": 3, "protected_fraction": 1.0},
    "user": PopularFirst(),
}


def related_tokens(rng, known, page_size, longest=6):
    """Mostly the start of a known sequence with a new ending, so that prefixes are shared and nodes split."""
    tokens = list(rng.choice(known)) if known and rng.random() < 0.8 else []
    if rng.random() < 0.4:
        del tokens[rng.randint(0, len(tokens)) :]
    if not tokens or rng.random() < 0.6:
        tokens += [rng.randint(0, 2) for _ in range(rng.randint(0, longest * page_size))]
    return tokens[: 2 * longest * page_size]


def in_any_form(rng, ids):
    """Each of these is read by other code."""
    return rng.choice([list, np.int32, np.int64, lambda ids: array("q", ids)])(ids)


def store(cache, kind, tokens, first_slot=0, **options):
    """Insert `tokens` with consecutive slots, and with all the window KV and state that the kind can take."""
    pages = len(tokens) // cache.page_size
    window = range(1000 + first_slot, 1000 + first_slot + pages) if kind.window else None
    state = 2000 + first_slot if kind.recurrent else None
    return cache.insert(tokens, range(first_slot, first_slot + pages), window_slots=window, state=state, **options)


def settle(cache):
    """Complete every new transfer, and return the results."""
    return [transfer.complete() for transfer in cache.take_transfers()]


def books(cache):
    """All that `stats` says but the bytes, which a refused call may have grown."""
    cache.check()
    return replace(cache.stats(), bytes_used=0)
