"""Sliding-window KV: a second set of slots that a match needs for its last window only."""

cimport cython
from libc.stdint cimport INT64_MIN, int32_t
from libc.string cimport memcpy, memmove

from radixlib._core.spans cimport span_drop_front, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT, TreeNode
from radixlib.cache._store.slot_pool cimport array_of
from radixlib.cache._store.store cimport Store, expect, is_candidate, needs_regrading, store_of


cdef enum:
    NODES_IN_A_WINDOW = 8  # the most that are followed to find its end


@cython.final
cdef class Window(Layer):
    def __cinit__(self, Py_ssize_t tokens):
        self.tokens = tokens

    cdef int attach(self, Store store) except -1:
        Layer.attach(self, store)
        self.pages = (self.tokens - 1) // store.page_size + 1
        self.offset = self.tree.claim(sizeof(WindowPart))
        self.tree.add_lane(self.offset, 1)
        self.heap = self.tree.new_heap()
        return 0

    cdef int frame(self, NodeId end) except -1:
        return store_of(self).cut_above(end, self.start_before(self.tree.at(end).depth))

    cdef void change_locks(self, NodeId end, int change) noexcept:
        cdef Py_ssize_t start = self.start_before(self.tree.at(end).depth)
        cdef WindowPart* part
        while self.tree.at(end).depth > start:
            part = self.part(end)
            part.locks += change
            if part.locks == (change > 0):
                self.evictable_pages -= change * <Py_ssize_t>part.slots.length
                rank(self, end)
            end = self.tree.at(end).parent

    cdef void anchor(self, NodeId end, bint by_match) noexcept:
        if end != ROOT:
            stamp(self, end, self.start_before(self.tree.at(end).depth), not self.part(end).is_anchor)
            self.part(end).is_anchor = True
            self.part(end).is_matched |= by_match

    cdef void drop_anchor(self, NodeId end) noexcept:
        cdef Py_ssize_t start = self.start_before(self.tree.at(end).depth)
        if self.part(end).is_anchor:
            self.part(end).is_anchor = self.part(end).is_matched = False
            while self.tree.at(end).depth > start:
                self.part(end).anchors -= 1
                rank(self, end)
                end = self.tree.at(end).parent

    cdef Py_ssize_t unlocked_before(self, Position end) noexcept:
        cdef Py_ssize_t start = self.start_before(end.depth), pages = 0
        while end.depth > start:
            if self.part(end.node).locks == 0:
                pages += max(0, end.depth - max(start, first_held(self, end.node)))
            end = store_of(self).end_of(self.tree.at(end.node).parent)
        return pages

    cdef void gather(self, Position end, Py_ssize_t depth, uint32_t* slots) noexcept:
        cdef Py_ssize_t held, first
        while end.depth > depth:
            held = first_held(self, end.node)
            first = max(held, depth)
            if first < end.depth:
                memcpy(slots + (first - depth), self.part(end.node).slots.data + (first - held),
                       4 * (end.depth - first))
            end = store_of(self).end_of(self.tree.at(end.node).parent)

    cdef int make_room(self, NodeId end, Py_ssize_t depth) except -1:
        while self.tree.at(end).depth > depth:
            span_reserve(&self.part(end).slots, lacking(self, end, depth))
            end = self.tree.at(end).parent
        return 0

    cdef void adopt(self, NodeId end, Py_ssize_t depth, const uint32_t* slots) noexcept:
        cdef NodeId node = end
        cdef WindowPart* part
        cdef Py_ssize_t count
        while self.tree.at(node).depth > depth:
            part, count = self.part(node), lacking(self, node, depth)
            if count:
                memmove(part.slots.data + count, part.slots.data, 4 * <size_t>part.slots.length)
                memcpy(part.slots.data, slots + (first_held(self, node) - count - depth), 4 * count)
                part.slots.length += count
                count_pages(self, node, count)
                refile_dependants(self, node, first_held(self, node), count)
            node = self.tree.at(node).parent
        stamp(self, end, depth, False)

    cdef void evict(self, Py_ssize_t pages) noexcept:
        cdef NodeId node
        cdef Span* slots
        cdef Py_ssize_t count
        while pages > 0 and self.heap.size:
            if needs_regrading(store_of(self).order, &self.evictions, self.heap):
                regrade(self)
            node = self.heap.first()
            slots = &self.part(node).slots
            count = min(pages, <Py_ssize_t>slots.length)
            store_of(self).window_pool.give(slots.data, count)
            span_drop_front(slots, count)
            count_pages(self, node, -count)
            refile_dependants(self, node, first_held(self, node) - count, count)
            pages -= count

    cdef list slot_arrays(self):
        cdef NodeId node
        return [array_of(&self.part(node).slots) for node in range(self.tree.used)]

    cdef void refile(self, NodeId node) noexcept:
        rank(self, node)
        list_under(self, node, self.tree.at(node).parent if lacking(self, node, 0) == 0 else <NodeId>NO_NODE)
        if is_candidate(store_of(self).at(node)):
            note_dependant(self, node)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.part(upper).is_anchor = self.part(upper).is_matched = False
        self.part(upper).first_full_child = self.part(upper).listed_under = 0
        self.part(lower).last_use += self.tree.at(upper).length

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        cdef WindowPart* above = self.part(upper)
        cdef WindowPart* below = self.part(lower)
        if above.is_anchor or above.anchors != below.anchors or above.locks != below.locks:
            return False
        return above.slots.length == 0 or below.slots.length == <uint32_t>self.tree.at(lower).length

    cdef void merged(self, NodeId upper, NodeId lower) noexcept:
        self.heap.discard(upper)
        list_under(self, lower, NO_NODE)
        list_under(self, upper, NO_NODE)
        self.part(lower).last_use -= self.tree.at(upper).length

    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept:
        cdef Span* slots = &self.part(node).slots
        cdef Py_ssize_t count = min(pages, <Py_ssize_t>slots.length)
        self.drop_anchor(node)
        if count:
            store_of(self).window_pool.give_last(slots, count)
            count_pages(self, node, -count)
        self.heap.discard(node)
        list_under(self, node, NO_NODE)

    cdef void clearing(self) noexcept:
        self.held_pages = self.evictable_pages = 0

    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept:
        cdef TreeNode* record = self.tree.at(node)
        cdef Py_ssize_t start = self.start_before(record.depth - record.length + within)
        while first_held(self, node) > start:
            if self.part(node).slots.length < <uint32_t>self.tree.at(node).length:
                return False
            node = self.tree.at(node).parent
        return True

    cdef size_t bytes_used(self) noexcept:
        return 4 * self.held_pages

    cdef int check(self) except -1:
        cdef Py_ssize_t held = 0, evictable = 0, start
        cdef NodeId node = ROOT, covered
        cdef WindowPart* part
        cdef list anchors = [0] * self.tree.used
        for node in range(1, self.tree.used):
            if self.tree.at(node).serial and self.part(node).is_anchor:
                covered, start = node, self.start_before(self.tree.at(node).depth)
                while self.tree.at(covered).depth > start:
                    anchors[covered] += 1
                    covered = self.tree.at(covered).parent
                expect(self.tree.at(covered).depth == start, "a last window starts at a node's start", node)
        for node in range(1, self.tree.used):
            if self.tree.at(node).serial:
                part = self.part(node)
                held += part.slots.length
                evictable += 0 if part.locks else part.slots.length
                expect(part.listed_under == (self.tree.at(node).parent + 1) * (lacking(self, node, 0) == 0),
                       "a node lists its children that have all their window KV", node)
                expect(part.anchors == anchors[node], "a node counts the last windows that cover it", node)
                expect(part.locks == 0 or (part.locks > 0 and store_of(self).at(node).pins > 0),
                       "locked window KV has locked full KV", node)
                expect(self.heap.holds(node) == (part.slots.length > 0 and part.locks == 0),
                       "unlocked window KV is ranked for eviction", node)
        expect(held == self.held_pages and evictable == self.evictable_pages, "the window sizes are sums over nodes")
        return 0


