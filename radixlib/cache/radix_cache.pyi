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
    """Maps token prefixes to the slots that hold their KV, and decides what to evict.

    `eviction` is a policy spec. `window` (tokens), `recurrent` and `host` (a `HostTier`) add sliding-window KV,
    recurrent state and a host tier, in any combination. With `sharing=False` nothing is kept. With `events=True`,
    `take_events` reports what is stored and removed.
    """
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
    def match_prefix(self, tokens: Tokens, namespace: Namespace = None, count: bool = True) -> MatchResult:
        """The longest usable prefix of `tokens` in whole pages, as a `MatchResult`; it is now the most recently used.

        A request is counted once, so pass `count=False` when it asks again.
        """
    def count_request(self, node: Node, tokens: Tokens, namespace: Namespace = None) -> None:
        """Count a request whose match, made with `count=False`, ended at `node`. `tokens` is its whole prompt.

        Call it once, when the request is admitted. It credits the path as a counted match would, without comparing
        the tokens again. The namespace is the one in which the node was found.
        """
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
    ) -> InsertResult:
        """Cache the whole pages of `tokens`, whose KV is in `slots`, one a page. Returns an `InsertResult`.

        The cache owns the slots from now on, except the result's duplicates and the slot of a last partial page.
        With `after`, a node, the tokens continue its prefix and its namespace. `window_slots` line up with the end
        of `slots`. `state` is the recurrent state after the last token.

        `outcome` or `answer_len` says that the request's turn ends here, as in `Lease.release`.
        """
    def evict(self, num_tokens: int = 0, *, window_tokens: int = 0, states: int = 0) -> EvictResult:
        """Free that many tokens, rounded up to a page, or all that is unlocked. Returns an `EvictResult`.

        `window_tokens` and `states` ask for window KV and recurrent states; those that go with the KV count.
        """
    def invalidate(self, slots: Tokens) -> EvictResult:
        """Take the pages in these slots, and all that follows them, out of every later match.

        Returns an `EvictResult` of those that are not locked. The others stay readable, and come with the first
        `evict` after their last unlock, as does whatever is inserted after them. Unknown slots are ignored.
        """
    def inc_lock_ref(self, node: Node) -> IncLockRefResult:
        """Protect the node, its ancestors, its last window and its state. Returns an `IncLockRefResult`."""
    def dec_lock_ref(self, node: Node, params: DecLockRefParams | None = None) -> DecLockRefResult:
        """Release the lock that `params` names or, without them, any lock that was taken on this node.

        Returns a `DecLockRefResult`. Raises `LockError` if that lock is not held.
        """
    def load_back(self, node: Node, slots: Tokens) -> None:
        """Start a transfer of a match's `host_length` tokens, up to its `host_node`, into `slots`, one a page.

        The cache owns the slots from now on. Any that it does not keep come back when the transfer ends.
        """
    def take_transfers(self) -> list[Transfer]:
        """The transfers started since the last call, oldest first. The engine must complete or fail each."""
    def take_events(self) -> list[KVEvent]:
        """The KV events since the last call, oldest first. There are none unless `events=True`."""
    def reset(self) -> EvictResult:
        """Empty the cache and void all locks and handles. Returns an `EvictResult` of everything.

        A transfer that was handed out keeps its slots until it ends, since bytes may still be moving.
        """
