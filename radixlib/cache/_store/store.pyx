"""The cache's books on the device, and the hooks through which layers and eviction orders follow them."""

cimport cython

from radixlib._core.spans cimport span_append, span_free, span_read
from radixlib._core.tree cimport NO_NODE, ROOT
from radixlib.cache._store.slot_pool cimport array_of

from radixlib.errors import RadixError


cdef class Layer:
    cdef int attach(self, Store store) except -1:
        self.owner, self.tree = <PyObject*>store, store.tree
        return 0

    cdef void refile(self, NodeId node) noexcept:
        pass

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        pass

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        return True

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        pass

    cdef void arrived(self, NodeId node, Tier tier) noexcept:
        pass

    cdef void departing(self, NodeId node, Py_ssize_t pages, Tier tier) noexcept:
        pass

    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept:
        pass

    cdef void invalidating(self, NodeId node) noexcept:
        pass

    cdef void clearing(self) noexcept:
        pass

    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept:
        return True

    cdef size_t bytes_used(self) noexcept:
        return 0

    cdef int check(self) except -1:
        return 0


cdef class Order(Layer):
    cdef void file(self, NodeId node, bint candidate) noexcept:
        pass

    cdef void used(self, NodeId node, bint credited) noexcept:
        pass

    cdef void requested(
        self, NodeId end, Py_ssize_t cached, object namespace, const uint32_t* words, Py_ssize_t pages
    ) noexcept:
        pass

    cdef void ended(self, NodeId end, Outcome outcome, Py_ssize_t answer_len) noexcept:
        pass

    cdef int consult(self) except -1:
        return 0

    cdef int begin(self) except -1:
        return 0

    cdef NodeId victim(self) noexcept:
        return NO_NODE

    cdef Py_ssize_t expendable(self, NodeId victim) noexcept:
        return self.tree.at(victim).length

    cdef int64_t grade(self, NodeId node) noexcept:
        return 0

    cdef int64_t saving(self, NodeId end, bint may_be_superseded) noexcept:
        return self.grade(end)

    cdef object gain(self):
        return None

    cdef bint holds(self, NodeId node) noexcept:
        return False


