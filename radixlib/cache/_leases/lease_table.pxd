cimport cython
from libc.stdint cimport int64_t

from radixlib.cache._cache.layered cimport LayeredCache
from radixlib.cache._leases.allocation cimport Allocation, Session


# The options of `acquire`, checked.
cdef struct Terms:
    int64_t priority
    int64_t max_cached
    int64_t allocate
    int64_t lookahead
    int64_t headroom
    bint count


# A manager's record of who holds what. All methods but `enter` need the mutex.
@cython.final
cdef class LeaseTable:
    cdef LayeredCache cache
    cdef set allocations    # of open leases, dropped leases and sessions
    cdef dict sessions
    cdef list put_off     # (allocation, session) or (None, session): releases that came in the middle of another call
    cdef int64_t resets
    cdef bint stable_slots

    cdef int enter(self) except -1
    # For the tokens in `cache.tokens`. Sets `branch_len`.
    cdef Allocation acquire(self, object namespace, Terms terms, Session session, Py_ssize_t* branch_len)
    # A lease's release: it tells the eviction order how the turn ended.
    cdef void finish(self, Allocation allocation, Session session) noexcept
    cdef void release(self, Allocation allocation, Session session) noexcept
    cdef void end_session(self, Session session) noexcept
    cdef Py_ssize_t load_back(self, object namespace) except -1
    # `listed` is an int32 array of slots.
    cdef int invalidate(self, object listed) except -1
    cdef int reset(self) except -1
    cdef int check(self) except -1

    cdef inline bint in_call(self) noexcept:
        """Whether this thread is inside another call of the manager, as a finalizer can be."""
        return self.cache.store.mutex.held_by_me()
