"""Orders that rank leaves by one of a node's fields."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.tree cimport NodeId
from radixlib.cache._store.store cimport CacheNode, Store


cdef class HeapOrder(Order):
    cdef int attach(self, Store store) except -1:
        Order.attach(self, store)
        self.heap, self.ignores_tokens = self.tree.new_heap(), True
        return 0

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        self.heap.discard(upper)

    cdef NodeId victim(self) noexcept:
        return self.heap.first()

    cdef bint holds(self, NodeId node) noexcept:
        return self.heap.holds(node)


cdef size_t offset_of(str field) except? 0:
    cdef CacheNode node
    cdef char* start = <char*>&node
    return {
        "created": <char*>&node.created - start,
        "hit_count": <char*>&node.hit_count - start,
        "last_access": <char*>&node.last_access - start,
        "priority": <char*>&node.priority - start,
    }[field]


@cython.final
cdef class RankedOrder(HeapOrder):
    """By `field`, then by last access. With `grades`, the field also ranks window KV, states and host copies."""

    cdef int64_t sign
    cdef bint grades

    def __cinit__(self, str field not None, bint descending=False, bint grades=False):
        self.offset, self.sign, self.grades = offset_of(field), -1 if descending else 1, grades

    cdef inline int64_t rank(self, NodeId node) noexcept:
        return self.sign * (<int64_t*>self.tree.claimed(node, self.offset))[0]

    cdef void file(self, NodeId node, bint candidate) noexcept:
        if candidate:
            self.heap.put(node, self.rank(node), (<CacheNode*>self.tree.at(node)).last_access)
        else:
            self.heap.discard(node)

    cdef int64_t grade(self, NodeId node) noexcept:
        return self.rank(node) if self.grades else 0
