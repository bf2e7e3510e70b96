cimport cython
from libc.stdint cimport uint32_t, uint64_t

from radixlib._core.tree cimport NodeId
from radixlib.cache._store.store cimport Store


@cython.final
cdef class Node:
    cdef Store store
    cdef NodeId id
    cdef uint64_t serial
    cdef uint32_t departures
    cdef bint any_tier  # a handle on a host prefix; the others go stale when their end leaves the device
    cdef object namespace  # in which the root was reached: it is every namespace's, so it cannot tell

    cdef void point_at(self, NodeId node) noexcept


cdef Node handle_on(Store store, NodeId node)
# The node that `handle` names in `store`, whose mutex the caller holds.
cdef NodeId resolve(Store store, object handle, str name) except -1
