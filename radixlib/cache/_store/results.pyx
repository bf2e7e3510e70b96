"""What the cache's calls return."""

cimport cython

from radixlib._core.ids cimport copy_slots, new_slots
from radixlib.cache._store.slot_pool cimport SlotPool


cdef inline object or_empty(object array):
    return array if array is not None else new_slots(0)


cdef str describe(object result, str fields):
    shown = ", ".join([f"{field}={getattr(result, field)!r}" for field in fields.split()])
    return f"{type(result).__name__}({shown})"


@cython.final
@cython.freelist(8)
cdef class MatchResult:
    """The longest usable prefix: `length` tokens in `slots`, ending at `node`.

    `state` is the recurrent state at that end, or None. `branch_len` is where the match of KV alone ended.
    `host_length` further tokens, up to `host_node`, become usable once they are loaded back.
    """

    def __init__(self):
        raise TypeError("a MatchResult comes from match_prefix")

    @property
    def window_slots(self):
        """The window KV of the match's last window, one slot a page."""
        return or_empty(self.window_array)

    def __repr__(self):
        return describe(self, "length slots node window_slots state branch_len host_length")


@cython.final
@cython.freelist(8)
cdef class InsertResult:
    """`prefix_len` of the given tokens were cached already, and all their whole pages now end at `node`.

    `duplicate_state` is the given state if the cache had another, and is then the caller's to free.
    """

    def __init__(self):
        raise TypeError("an InsertResult comes from insert")

    @property
    def slots(self):
        """The cache's slots for the first `prefix_len` tokens: the ones to read from now on."""
        return or_empty(self.slot_array)

    @property
    def duplicates(self):
        """The given slots that the cache did not take because it had others. The caller frees them."""
        return or_empty(self.duplicate_array)

    @property
    def window_slots(self):
        """The cache's window slots for the whole pages that `window_slots` were given for."""
        return or_empty(self.window_array)

    @property
    def window_duplicates(self):
        """The given window slots that the cache did not take. The caller frees them."""
        return or_empty(self.window_duplicate_array)

    def __repr__(self):
        return describe(self, "prefix_len slots duplicates node window_duplicates duplicate_state")


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class EvictResult:
    """Everything that a call gave back: `num_tokens` of KV, `window_tokens` of window KV, and states."""

    def __init__(self):
        raise TypeError("an EvictResult comes from evict, reset or the end of a transfer")

    @property
    def slots(self):
        """The freed device slots."""
        return or_empty(self.slot_array)

    @property
    def window_slots(self):
        """The freed window slots."""
        return or_empty(self.window_array)

    @property
    def states(self):
        """The freed state slots."""
        return or_empty(self.state_array)

    def __repr__(self):
        return describe(self, "num_tokens slots window_slots states")


cdef inline object waiting(SlotPool pool):
    return copy_slots(pool.returned, pool.returned_count) if pool.returned_count else None


cdef EvictResult collect_freed(Store store):
    cdef EvictResult result = EvictResult.__new__(EvictResult)
    if not store.managed:
        result.slot_array = waiting(store.pool)
        result.window_array = waiting(store.window_pool)
        result.state_array = waiting(store.state_pool)
        result.num_tokens = store.pool.returned_count * store.page_size
        result.window_tokens = store.window_pool.returned_count * store.page_size
        store.pool.returned_count = store.window_pool.returned_count = store.state_pool.returned_count = 0
    return result