cdef inline Py_ssize_t first_held(Window window, NodeId node) noexcept:
    """The depth from which the node has window KV."""
    return <Py_ssize_t>window.tree.at(node).depth - <Py_ssize_t>window.part(node).slots.length


cdef inline Py_ssize_t lacking(Window window, NodeId node, Py_ssize_t depth) noexcept:
    """The node's pages from `depth` on that have no window KV."""
    cdef TreeNode* record = window.tree.at(node)
    return max(0, first_held(window, node) - max(depth, <Py_ssize_t>record.depth - record.length))


cdef inline void count_pages(Window window, NodeId node, Py_ssize_t change) noexcept:
    window.held_pages += change
    if window.part(node).locks == 0:
        window.evictable_pages += change


cdef inline void rank(Window window, NodeId node) noexcept:
    cdef WindowPart* part = window.part(node)
    if part.locks or not part.slots.length:
        window.heap.discard(node)
    else:
        window.heap.put(node, grade(window, node), part.last_use)


cdef int64_t grade(Window window, NodeId node) noexcept:
    cdef NodeId end = node
    if not window.part(node).anchors:
        return INT64_MIN
    # A window is of use only if it is whole, so all its nodes share the fate of its end.
    for _ in range(NODES_IN_A_WINDOW if store_of(window).order.savings_drift else 0):
        if window.part(end).is_anchor or window.tree.only_child(end) == NO_NODE:
            break
        end = window.tree.only_child(end)
    return store_of(window).order.saving(end, False)


