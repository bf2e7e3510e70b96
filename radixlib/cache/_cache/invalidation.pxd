from libc.stdint cimport uint32_t

from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Position
from radixlib.cache._store.store cimport Store


# `listed` is a sorted int32 array. The first index in `slots` of one that is listed, or their length.
cdef Py_ssize_t first_listed(const Span* slots, object listed) noexcept
# Marks the pages in the `listed` slots, and all below them, as invalid. It fails only before it does, and leaves the
# pool with room for a `sweep`.
cdef int mark_invalid(Store store, object listed) except -1
# Where a descent from `start` ends for a caller whose `slots` hold invalid pages: among those, since what it computed
# from them is no better. The node is NO_NODE if it has none.
cdef Position descend_into_invalid(Store store, NodeId start, object namespace, const uint32_t* words,
                                   const uint32_t* slots, Py_ssize_t pages) noexcept
