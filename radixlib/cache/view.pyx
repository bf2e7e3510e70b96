"""The calls that only read a cache."""

from radixlib._core.arguments cimport check_namespace
from radixlib._core.heap cimport Heap
from radixlib.cache._cache.match cimport find
from radixlib.cache._layers.transfers cimport take_transfers
from radixlib.cache._store.store cimport Layer, Store

from radixlib.cache.stats import CacheStats
from radixlib.errors import RadixError


cdef struct Sizes:
    Py_ssize_t total
    Py_ssize_t evictable
    Py_ssize_t window
    Py_ssize_t states
    Py_ssize_t host
    Py_ssize_t nodes


cdef class CacheView:
    """The read-only face of a cache: what `CacheManager.cache` is, and the base of `RadixCache`."""

    def __init__(self):
        raise TypeError("a CacheView comes from CacheManager.cache")

    def peek(self, tokens, namespace=None):
        """The length that `match_prefix` would return. Changes nothing at all."""
        namespace = check_namespace(namespace)
        cdef LayeredCache cache = enter(self)
        try:
            cache.tokens.borrow_wide(tokens)
            found = find(cache, namespace, cache.tokens, cache.tokens.length // cache.page_size)
            cache.tokens.check_wide(found.kv.depth * cache.page_size)
            return found.device.depth * cache.page_size
        finally:
            cache.leave()

    @property
    def page_size(self):
        """Tokens in a page."""
        return ready(self).page_size

    @property
    def total_size(self):
        """Tokens cached on the device."""
        return sizes(self).total

    @property
    def evictable_size(self):
        """Of `total_size`, the tokens that no lock, lease or transfer covers."""
        return sizes(self).evictable

    @property
    def protected_size(self):
        """Of `total_size`, the tokens that a lock, lease or transfer covers."""
        cdef Sizes now = sizes(self)
        return now.total - now.evictable

    @property
    def window_size(self):
        """Tokens that have window KV."""
        return sizes(self).window

    @property
    def state_count(self):
        """Recurrent states held."""
        return sizes(self).states

    @property
    def host_size(self):
        """Tokens that have a finished copy on the host."""
        return sizes(self).host

    @property
    def node_count(self):
        """Nodes in the tree, the root not counted."""
        return sizes(self).nodes

    def stats(self):
        """The counters and sizes as one `CacheStats`, in constant time."""
        cdef LayeredCache cache = enter(self)
        cdef Sizes now = sizes_of(cache)
        cdef Py_ssize_t requests = cache.requests, input_tokens = cache.input_tokens, hit_tokens = cache.hit_tokens
        cdef Py_ssize_t evicted_tokens = cache.store.evicted_pages * cache.page_size, used = bytes_used(cache)
        gain = cache.store.order.gain()
        cache.leave()
        return CacheStats(
            requests=requests,
            input_tokens=input_tokens,
            hit_tokens=hit_tokens,
            evicted_tokens=evicted_tokens,
            total_size=now.total,
            evictable_size=now.evictable,
            protected_size=now.total - now.evictable,
            window_size=now.window,
            state_count=now.states,
            host_size=now.host,
            node_count=now.nodes,
            bytes_used=used,
            gain_tokens=None if gain is None else gain * cache.page_size,
        )

    def check(self):
        """Recompute every counter and invariant. Raises `RadixError` on a mismatch, or if a slot is held twice."""
        cdef LayeredCache cache = enter(self)
        try:
            cache.check()
        finally:
            cache.leave()

    def __reduce__(self):
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled: each slot must have one owner")

    def __repr__(self):
        if self.cache is None or self.cache.store.mutex.held_by_me():
            return object.__repr__(self)
        cdef Sizes now = sizes(self)
        parts = [f"{now.total - now.evictable:,} locked", f"{now.nodes:,} nodes"]
        if self.cache.window is not None:
            parts.append(f"{now.window:,} with window KV")
        if self.cache.states is not None:
            parts.append(f"{now.states:,} states")
        if self.cache.host is not None:
            parts.append(f"{now.host:,} on the host")
        return f"<{type(self).__name__} of {now.total:,} tokens in pages of {self.page_size}: {', '.join(parts)}>"


cdef inline LayeredCache ready(CacheView view):
    if view.cache is None:
        raise RadixError(f"this {type(view).__name__} was not initialised")
    return view.cache


cdef LayeredCache enter(CacheView view):
    cdef LayeredCache cache = ready(view)
    cache.enter()
    return cache


cdef Sizes sizes_of(LayeredCache cache) noexcept:
    cdef Store store = cache.store
    cdef Sizes now = Sizes(
        store.device_pages * cache.page_size, store.evictable_pages * cache.page_size, 0, 0, 0, store.tree.node_count
    )
    # What a host eviction has freed stays the cache's until an EvictResult hands it back.
    if cache.window is not None:
        now.window = cache.window.held_pages + (0 if store.managed else store.window_pool.free_count())
        now.window *= cache.page_size
    if cache.states is not None:
        now.states = cache.states.held + (0 if store.managed else store.state_pool.free_count())
    if cache.host is not None:
        now.host = cache.host.copied_pages * cache.page_size
    return now


cdef Sizes sizes(CacheView view) except *:
    cdef LayeredCache cache = enter(view)
    cdef Sizes now = sizes_of(cache)
    cache.leave()
    return now


cdef size_t bytes_used(LayeredCache cache) noexcept:
    cdef Store store = cache.store
    cdef size_t total = store.tree.capacity * store.tree.record_size + 8 * (store.tree.edges.mask + 1)
    total += 4 * (store.device_pages * (cache.page_size + 1) + store.idle_host_pages * cache.page_size)
    total += 4 * store.pool.room + store.order.bytes_used()
    for heap in store.tree.heaps:
        total += (<Heap>heap).bytes_used()
    for layer in store.layers:
        total += (<Layer>layer).bytes_used()
    return total


cdef list hand_out_transfers(LayeredCache cache):
    return take_transfers(cache.host) if cache.host is not None else []


cdef list hand_out_events(LayeredCache cache):
    return cache.event_log.take() if cache.event_log is not None else []
