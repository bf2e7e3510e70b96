cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from radixlib._core.heap cimport Heap
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Position
from radixlib.cache._store.store cimport Layer


cdef struct WindowPart:
    Span slots       # for the node's last pages
    int64_t last_use
    int32_t locks    # locks whose last window covers this node
    int32_t anchors  # anchors whose last window covers this node
    bint is_anchor   # a request ended or matched here, so its last window is worth more than other pages
    bint is_matched  # an anchor at which a match has ended, and not just an insert
    # The depths of the eviction candidates below that depend on this node's window KV lie between these, or both are 0.
    int32_t nearest_dependant
    int32_t furthest_dependant
    # A list of the children that have window KV for every page: only through those can a leaf depend on this node.
    # ROOT stands for none.
    NodeId first_full_child
    NodeId next_full
    NodeId previous_full
    NodeId listed_under  # the parent in whose list this node is, plus one; or 0


# The "last window" of an end is the `pages` before it, or all of them. `frame` splits a node at its start, which
# lets locks and anchors count whole nodes.
@cython.final
cdef class Window(Layer):
    cdef Py_ssize_t tokens
    cdef Py_ssize_t pages
    cdef Py_ssize_t held_pages
    cdef Py_ssize_t evictable_pages
    cdef int64_t clock
    cdef Heap heap
    cdef Py_ssize_t evictions  # see `needs_regrading`

    cdef int frame(self, NodeId end) except -1
    # These two need a framed end.
    cdef void change_locks(self, NodeId end, int change) noexcept
    cdef void anchor(self, NodeId end, bint by_match) noexcept
    cdef void drop_anchor(self, NodeId end) noexcept
    # The evictable pages that a lock on `end` would cover.
    cdef Py_ssize_t unlocked_before(self, Position end) noexcept

    # Overwrites the entries of `slots`, which start at `depth`, for the pages up to `end` that have window KV.
    cdef void gather(self, Position end, Py_ssize_t depth, uint32_t* slots) noexcept
    # Takes from `slots`, which start at `depth`, those for the pages up to `end` that have none, after `make_room`.
    cdef int make_room(self, NodeId end, Py_ssize_t depth) except -1
    cdef void adopt(self, NodeId end, Py_ssize_t depth, const uint32_t* slots) noexcept
    cdef void evict(self, Py_ssize_t pages) noexcept
    cdef list slot_arrays(self)

    cdef inline WindowPart* part(self, NodeId node) noexcept:
        return <WindowPart*>self.tree.claimed(node, self.offset)

    cdef inline Py_ssize_t start_before(self, Py_ssize_t depth) noexcept:
        return max(0, depth - self.pages)
