"""A cache's counters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStats:
    """Counters since the cache was made, and its sizes now. Sizes are in tokens."""

    requests: int
    """Matches that counted, and leases."""
    input_tokens: int
    hit_tokens: int
    """Of `input_tokens`, those that were usable on the device."""
    evicted_tokens: int
    """Those that left the device, for the host or for good."""
    total_size: int
    evictable_size: int
    protected_size: int
    window_size: int
    state_count: int
    host_size: int
    node_count: int
    bytes_used: int
    """By the cache's own data structures. An estimate, without allocator overhead or the saving from packed slots."""
    gain_tokens: int | None = None
    """Under `adaptive`, an estimate of the tokens that were hit beyond what LRU would have had in the same room."""

    @property
    def hit_rate(self) -> float:
        """`hit_tokens` over `input_tokens`, or 0 before any."""
        return self.hit_tokens / self.input_tokens if self.input_tokens else 0.0
