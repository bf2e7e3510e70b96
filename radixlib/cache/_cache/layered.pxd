cimport cython
from libc.stdint cimport int64_t

from radixlib._core.ids cimport Ids
from radixlib._core.tree cimport NodeId
from radixlib.cache._layers.event_log cimport EventLog
from radixlib.cache._layers.host cimport Host
from radixlib.cache._layers.recurrent cimport States
from radixlib.cache._layers.window cimport Window
from radixlib.cache._store.store cimport Store


# An amount of each kind of device memory.
cdef struct Amounts:
    Py_ssize_t pages
    Py_ssize_t window_pages
    Py_ssize_t states


# One cache of any kind, as RadixCache and CacheManager both drive it. A layer that is switched off is None.
@cython.final
cdef class LayeredCache:
    cdef Store store
    cdef Window window
    cdef States states
    cdef Host host
    cdef EventLog event_log
    cdef bint sharing
    cdef Py_ssize_t page_size
    cdef Ids tokens
    cdef Ids slots
    cdef Ids window_slots
    cdef int64_t locks_taken
    cdef int64_t requests
    cdef int64_t input_tokens
    cdef int64_t hit_tokens

    cdef int enter(self) except -1
    cdef void leave(self) noexcept

    # Splits what `hold` needs split.
    cdef int frame(self, NodeId node) except -1
    # Pins the path and its last window. Both return the change in evictable pages.
    cdef Py_ssize_t hold(self, NodeId node) noexcept
    cdef Py_ssize_t let_go(self, NodeId node) noexcept

    # Call `store.order.consult` first. What the KV takes along counts toward the other amounts.
    cdef int evict(self, Amounts wanted) except -1
    cdef int reset(self) except -1
    cdef int check(self) except -1

    cdef inline Py_ssize_t pages_for(self, Py_ssize_t tokens) noexcept:
        return (tokens - 1) // self.page_size + 1 if tokens > 0 else 0

    cdef inline void count_request(self, Py_ssize_t input_tokens, Py_ssize_t hit_tokens) noexcept:
        self.requests += 1
        self.input_tokens += input_tokens
        self.hit_tokens += hit_tokens
