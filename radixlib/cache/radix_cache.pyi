from radixlib._types import Namespace, Outcome, Tokens
from radixlib.cache._layers.transfers import Transfer
from radixlib.cache._store.node import Node
from radixlib.cache._store.results import EvictResult, InsertResult, MatchResult
from radixlib.cache.eviction.policy import EvictionSpec
from radixlib.cache.host_tier import HostTier
from radixlib.cache.locks import DecLockRefParams, DecLockRefResult, IncLockRefResult
from radixlib.cache.view import CacheView
from radixlib.events import KVEvent

class RadixCache(CacheView):
    def __init__(
        self,
        page_size: int = 1,
        eviction: EvictionSpec = "lru",
        *,
        window: int | None = None,
        recurrent: bool = False,
        host: HostTier | None = None,
        sharing: bool = True,
        events: bool = False,
    ) -> None: ...
    def match_prefix(self, tokens: Tokens, namespace: Namespace = None, count: bool = True) -> MatchResult: ...
    def count_request(self, node: Node, tokens: Tokens, namespace: Namespace = None) -> None: ...
    def insert(
        self,
        tokens: Tokens,
        slots: Tokens,
        namespace: Namespace = None,
        priority: int = 0,
        after: Node | None = None,
        *,
        window_slots: Tokens | None = None,
        state: int | None = None,
        outcome: Outcome | None = None,
        answer_len: int | None = None,
    ) -> InsertResult: ...
    def evict(self, num_tokens: int = 0, *, window_tokens: int = 0, states: int = 0) -> EvictResult: ...
    def invalidate(self, slots: Tokens) -> EvictResult: ...
    def inc_lock_ref(self, node: Node) -> IncLockRefResult: ...
    def dec_lock_ref(self, node: Node, params: DecLockRefParams | None = None) -> DecLockRefResult: ...
    def load_back(self, node: Node, slots: Tokens) -> None: ...
    def take_transfers(self) -> list[Transfer]: ...
    def take_events(self) -> list[KVEvent]: ...
    def reset(self) -> EvictResult: ...
