cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NodeId
from radixlib.cache._store.store cimport Layer


cdef enum:
    NO_STATE = -1


cdef struct StatePart:
    int64_t last_use
    uint32_t slot
    int32_t locks
    bint present


@cython.final
cdef class States(Layer):
    cdef Py_ssize_t held
    cdef Heap heap  # the unlocked ones
    cdef Py_ssize_t evictions  # see `needs_regrading`

    # Keeps `slot` unless the node has a state already. Either way the node's state counts as just used.
    cdef void offer(self, NodeId node, int64_t slot) noexcept
    cdef void change_locks(self, NodeId node, int change) noexcept
    cdef void evict(self, Py_ssize_t count) noexcept
    cdef list slot_arrays(self)

    cdef inline StatePart* part(self, NodeId node) noexcept:
        return <StatePart*>self.tree.claimed(node, self.offset)

    cdef inline int64_t slot_at(self, NodeId node) noexcept:
        return <int64_t>self.part(node).slot if self.part(node).present else <int64_t>NO_STATE