cdef void regrade(Window window) noexcept:
    cdef Py_ssize_t index
    for index in range(window.heap.size):
        window.heap.entries[index].major = grade(window, window.heap.entries[index].item)
    window.heap.reorder()


cdef void stamp(Window window, NodeId end, Py_ssize_t start, int new_anchors) noexcept:
    """Mark the pages from `start` to `end` as just used. The clock counts pages, so earlier ones are older."""
    cdef TreeNode* record = window.tree.at(end)
    window.clock += record.depth - start + 1
    cdef int64_t at_root = window.clock - record.depth
    while record.depth > start:
        window.part(end).last_use = at_root + max(start, <Py_ssize_t>record.depth - record.length)
        window.part(end).anchors += new_anchors
        rank(window, end)
        end = record.parent
        record = window.tree.at(end)


cdef inline void note_dependant(Window window, NodeId node) noexcept:
    """A leaf depends on its ancestors up to the start of its last window, or the first one that lacks a page."""
    cdef int32_t depth = window.tree.at(node).depth
    cdef Py_ssize_t start = window.start_before(depth)
    cdef WindowPart* part
    while first_held(window, node) > start and lacking(window, node, 0) == 0:
        node = window.tree.at(node).parent
        part = window.part(node)
        part.nearest_dependant = min(part.nearest_dependant or depth, depth)
        part.furthest_dependant = max(part.furthest_dependant, depth)


cdef inline void list_under(Window window, NodeId node, NodeId parent) noexcept:
    """Put the node in that parent's list of full children, or in none."""
    cdef WindowPart* part = window.part(node)
    if part.listed_under == parent + 1:
        return
    if part.listed_under:
        if part.previous_full != ROOT:
            window.part(part.previous_full).next_full = part.next_full
        else:
            window.part(part.listed_under - 1).first_full_child = part.next_full
        if part.next_full != ROOT:
            window.part(part.next_full).previous_full = part.previous_full
    part.listed_under = parent + 1
    if parent != NO_NODE:
        part.previous_full, part.next_full = ROOT, window.part(parent).first_full_child
        if part.next_full != ROOT:
            window.part(part.next_full).previous_full = node
        window.part(parent).first_full_child = node


cdef inline NodeId next_full_below(Window window, NodeId top, NodeId node, bint enter) noexcept:
    """Like `Tree.next_below`, through full children only."""
    if enter and window.part(node).first_full_child != ROOT:
        return window.part(node).first_full_child
    while node != top and window.part(node).next_full == ROOT:
        node = window.tree.at(node).parent
    return window.part(node).next_full if node != top else <NodeId>NO_NODE


cdef void refile_dependants(Window window, NodeId changed, Py_ssize_t first, Py_ssize_t count) noexcept:
    """`changed` has gained or lost `count` pages from depth `first`, so leaves may have become usable or unusable.

    A system prompt can have any number of children, so they are visited only if that may be so for one of them, and
    then only those that still have all their own window KV.
    """
    cdef TreeNode* record = window.tree.at(changed)
    cdef WindowPart* part = window.part(changed)
    cdef Py_ssize_t top = record.depth - record.length, reach = record.depth + window.pages
    cdef NodeId node = changed
    cdef bint in_reach
    if (
        part.furthest_dependant == 0
        or part.nearest_dependant - window.pages >= first + count
        or max(top, part.furthest_dependant - window.pages) < first
    ):
        store_of(window).refile(changed)
        return
    part.nearest_dependant = part.furthest_dependant = 0
    while node != NO_NODE:
        in_reach = window.tree.at(node).depth < reach
        if in_reach:
            store_of(window).refile(node)
        node = next_full_below(window, changed, node, in_reach)
