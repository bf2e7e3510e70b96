from collections.abc import Hashable

from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens
from radixlib.cache._layers.transfers import Transfer
from radixlib.cache.eviction.policy import EvictionSpec
from radixlib.cache.host_tier import HostTier
from radixlib.cache.lease import Lease
from radixlib.cache.view import CacheView
from radixlib.events import KVEvent

@disjoint_base
class CacheManager:
    def __init__(
        self,
        capacity: int,
        page_size: int = 1,
        eviction: EvictionSpec = "lru",
        first_slot: int = 0,
        *,
        window: int | None = None,
        window_capacity: int | None = None,
        recurrent: bool = False,
        state_capacity: int | None = None,
        host: HostTier | None = None,
        sharing: bool = True,
        events: bool = False,
        stable_slots: bool = False,
    ) -> None: ...
    def acquire(
        self,
        tokens: Tokens,
        namespace: Namespace = None,
        *,
        priority: int = 0,
        count: bool = True,
        max_cached: int | None = None,
        allocate: int | None = None,
        headroom: int = 0,
        session: Hashable | None = None,
        lookahead: int = 0,
    ) -> Lease: ...
    def release_session(self, session: Hashable) -> None: ...
    def load_back(self, tokens: Tokens, namespace: Namespace = None) -> int: ...
    def evict(self, num_tokens: int) -> None: ...
    def invalidate(self, slots: Tokens) -> None: ...
    def take_transfers(self) -> list[Transfer]: ...
    def take_events(self) -> list[KVEvent]: ...
    @property
    def cache(self) -> CacheView: ...
    @property
    def capacity(self) -> int: ...
    @property
    def free_size(self) -> int: ...
    @property
    def available_size(self) -> int: ...
    @property
    def window_free_size(self) -> int: ...
    @property
    def window_available_size(self) -> int: ...
    @property
    def state_free_count(self) -> int: ...
    @property
    def state_available_count(self) -> int: ...
    def check(self) -> None: ...
    def reset(self) -> None: ...
