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
    """A prefix cache over `capacity` tokens of KV, in consecutive slots from `first_slot`.

    A slot that a lease was given stays in its place until the release, so a block table is only ever appended to.
    `stable_slots=False` saves the memory of duplicate pages, for an engine that rewrites what `commit` has changed.

    The other options are those of `RadixCache`. A window needs `window_capacity` (tokens), and recurrent state
    needs `state_capacity` (states); those pools number their slots from `first_slot` too.
    """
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
        stable_slots: bool = True,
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
    ) -> Lease:
        """Match, lock, evict and allocate for one request. Returns its `Lease`.

        At most `max_cached` tokens come from the cache. With `allocate`, only that many tokens after the cached ones
        get slots now, and the rest through `Lease.reserve`. `lookahead` adds room for that many more, also beyond the
        prompt. `headroom` tokens must stay available afterwards. `session`, any hashable, keeps the pages between the
        turns of a conversation.

        Raises `CapacityError` if there is no room. Nothing is then evicted or counted, except that with a `write_back`
        host the call may have started the copies that will make the room.
        """
    def release_session(self, session: Hashable) -> None:
        """End a session and give back what it keeps, once its open lease is released. Unknown ones are ignored."""
    def load_back(self, tokens: Tokens, namespace: Namespace = None) -> int:
        """Start to load the part of this prompt that is on the host only, unless that is under way.

        Returns by how many tokens `cached_len` will grow once the transfer completes: 0 means that there is nothing
        to wait for. Raises `CapacityError` if there is no room.
        """
    def evict(self, num_tokens: int) -> None:
        """Evict ahead of need, so that write-backs overlap with other work. `acquire` evicts by itself."""
    def invalidate(self, slots: Tokens) -> None:
        """Take the pages in these slots, and all that was computed from them, out of every later match.

        Open leases go on reading such pages, but share nothing that follows them. A page is freed once no lease or
        transfer holds it, and a session that kept one keeps nothing. Slots that are not in use are ignored.
        """
    def take_transfers(self) -> list[Transfer]:
        """The transfers started since the last call, oldest first. What they free goes back to the manager."""
    def take_events(self) -> list[KVEvent]:
        """The KV events since the last call, oldest first. There are none unless `events=True`."""
    @property
    def cache(self) -> CacheView:
        """A read-only `CacheView`: `peek`, sizes, `stats` and `check`."""
    @property
    def capacity(self) -> int:
        """Tokens of KV, rounded down to whole pages."""
    @property
    def free_size(self) -> int:
        """Tokens of KV that nothing uses."""
    @property
    def available_size(self) -> int:
        """Tokens of KV that are free or evictable."""
    @property
    def window_free_size(self) -> int:
        """Tokens of window KV that nothing uses."""
    @property
    def window_available_size(self) -> int:
        """Tokens of window KV that are free or evictable."""
    @property
    def state_free_count(self) -> int:
        """State slots that nothing uses."""
    @property
    def state_available_count(self) -> int:
        """State slots that are free or evictable."""
    def check(self) -> None:
        """Check the cache, and that every slot of every pool has exactly one owner. Raises `RadixError` if not."""
    def reset(self) -> None:
        """Empty the cache, void all leases and sessions, and free every slot but those of handed-out transfers."""
