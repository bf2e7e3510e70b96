"""The host tier's copies. Moving bytes to and from it is in transfers.pyx."""

cimport cython

from radixlib._core.spans cimport span_free
from radixlib._core.tree cimport NO_NODE
from radixlib.cache._store.slot_pool cimport array_of
from radixlib.cache._store.store cimport HOST, CacheNode, Store, expect, store_of


@cython.final
cdef class Host(Layer):
    def __cinit__(self, Py_ssize_t pages, int64_t copy_threshold):
        self.pool = SlotPool(pages)
        self.copy_threshold = copy_threshold
        self.in_flight, self.unsent = {}, []

    cdef int attach(self, Store store) except -1:
        Layer.attach(self, store)
        self.offset = self.tree.claim(sizeof(HostPart))
        self.tree.add_lane(self.offset, 1)
        self.heap = self.tree.new_heap()
        return 0

    cdef Py_ssize_t room(self) noexcept:
        return self.pool.free_count() + store_of(self).idle_host_pages

    cdef void allot(self, NodeId node) noexcept:
        cdef Py_ssize_t pages = self.tree.at(node).length
        cdef HostPart* part = self.part(node)
        cdef NodeId victim
        while self.pool.free_count() < pages:
            victim = self.heap.first()
            self.tree.warm(victim)
            store_of(self).drop(victim, min(pages - self.pool.free_count(), self.tree.at(victim).length))
        self.pool.take(part.slots.data, pages)
        part.slots.length, part.writing = pages, True

    cdef void end_write(self, NodeId node, bint succeeded) noexcept:
        cdef HostPart* part = self.part(node)
        part.writing = False
        if succeeded:
            self.copied_pages += part.slots.length
            for layer in store_of(self).layers:
                (<Layer>layer).arrived(node, HOST)
        else:
            self.pool.give_last(&part.slots, part.slots.length)
            span_free(&part.slots)

    cdef void drop_descendants(self, NodeId top) noexcept:
        cdef NodeId node = top, parent
        while self.tree.at(top).first_child != NO_NODE:
            while self.tree.at(node).first_child != NO_NODE:
                node = self.tree.at(node).first_child
            parent = self.tree.at(node).parent
            store_of(self).drop(node, self.tree.at(node).length)
            node = parent

    cdef list slot_arrays(self):
        cdef NodeId node
        return [array_of(&self.part(node).slots) for node in range(self.tree.used)]

    cdef void refile(self, NodeId node) noexcept:
        if is_evictable(self, node):
            self.heap.put(node, store_of(self).order.grade(node), store_of(self).at(node).last_access)
        else:
            self.heap.discard(node)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.part(upper).awaits_child = False

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        cdef HostPart* above = self.part(upper)
        cdef HostPart* below = self.part(lower)
        # A transfer in flight names its pages by a node and a depth, which a merge must not blur.
        if above.writing or below.writing or above.loads or below.loads:
            return False
        return self.has_copy(upper) == self.has_copy(lower)

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        self.part(lower).joins_parent = self.part(upper).joins_parent

    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept:
        cdef Span* slots = &self.part(node).slots
        if slots.length:
            for layer in store_of(self).layers:
                (<Layer>layer).departing(node, pages, HOST)
            self.pool.give_last(slots, pages)
            self.copied_pages -= pages
        self.heap.discard(node)

    cdef void clearing(self) noexcept:
        self.copied_pages = self.leaving_pages = 0

    cdef size_t bytes_used(self) noexcept:
        return 4 * self.pool.capacity * (1 if self.detached_users is None else 2)

    cdef int check(self) except -1:
        cdef Py_ssize_t copied = 0
        cdef HostPart* part
        cdef NodeId node
        for node in range(1, self.tree.used):
            if self.tree.at(node).serial:
                part = self.part(node)
                copied += self.has_copy(node) * part.slots.length
                expect(part.slots.length in (0, <unsigned int>self.tree.at(node).length),
                       "a host copy has every page", node)
                expect(self.has_copy(node) or not store_of(self).on_host_only(node), "a node is in some tier", node)
                expect(store_of(self).at(node).pins or not (part.writing or part.loads), "a transfer pins", node)
                expect(self.heap.holds(node) == is_evictable(self, node), "unlocked host leaves are ranked", node)
                expect(not part.awaits_child, "an eviction leaves no marks", node)
        expect(copied == self.copied_pages, "the host size is the sum over the nodes")
        return 0


cdef inline bint is_evictable(Host host, NodeId node) noexcept:
    cdef CacheNode* record = store_of(host).at(node)
    return record.slots.length == 0 and record.pins == 0 and record.link.first_child == NO_NODE
