cimport cython

from radixlib.cache._store.node cimport Node
from radixlib.cache._store.store cimport Store


# An array that is None reads as a new empty one, so that a call pays only for what it has to report.

@cython.final
cdef class MatchResult:
    cdef readonly Py_ssize_t length
    cdef readonly object slots
    cdef readonly Node node
    cdef readonly object state
    cdef readonly Py_ssize_t branch_len
    cdef readonly Py_ssize_t host_length
    cdef readonly Node host_node
    cdef object window_array


@cython.final
cdef class InsertResult:
    cdef readonly Py_ssize_t prefix_len
    cdef readonly Node node
    cdef readonly object duplicate_state
    cdef object slot_array
    cdef object duplicate_array
    cdef object window_array
    cdef object window_duplicate_array


@cython.final
@cython.no_gc
cdef class EvictResult:
    cdef readonly Py_ssize_t num_tokens
    cdef readonly Py_ssize_t window_tokens
    cdef object slot_array
    cdef object window_array
    cdef object state_array


# Hands over every slot that waits in the store's pools. If this fails, they wait for the next call.
cdef EvictResult collect_freed(Store store)