@cython.final
cdef class Store:
    def __cinit__(self, Py_ssize_t page_size, Order order not None):
        if order.owner != NULL:
            raise ValueError("an eviction order serves one cache")
        self.mutex = Mutex("cache")
        self.page_size = page_size
        self.tree = Tree(page_size)
        self.tree.add_lane(self.tree.claim(sizeof(CacheNode) - sizeof(TreeNode)), 1)
        self.layers = []
        self.pool, self.window_pool, self.state_pool = SlotPool(), SlotPool(), SlotPool()
        self.order = order
        order.attach(self)

    def __dealloc__(self):
        span_free(&self.trail)

    cdef int add_layer(self, Layer layer) except -1:
        if not self.layered:
            self.unmatchable = self.tree.new_heap()
        layer.attach(self)
        self.layers.append(layer)
        self.layered = True
        return 0

    cdef void refile(self, NodeId node) noexcept:
        if node == ROOT:
            return
        cdef CacheNode* record = self.at(node)
        cdef bint candidate = is_candidate(record)
        if self.layered:
            if candidate and not self.ends_match(node, record.link.length):
                self.unmatchable.put(node, 0, record.last_access)
                candidate = False
            else:
                self.unmatchable.discard(node)
            for layer in self.layers:
                (<Layer>layer).refile(node)
        self.order.file(node, candidate)
        if record.invalid:
            if is_garbage(record):
                self.garbage.put(node, 0, node)
            else:
                self.garbage.discard(node)

    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept:
        for layer in self.layers:
            if not (<Layer>layer).ends_match(node, within):
                return False
        return True

    cdef NodeId victim(self) noexcept:
        return self.unmatchable.first() if self.layered and self.unmatchable.size else self.order.victim()

    cdef NodeId cut(self, Position position) except -1:
        cdef NodeId lower = position.node
        if position.within == self.tree.at(lower).length:
            return lower
        cdef NodeId upper = self.tree.split(lower, position.within)
        cdef CacheNode* record = self.at(upper)
        record.own_locks = 0
        record.pins = record.pins > 0
        record.device_children = record.slots.length > 0
        if record.invalid and self.hidden.holds(lower):
            self.hidden.remove(lower)
            self.hidden.put(upper, 0, upper)
        self.order.split(upper, lower)
        if self.layered:
            for layer in self.layers:
                (<Layer>layer).split(upper, lower)
            self.refile(lower)
        self.refile(upper)
        return upper

    cdef NodeId cut_above(self, NodeId below, Py_ssize_t depth) except -1:
        cdef TreeNode* record = self.tree.at(below)
        if depth <= 0:
            return ROOT
        while record.depth - record.length >= depth:
            below = record.parent
            record = self.tree.at(below)
        return self.cut(Position(below, depth - record.depth + record.length, depth))

    cdef bint merge(self, NodeId node) noexcept:
        cdef CacheNode* lower = self.at(node)
        cdef NodeId parent = lower.link.parent
        cdef CacheNode* upper = self.at(parent)
        if parent == ROOT or not self.tree.is_only_child(node) or upper.pins != (lower.pins > 0):
            return False
        if upper.hit_count != lower.hit_count or upper.priority != lower.priority or self.on_host_only(node):
            return False
        if lower.invalid or not self.order.can_merge(parent, node):
            return False
        for layer in self.layers:
            if not (<Layer>layer).can_merge(parent, node):
                return False
        try:
            self.tree.absorb_parent(node)
        except MemoryError:  # two nodes serve as well as one
            return False
        lower.created = min(lower.created, upper.created)
        lower.last_access = max(lower.last_access, upper.last_access)
        self.order.merged(parent, node)
        for layer in self.layers:
            (<Layer>layer).merged(parent, node)
        self.refile(node)
        return True

    cdef int trace(self, NodeId node, Py_ssize_t depth) except -1:
        cdef Py_ssize_t i, last
        self.trail.length = 0
        while self.tree.at(node).depth > depth:
            span_append(&self.trail, <uint32_t*>&node, 1)
            node = self.tree.at(node).parent
        for i in range(self.trail.length // 2):
            last = self.trail.length - 1 - i
            self.trail.data[i], self.trail.data[last] = self.trail.data[last], self.trail.data[i]
        return 0

    cdef void gather(self, Position end, Py_ssize_t depth, uint32_t* slots) noexcept:
        while end.depth > depth:
            span_read(&self.at(end.node).slots, 0, end.within, slots + (end.depth - end.within - depth))
            end = self.end_of(self.tree.at(end.node).parent)

    cdef void touch(self, NodeId node, bint credit) noexcept:
        cdef CacheNode* record = self.at(node)
        record.last_access = self.clock
        record.hit_count += credit
        self.order.used(node, credit)
        self.refile(node)

    cdef Py_ssize_t pin(self, NodeId node) noexcept:
        return change_pins(self, node, 1)

    cdef Py_ssize_t unpin(self, NodeId node) noexcept:
        return change_pins(self, node, -1)

    cdef void arrive(self, NodeId node, bint from_host) noexcept:
        cdef CacheNode* record = self.at(node)
        self.device_pages += record.link.length
        if record.pins == 0:
            self.evictable_pages += record.link.length
            if from_host:
                self.idle_host_pages -= record.link.length
        self.at(record.link.parent).device_children += 1
        self.order.arrived(node, DEVICE)
        if self.layered:
            for layer in self.layers:
                (<Layer>layer).arrived(node, DEVICE)
        self.refile(record.link.parent)
        self.refile(node)

    cdef void demote(self, NodeId node) noexcept:
        cdef CacheNode* record = self.at(node)
        leave_device(self, node, record.link.length)
        span_free(&record.slots)
        record.departures += 1
        self.idle_host_pages += record.link.length
        self.refile(node)
        self.refile(record.link.parent)

    cdef void drop(self, NodeId node, Py_ssize_t pages) noexcept:
        cdef CacheNode* record = self.at(node)
        cdef NodeId survivor = record.link.parent if pages == record.link.length else node
        if record.slots.length:
            leave_device(self, node, pages)
        else:
            self.idle_host_pages -= pages
        if self.layered:
            for layer in self.layers:
                (<Layer>layer).trimming(node, pages)
            self.unmatchable.discard(node)
        self.order.trimming(node, pages)
        if survivor != node:
            self.order.file(node, False)
            if record.invalid:
                self.hidden.discard(node)
                self.garbage.discard(node)
        self.tree.trim(node, pages)
        self.refile(survivor)

    cdef Py_ssize_t sweep(self) noexcept:
        cdef Py_ssize_t before = self.device_pages
        cdef NodeId node
        while self.has_invalid_nodes() and self.garbage.size:
            node = self.garbage.first()
            self.drop(node, self.tree.at(node).length)
        self.evicted_pages -= before - self.device_pages  # they did not go for lack of room
        return before - self.device_pages

    cdef void clear(self) noexcept:
        self.order.clearing()
        for layer in self.layers:
            (<Layer>layer).clearing()
        self.tree.clear()
        self.device_pages = self.evictable_pages = self.idle_host_pages = 0

    cdef list slot_arrays(self):
        cdef NodeId node
        return [array_of(&self.at(node).slots) for node in range(self.tree.used)]

    cdef int check(self) except -1:
        cdef Py_ssize_t device = 0, evictable = 0, idle = 0
        cdef CacheNode* record
        cdef NodeId node = ROOT
        self.tree.check()
        while node != NO_NODE:
            check_node(self, node)
            record = self.at(node)
            device += record.slots.length
            if record.pins == 0:
                evictable += record.slots.length
                idle += record.link.length - record.slots.length
            node = self.tree.next_below(ROOT, node, True)
        expect(device == self.device_pages, "total_size is the sum over the nodes")
        expect(evictable == self.evictable_pages, "evictable_size is the sum over the unlocked nodes")
        expect(idle == self.idle_host_pages, "the evictable host pages are the sum over the unlocked nodes")
        self.order.check()
        for layer in self.layers:
            (<Layer>layer).check()
        return 0


cdef inline bint is_garbage(const CacheNode* record) noexcept:
    return record.invalid and record.pins == 0 and record.link.first_child == NO_NODE


cdef inline Py_ssize_t change_pins(Store store, NodeId node, int change) noexcept:
    """A pinned child counts once in its parent, so the walk stops at the first node that stays pinned."""
    cdef Py_ssize_t device_pages = 0
    cdef CacheNode* record
    while node != NO_NODE:
        record = store.at(node)
        record.pins += change
        if record.pins != (change > 0):
            break
        device_pages += record.slots.length
        store.idle_host_pages -= change * (<Py_ssize_t>record.link.length - <Py_ssize_t>record.slots.length)
        store.refile(node)
        node = record.link.parent
    store.evictable_pages -= change * device_pages
    return device_pages


cdef void leave_device(Store store, NodeId node, Py_ssize_t pages) noexcept:
    cdef CacheNode* record = store.at(node)
    store.order.departing(node, pages, DEVICE)
    if store.layered:
        for layer in store.layers:
            (<Layer>layer).departing(node, pages, DEVICE)
    if store.outlet != NULL:
        span_read(&record.slots, record.slots.length - pages, pages, store.outlet)
        store.outlet += pages
    else:
        store.pool.give_last(&record.slots, pages)
    store.device_pages -= pages
    store.evictable_pages -= pages
    store.evicted_pages += pages
    if pages == record.link.length:
        store.at(record.link.parent).device_children -= 1


cdef int check_node(Store store, NodeId node) except -1:
    cdef CacheNode* record = store.at(node)
    cdef NodeId child = record.link.first_child
    cdef int32_t pinned = 0, on_device = 0
    while child != NO_NODE:
        pinned += store.at(child).pins > 0
        on_device += store.at(child).slots.length > 0
        expect(node == ROOT or store.at(child).priority <= record.priority, "priority never rises with depth", node)
        child = store.tree.at(child).next_sibling
    expect(record.slots.length in (0, <uint32_t>record.link.length), "a node has a slot for each page or none", node)
    expect(record.device_children == on_device, "a node counts its children on the device", node)
    expect(not (on_device and store.on_host_only(node)), "the parent of a device node is on the device", node)
    expect(0 <= record.own_locks <= record.pins - pinned, "a lock covers the node and its ancestors", node)
    if store.hidden is not None and node != ROOT:
        expect(record.invalid == (store.hidden.holds(node) or store.at(record.link.parent).invalid),
               "what is below an invalid node is invalid", node)
        expect(store.garbage.holds(node) == is_garbage(record), "unlocked invalid leaves are listed", node)
    if node != ROOT:
        candidate = is_candidate(record)
        matchable = store.ends_match(node, record.link.length)
        expect(store.order.holds(node) == (candidate and matchable), "the policy ranks the unlocked leaves", node)
        if store.layered:
            expect(store.unmatchable.holds(node) == (candidate and not matchable), "unusable leaves go first", node)
    return 0


cdef int expect(bint holds, str what, NodeId node=NO_NODE) except -1:
    if not holds:
        raise RadixError(f"broken invariant: {what}" + (f" (node {node})" if node != NO_NODE else ""))
    return 0
