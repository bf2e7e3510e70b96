"""Whether a manager has room, and making it."""

from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.tree cimport ROOT
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._store.store cimport Store

from radixlib.errors import CapacityError


cdef Amounts available(LayeredCache cache) noexcept:
    cdef Store store = cache.store
    cdef Amounts amounts = Amounts(store.pool.free_count() + store.evictable_pages, 0, 0)
    if cache.window is not None:
        amounts.window_pages = store.window_pool.free_count() + cache.window.evictable_pages
    if cache.states is not None:
        amounts.states = store.state_pool.free_count() + cache.states.heap.size
    return amounts


cdef Amounts taken_by_holding(LayeredCache cache, Position end) noexcept:
    cdef Store store = cache.store
    cdef Amounts amounts = Amounts(0, 0, 0)
    if cache.window is not None:
        amounts.window_pages = cache.window.unlocked_before(end)
    if cache.states is not None and cache.states.slot_at(end.node) != NO_STATE:
        amounts.states = cache.states.part(end.node).locks == 0
    while end.node != ROOT and store.at(end.node).pins == 0:
        if not store.on_host_only(end.node):
            amounts.pages += end.within
        end = store.end_of(store.at(end.node).link.parent)
    return amounts


cdef int check_room(Py_ssize_t room) except -1:
    if room > MAX_LENGTH:
        raise ValueError(f"the lease would be longer than the limit of {MAX_LENGTH:,} tokens")
    return 0


cdef bint fits(LayeredCache cache, Amounts wanted, Amounts aside) noexcept:
    cdef Amounts left = less(less(available(cache), aside), wanted)
    return min(left.pages, left.window_pages, left.states) >= 0


cdef int admit(LayeredCache cache, Amounts wanted, Amounts aside) except -1:
    cdef Amounts there = available(cache)
    if wanted.pages > there.pages - aside.pages:
        refuse(wanted.pages * cache.page_size, (there.pages - aside.pages) * cache.page_size, "tokens of KV")
    if wanted.window_pages > there.window_pages - aside.window_pages:
        refuse(wanted.window_pages * cache.page_size, (there.window_pages - aside.window_pages) * cache.page_size,
               "tokens of window KV")
    if wanted.states > there.states - aside.states:
        refuse(wanted.states, there.states - aside.states, "recurrent states")
    if wanted.pages > cache.store.pool.free_count():
        cache.store.order.consult()
    return 0


cdef int refuse(Py_ssize_t wanted, Py_ssize_t there, str unit) except -1:
    raise CapacityError(
        f"no room for {wanted:,} {unit}: {max(0, there):,} can be had, after leases, sessions, transfers and headroom"
    )


cdef int free_up(LayeredCache cache, Amounts wanted) except -1:
    cdef Store store = cache.store
    cdef Py_ssize_t lacking = wanted.pages - store.pool.free_count()
    if lacking > 0:
        cache.evict(Amounts(lacking - (cache.host.leaving_pages if cache.host is not None else 0), 0, 0))
        if store.pool.free_count() < wanted.pages:
            raise CapacityError("the room is being written back to the host: end the transfers, then ask again")
    if store.layered:
        cache.evict(Amounts(0, max(0, wanted.window_pages - store.window_pool.free_count()),
                            max(0, wanted.states - store.state_pool.free_count())))
    return 0
