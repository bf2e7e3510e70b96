from typing_extensions import disjoint_base

from radixlib._types import Namespace, Tokens
from radixlib.cache.stats import CacheStats

@disjoint_base
class CacheView:
    """The read-only face of a cache: what `CacheManager.cache` is, and the base of `RadixCache`."""
    def peek(self, tokens: Tokens, namespace: Namespace = None) -> int:
        """The length that `match_prefix` would return. Changes nothing at all."""
    @property
    def page_size(self) -> int:
        """Tokens in a page."""
    @property
    def total_size(self) -> int:
        """Tokens cached on the device."""
    @property
    def evictable_size(self) -> int:
        """Of `total_size`, the tokens that no lock, lease or transfer covers."""
    @property
    def protected_size(self) -> int:
        """Of `total_size`, the tokens that a lock, lease or transfer covers."""
    @property
    def window_size(self) -> int:
        """Tokens that have window KV."""
    @property
    def state_count(self) -> int:
        """Recurrent states held."""
    @property
    def host_size(self) -> int:
        """Tokens that have a finished copy on the host."""
    @property
    def node_count(self) -> int:
        """Nodes in the tree, the root not counted."""
    def stats(self) -> CacheStats:
        """The counters and sizes as one `CacheStats`, in constant time."""
    def check(self) -> None:
        """Recompute every counter and invariant. Raises `RadixError` on a mismatch, or if a slot is held twice."""
