"""The order behind `adaptive`: of each kind's oldest and newest leaf, the one that is worth least goes first.

Unless that is clearly less than the stalest leaf is worth, the stalest goes, so thin evidence gives plain LRU. In a
scan, pages that were used only once go before all that.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from radixlib._core.kernels cimport digest_blocks, mix
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId, Tree, TreeNode
from radixlib.cache._store.store cimport CacheNode, Order, Store, Tier, expect, store_of
from radixlib.cache.eviction._adaptive.hazards cimport FIRST_USE_KINDS, KINDS
from radixlib.cache.eviction._adaptive.history cimport History, Kinds
from radixlib.cache.eviction._adaptive.scan_detector cimport ScanDetector, add_new_pages, had_its_chance, is_scan


cdef enum:
    EXPECTED = 4096      # requests that can be between their match and their insert
    HISTORY_FACTOR = 16  # the history covers this many times the most that the cache has held


# Pairing heaps whose links live in the nodes' records, so that any number of them cost no memory of their own and
# nothing can fail. A heap is named by its smallest node; ROOT, which is never in one, stands for none.
cdef struct HeapLinks:
    int64_t key
    NodeId child
    NodeId next
    NodeId previous  # a sibling, or the parent of a first child


cdef struct AdaptivePart:
    HeapLinks oldest
    HeapLinks newest
    int64_t used_at   # in requests
    Kinds kinds
    int filed_under   # the kind plus one, or 0
    uint32_t arrival  # see `ScanDetector`


# A request's kinds, kept from its match for the pages that it will insert.
cdef struct Expectation:
    uint64_t first_page
    Kinds kinds


cdef inline double margin_after(int64_t requests) noexcept:
    """How many times less a leaf must be worth to go before the stalest. It narrows as evidence comes in."""
    cdef double doubt = 700.0 / (requests + 1)
    return min(3.0, 1.6 + doubt * doubt)


cdef inline int kind_at(Kinds kinds, Py_ssize_t depth) noexcept:
    return kinds.known if depth <= kinds.known_until else kinds.fresh


@cython.final
cdef class AdaptiveOrder(Order):
    cdef History history
    cdef NodeId oldest[KINDS]
    cdef NodeId newest[KINDS]
    cdef Expectation expectations[EXPECTED]
    cdef Py_ssize_t most_nodes

    cdef int attach(self, Store store) except -1:
        Order.attach(self, store)
        self.offset = self.tree.claim(sizeof(AdaptivePart))
        self.history = History(store.page_size)
        return 0

    cdef inline AdaptivePart* part(self, NodeId node) noexcept:
        return <AdaptivePart*>self.tree.claimed(node, self.offset)

    cdef void requested(self, NodeId end, object namespace, const uint32_t* words, Py_ssize_t pages) noexcept:
        cdef Py_ssize_t depth = self.tree.at(end).depth
        cdef ScanDetector* scans = &self.history.scans
        cdef uint64_t first_page
        cdef Kinds kinds
        cdef int kind
        scans.capacity = max(scans.capacity, store_of(self).device_pages, pages)
        self.most_nodes = max(self.most_nodes, self.tree.node_count, 64)
        self.history.forget_beyond(HISTORY_FACTOR * scans.capacity, HISTORY_FACTOR * self.most_nodes)
        try:
            kinds = self.history.record(namespace, words, pages, depth)
        except MemoryError:  # one request goes unobserved
            return
        if pages > depth:
            first_page = self.name_page(words + depth * self.tree.width, depth)
            self.expectations[first_page % EXPECTED] = Expectation(first_page, kinds)
        while end != ROOT:
            kind = self.history.kind_at(self.tree.at(end).depth, kinds.known)
            self.part(end).kinds, self.part(end).used_at = Kinds(0, kind, kind), self.history.clock
            end = self.tree.at(end).parent

    cdef void arrived(self, NodeId node, Tier tier) noexcept:
        cdef CacheNode* record = <CacheNode*>self.tree.at(node)
        cdef ScanDetector* scans = &self.history.scans
        # One that is back from the host keeps its kinds.
        if record.departures == 0 and not self.meet_expectation(node):
            if record.link.parent != ROOT:  # a later chunk, or decoded tokens
                self.part(node).kinds = self.part(record.link.parent).kinds
            else:  # inserted without a match, as a bulk load is
                scans.capacity = max(scans.capacity, store_of(self).device_pages)
                add_new_pages(scans, record.link.length)
        self.part(node).used_at, self.part(node).arrival = self.history.clock, scans.new_pages

    cdef void used(self, NodeId node, bint credited) noexcept:
        if credited and self.part(node).used_at != self.history.clock:  # pages that an insert computed again
            self.meet_expectation(node)
        self.part(node).used_at = self.history.clock

    cdef bint meet_expectation(self, NodeId node) noexcept:
        cdef TreeNode* record = self.tree.at(node)
        cdef uint64_t first_page = self.name_page(record.key.data, record.depth - record.length)
        cdef Expectation* expected = &self.expectations[first_page % EXPECTED]
        if expected.first_page == first_page:
            self.part(node).kinds = expected.kinds
        return expected.first_page == first_page

    cdef void file(self, NodeId node, bint candidate) noexcept:
        cdef AdaptivePart* part = self.part(node)
        cdef CacheNode* record = <CacheNode*>self.tree.at(node)
        cdef int kind = kind_at(part.kinds, record.link.depth)
        cdef int old = part.filed_under - 1
        if old >= 0:
            if candidate and old == kind and part.oldest.key == record.last_access:
                return
            self.oldest[old] = heap_remove(self.tree, self.offset, self.oldest[old], node)
            self.newest[old] = heap_remove(self.tree, self.offset + sizeof(HeapLinks), self.newest[old], node)
        part.filed_under = kind + 1 if candidate else 0
        if candidate:
            self.oldest[kind] = heap_add(self.tree, self.offset, self.oldest[kind], node, record.last_access)
            self.newest[kind] = heap_add(self.tree, self.offset + sizeof(HeapLinks), self.newest[kind], node,
                                         -record.last_access)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.part(upper).filed_under = 0

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        cdef Py_ssize_t depth = self.tree.at(upper).depth
        cdef Kinds above = self.part(upper).kinds, below = self.part(lower).kinds
        cdef Py_ssize_t first = depth - self.tree.at(upper).length + 1
        return kind_at(above, first) == kind_at(below, first) and kind_at(above, depth) == kind_at(below, depth)

    cdef NodeId victim(self) noexcept:
        cdef NodeId scanned
        if is_scan(&self.history.scans):
            scanned = self.oldest_used_once()
            if scanned != ROOT and had_its_chance(&self.history.scans, self.part(scanned).arrival):
                return scanned
        return self.least_worth()

    cdef NodeId oldest_used_once(self) noexcept:
        cdef NodeId oldest = ROOT
        cdef int kind
        for kind in range(FIRST_USE_KINDS):
            if self.oldest[kind] != ROOT and (oldest == ROOT or self.is_older(self.oldest[kind], oldest)):
                oldest = self.oldest[kind]
        return oldest

    cdef NodeId least_worth(self) noexcept:
        cdef NodeId node, best = NO_NODE, stalest = NO_NODE
        cdef float worth, least = 0, worth_of_stalest = 0
        cdef int kind, newest
        for kind in range(KINDS):
            if self.oldest[kind] == ROOT:
                continue
            for newest in range(2):
                node = self.newest[kind] if newest else self.oldest[kind]
                worth = self.history.hazards.worth(kind, self.history.clock - self.part(node).used_at)
                if not newest and (stalest == NO_NODE or self.is_older(node, stalest)):
                    stalest, worth_of_stalest = node, worth
                if best == NO_NODE or worth < least or (worth == least and self.is_older(node, best)):
                    best, least = node, worth
        return best if least * margin_after(self.history.clock) < worth_of_stalest else stalest

    cdef Py_ssize_t expendable(self, NodeId victim) noexcept:
        cdef TreeNode* record = self.tree.at(victim)
        cdef Py_ssize_t fresh = record.depth - self.part(victim).kinds.known_until
        return fresh if 0 < fresh < record.length else record.length

    cdef void clearing(self) noexcept:
        memset(self.oldest, 0, sizeof(self.oldest))
        memset(self.newest, 0, sizeof(self.newest))

    cdef bint holds(self, NodeId node) noexcept:
        return self.part(node).filed_under != 0

    cdef size_t bytes_used(self) noexcept:
        return sizeof(self.expectations) + self.history.bytes_used()

    cdef int check(self) except -1:
        cdef AdaptivePart* part
        cdef NodeId node
        for node in range(1, self.tree.used):
            part = self.part(node)
            if self.tree.at(node).serial and part.filed_under:
                expect(not self.is_older(node, self.oldest[part.filed_under - 1]), "a kind knows its oldest leaf", node)
                expect(not self.is_older(self.newest[part.filed_under - 1], node), "a kind knows its newest leaf", node)
        return self.history.tree.check()

    cdef inline bint is_older(self, NodeId node, NodeId other) noexcept:
        return self.part(node).oldest.key < self.part(other).oldest.key

    cdef uint64_t name_page(self, const uint32_t* page, Py_ssize_t depth) noexcept:
        cdef uint64_t digest
        digest_blocks(page, 4 * self.tree.width, 1, &digest)
        return mix(digest + depth)


# Pairing heaps. `offset` is that of the links in each record; adding and removing return the new top.


cdef inline HeapLinks* links(Tree tree, size_t offset, NodeId node) noexcept:
    return <HeapLinks*>tree.claimed(node, offset)


cdef NodeId meld(Tree tree, size_t offset, NodeId top, NodeId other) noexcept:
    if top == ROOT or other == ROOT:
        return top if other == ROOT else other
    if links(tree, offset, other).key < links(tree, offset, top).key:
        top, other = other, top
    cdef HeapLinks* above = links(tree, offset, top)
    cdef HeapLinks* below = links(tree, offset, other)
    below.previous, below.next = top, above.child
    if above.child != ROOT:
        links(tree, offset, above.child).previous = other
    above.child = other
    return top


cdef NodeId meld_siblings(Tree tree, size_t offset, NodeId first) noexcept:
    """In pairs from the left, then the pairs from the right."""
    cdef NodeId second, rest, pair, pairs = ROOT, top = ROOT
    while first != ROOT:
        second = links(tree, offset, first).next
        rest = links(tree, offset, second).next if second != ROOT else <NodeId>ROOT
        pair = meld(tree, offset, first, second)
        links(tree, offset, pair).next = pairs
        pairs, first = pair, rest
    while pairs != ROOT:
        pair, pairs = pairs, links(tree, offset, pairs).next
        top = meld(tree, offset, top, pair)
    return top


cdef NodeId heap_add(Tree tree, size_t offset, NodeId top, NodeId node, int64_t key) noexcept:
    links(tree, offset, node)[0] = HeapLinks(key, ROOT, ROOT, ROOT)
    return meld(tree, offset, top, node)


cdef NodeId heap_remove(Tree tree, size_t offset, NodeId top, NodeId node) noexcept:
    cdef HeapLinks* leaving = links(tree, offset, node)
    cdef NodeId orphans = meld_siblings(tree, offset, leaving.child)
    if node == top:
        return orphans
    cdef HeapLinks* before = links(tree, offset, leaving.previous)
    if before.child == node:
        before.child = leaving.next
    else:
        before.next = leaving.next
    if leaving.next != ROOT:
        links(tree, offset, leaving.next).previous = leaving.previous
    return meld(tree, offset, top, orphans)
