"""The order behind `slru`."""

cimport cython
from libc.stdint cimport int64_t

from radixlib._core.heap cimport Heap
from radixlib._core.tree cimport NodeId, Position, TreeNode
from radixlib.cache._store.store cimport CacheNode, Store, Tier, expect, store_of
from radixlib.cache.eviction._orders.ranked cimport HeapOrder


cdef struct SegmentPart:
    int64_t demoted_at  # counts as an access
    bint protected


@cython.final
cdef class SegmentedOrder(HeapOrder):
    cdef int64_t threshold
    cdef double fraction
    cdef Heap protected  # every protected node on the device, oldest first and, along a path, deepest first
    cdef Py_ssize_t protected_pages

    def __cinit__(self, int64_t threshold, double fraction):
        self.threshold, self.fraction = threshold, fraction

    cdef int attach(self, Store store) except -1:
        HeapOrder.attach(self, store)
        self.offset = self.tree.claim(sizeof(SegmentPart))
        self.protected = self.tree.new_heap()
        return 0

    cdef inline SegmentPart* part(self, NodeId node) noexcept:
        return <SegmentPart*>self.tree.claimed(node, self.offset)

    cdef inline CacheNode* record(self, NodeId node) noexcept:
        return <CacheNode*>self.tree.at(node)

    cdef void file(self, NodeId node, bint candidate) noexcept:
        cdef SegmentPart* part = self.part(node)
        if candidate:
            self.heap.put(node, part.protected, max(part.demoted_at, self.record(node).last_access))
        else:
            self.heap.discard(node)

    cdef void used(self, NodeId node, bint credited) noexcept:
        cdef CacheNode* record = self.record(node)
        if credited and record.slots.length and record.hit_count >= self.threshold and not self.part(node).protected:
            self.part(node).protected = True
            self.protected_pages += record.link.length
        self.track(node)

    cdef void arrived(self, NodeId node, Tier tier) noexcept:
        self.used(node, True)

    cdef void departing(self, NodeId node, Py_ssize_t pages, Tier tier) noexcept:
        if self.part(node).protected:
            if pages == self.tree.at(node).length:
                self.unprotect(node)
            else:
                self.protected_pages -= pages

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.track(upper)
        self.track(lower)

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        return self.part(upper).protected == self.part(lower).protected

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        self.protected.discard(upper)
        self.track(lower)

    cdef void clearing(self) noexcept:
        self.protected_pages = 0

    cdef int begin(self) except -1:
        cdef Store store = store_of(self)
        cdef Py_ssize_t excess = self.protected_pages - <Py_ssize_t>(self.fraction * store.device_pages)
        cdef TreeNode* oldest
        cdef NodeId node
        while excess > 0:
            node = self.protected.first()
            oldest = self.tree.at(node)
            if excess < oldest.length:
                store.cut(Position(node, oldest.length - excess, oldest.depth - excess))
            excess -= self.tree.at(node).length
            self.unprotect(node)
            self.part(node).demoted_at = store.tick()
            store.refile(node)
        return 0

    cdef int check(self) except -1:
        cdef Py_ssize_t pages = 0
        cdef NodeId node
        for node in range(1, self.tree.used):
            if self.tree.at(node).serial:
                pages += self.part(node).protected * self.record(node).slots.length
                expect(self.protected.holds(node) == self.part(node).protected, "protected nodes are tracked", node)
        return expect(pages == self.protected_pages, "the protected segment's size is the sum over its nodes")

    cdef void track(self, NodeId node) noexcept:
        if self.part(node).protected:
            self.protected.put(node, self.record(node).last_access, -self.tree.at(node).depth)

    cdef void unprotect(self, NodeId node) noexcept:
        self.part(node).protected = False
        self.protected_pages -= self.tree.at(node).length
        self.protected.discard(node)
