cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib._core.heap cimport Heap
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId
from radixlib.cache._store.slot_pool cimport SlotPool
from radixlib.cache._store.store cimport Layer


cdef struct HostPart:
    Span slots          # a slot for each page, or none
    int64_t failed_at   # when a write-back last failed; unless it is used again, the node is then simply dropped
    int32_t loads       # transfers to the device in flight
    bint writing        # `slots` are the target of a transfer in flight, so not yet a copy
    bint joins_parent   # a lease grew it from its parent, so the two may merge once their copies have arrived
    bint awaits_child   # only during an eviction: a child is to be written back, so the node cannot go before it


# The host's books: which nodes have a copy, and which copies make room for new ones.
@cython.final
cdef class Host(Layer):
    cdef int64_t copy_threshold  # see COPY_THRESHOLDS
    cdef SlotPool pool
    cdef Heap heap               # unpinned leaves that are on the host only
    cdef Py_ssize_t copied_pages
    cdef Py_ssize_t leaving_pages  # device pages that wait for a write-back
    cdef dict in_flight          # transfers that have not ended, as an ordered set
    cdef object detached_users   # by host slot, the transfers that outlived a reset and use it; None before the first
    cdef list unsent             # those not yet handed out

    # Gives the node host slots to be written, evicting from the host for them. `room` must allow it.
    cdef void allot(self, NodeId node) noexcept
    cdef void end_write(self, NodeId node, bint succeeded) noexcept
    cdef void drop_descendants(self, NodeId top) noexcept
    cdef list slot_arrays(self)

    cdef inline HostPart* part(self, NodeId node) noexcept:
        return <HostPart*>self.tree.claimed(node, self.offset)

    cdef inline bint has_copy(self, NodeId node) noexcept:
        return self.part(node).slots.length != 0 and not self.part(node).writing

    cdef Py_ssize_t room(self) noexcept
