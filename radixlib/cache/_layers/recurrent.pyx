"""Recurrent (Mamba-style) state: at most one slot a node, valid at the node's end only."""

import numpy

cimport cython

from radixlib._core.tree cimport ROOT
from radixlib.cache._store.store cimport Store, expect, needs_regrading, store_of


@cython.final
cdef class States(Layer):
    cdef int attach(self, Store store) except -1:
        Layer.attach(self, store)
        self.offset = self.tree.claim(sizeof(StatePart))
        self.heap = self.tree.new_heap()
        return 0

    cdef void offer(self, NodeId node, int64_t slot) noexcept:
        cdef StatePart* part = self.part(node)
        if node == ROOT:
            return
        if slot != NO_STATE and not part.present:
            part.slot, part.present = slot, True
            self.held += 1
        part.last_use = store_of(self).clock
        store_of(self).refile(node)

    cdef void change_locks(self, NodeId node, int change) noexcept:
        self.part(node).locks += change
        self.refile(node)

    cdef void evict(self, Py_ssize_t count) noexcept:
        cdef NodeId node
        for _ in range(min(count, self.heap.size)):
            if needs_regrading(store_of(self).order, &self.evictions, self.heap):
                regrade(self)
            node = self.heap.first()
            give_back(self, node)
            store_of(self).refile(node)

    cdef list slot_arrays(self):
        cdef NodeId node
        slots = [self.part(node).slot for node in range(self.tree.used) if self.part(node).present]
        return [numpy.array(slots, numpy.int32)]

    cdef void refile(self, NodeId node) noexcept:
        cdef StatePart* part = self.part(node)
        if part.present and part.locks == 0:
            self.heap.put(node, store_of(self).order.saving(node, True), part.last_use)
        else:
            self.heap.discard(node)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.part(upper)[0] = StatePart(0, 0, 0, False)

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        return not self.part(upper).present

    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept:
        if self.part(node).present:
            give_back(self, node)

    cdef void clearing(self) noexcept:
        self.held = 0

    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept:
        return self.part(node).present and within == self.tree.at(node).length

    cdef int check(self) except -1:
        cdef Py_ssize_t held = 0
        cdef StatePart* part
        cdef NodeId node
        for node in range(self.tree.used):
            part = self.part(node)
            held += part.present
            expect(0 <= part.locks <= part.present * store_of(self).at(node).pins, "a locked state has locked KV", node)
            expect(self.heap.holds(node) == (part.present and part.locks == 0), "unlocked states are ranked", node)
        expect(held == self.held, "the state count is the sum over the nodes")
        return 0


cdef void give_back(States states, NodeId node) noexcept:
    store_of(states).state_pool.give(&states.part(node).slot, 1)
    states.part(node).present = False
    states.held -= 1
    states.heap.discard(node)


cdef void regrade(States states) noexcept:
    cdef Py_ssize_t index
    for index in range(states.heap.size):
        states.heap.entries[index].major = store_of(states).order.saving(states.heap.entries[index].item, True)
    states.heap.reorder()
