"""The order behind `adaptive`: of each class's oldest and newest leaf, the one that is worth least goes first.

Unless that is clearly less than the stalest leaf is worth, the stalest goes, so thin evidence gives plain LRU. In a
scan, pages that were used only once go before all that.
"""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from radixlib._core.kernels cimport digest_blocks, mix
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId, Tree, TreeNode
from radixlib.cache._store.store cimport CacheNode, Order, Outcome, Store, Tier, expect, store_of
from radixlib.cache.eviction._adaptive.hazards cimport ENDINGS, FIRST_USE_KINDS, KINDS, bin_of, ending_of, start_of
from radixlib.cache.eviction._adaptive.history cimport SAMPLE_SPAN, Finding, History, Kinds, kind_at
from radixlib.cache.eviction._adaptive.scan_detector cimport ScanDetector, add_new_pages, had_its_chance, is_scan


cdef enum:
    EXPECTED = 4096  # requests that can be between their match and their insert
    CLASSES = KINDS * ENDINGS
    LONGEST_WALK = 32  # nodes, along a path without forks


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
    int filed_under   # its class plus one, or 0
    uint32_t arrival  # see `ScanDetector`


# A request's kinds, kept from its match for the pages that it will insert.
cdef struct Expectation:
    uint64_t first_page
    Kinds kinds


# The oldest or the newest leaf of a class, with its worth, which changes only now and then.
cdef struct Contender:
    NodeId node
    float worth
    int64_t last_access
    int64_t valid_until


# The leaves of one kind and ending, which differ only in their age.
cdef struct LeafClass:
    Contender oldest
    Contender newest
    int number


cdef inline void nominate(Contender* contender, NodeId node) noexcept:
    if node != contender.node:
        contender.node, contender.valid_until = node, 0


cdef inline Contender* cheaper(Contender* one, Contender* other) noexcept:
    if other.worth < one.worth or (other.worth == one.worth and other.last_access < one.last_access):
        return other
    return one


@cython.final
cdef class AdaptiveOrder(Order):
    cdef History history
    cdef LeafClass classes[CLASSES]  # those that have leaves
    cdef int class_count
    cdef uint16_t places[CLASSES]    # in `classes`, plus one; 0 without leaves
    cdef Expectation expectations[EXPECTED]

    cdef int attach(self, Store store) except -1:
        Order.attach(self, store)
        self.offset = self.tree.claim(sizeof(AdaptivePart))
        self.history = History(store.page_size)
        self.savings_drift = True
        return 0

    cdef inline AdaptivePart* part(self, NodeId node) noexcept:
        return <AdaptivePart*>self.tree.claimed(node, self.offset)

    cdef void requested(
        self, NodeId end, Py_ssize_t cached, object namespace, const uint32_t* words, Py_ssize_t pages
    ) noexcept:
        cdef Py_ssize_t depth = self.tree.at(end).depth
        cdef int64_t clock = self.history.clock
        # Not every caller says when a turn ends, but one that runs has its prefix locked, if it has any.
        cdef int overlapping = 1 if end == ROOT else SAMPLE_SPAN if store_of(self).at(end).pins else 0
        cdef Finding finding = Finding(cached, store_of(self).device_pages, self.tree.node_count, overlapping)
        cdef uint64_t first_page
        cdef Kinds kinds
        cdef int kind
        try:
            kinds = self.history.record(namespace, words, pages, finding)
        except MemoryError:  # one request goes unobserved
            return
        if pages > depth:
            first_page = self.name_page(words + depth * self.tree.width, depth)
            self.expectations[first_page % EXPECTED] = Expectation(first_page, kinds)
        if self.history.clock == clock:  # a further sample
            return
        while end != ROOT:
            kind = self.history.kind_at(self.tree.at(end).depth, kinds.known)
            self.part(end).kinds = Kinds(0, kind, kind, 0, kinds.request, kinds.remembered, pages)
            self.part(end).used_at = self.history.clock
            end = self.tree.at(end).parent

    cdef void ended(self, NodeId end, Outcome outcome, Py_ssize_t answer_len) noexcept:
        cdef Kinds kinds = self.part(end).kinds
        cdef int ending = ending_of(outcome, answer_len)
        self.history.ended(kinds, ending)
        while end != ROOT and self.part(end).kinds.request == kinds.request:
            self.part(end).kinds.ending = ending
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
        cdef int number = kind_at(part.kinds, record.link.depth) * ENDINGS + part.kinds.ending
        if part.filed_under:
            if candidate and part.filed_under == number + 1 and part.oldest.key == record.last_access:
                return
            self.take_out(node, part.filed_under - 1)
        part.filed_under = number + 1 if candidate else 0
        if candidate:
            self.put_in(node, number, record.last_access)

    cdef void put_in(self, NodeId node, int number, int64_t last_access) noexcept:
        if not self.places[number]:
            self.classes[self.class_count] = LeafClass(Contender(ROOT, 0, 0, 0), Contender(ROOT, 0, 0, 0), number)
            self.class_count += 1
            self.places[number] = self.class_count
        cdef LeafClass* leaves = &self.classes[self.places[number] - 1]
        cdef size_t second = self.offset + sizeof(HeapLinks)
        nominate(&leaves.oldest, heap_add(self.tree, self.offset, leaves.oldest.node, node, last_access))
        nominate(&leaves.newest, heap_add(self.tree, second, leaves.newest.node, node, -last_access))

    cdef void take_out(self, NodeId node, int number) noexcept:
        cdef LeafClass* leaves = &self.classes[self.places[number] - 1]
        nominate(&leaves.oldest, heap_remove(self.tree, self.offset, leaves.oldest.node, node))
        nominate(&leaves.newest, heap_remove(self.tree, self.offset + sizeof(HeapLinks), leaves.newest.node, node))
        if leaves.oldest.node == ROOT:
            self.class_count -= 1
            leaves[0] = self.classes[self.class_count]
            self.places[leaves.number] = self.places[number]
            self.places[number] = 0

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        self.part(upper).filed_under = 0

    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept:
        cdef Py_ssize_t depth = self.tree.at(upper).depth
        cdef Kinds above = self.part(upper).kinds, below = self.part(lower).kinds
        cdef Py_ssize_t first = depth - self.tree.at(upper).length + 1
        if above.ending != below.ending:
            return False
        return kind_at(above, first) == kind_at(below, first) and kind_at(above, depth) == kind_at(below, depth)

    cdef NodeId victim(self) noexcept:
        cdef NodeId scanned
        if is_scan(&self.history.scans):
            scanned = self.oldest_used_once()
            if scanned != ROOT and had_its_chance(&self.history.scans, self.part(scanned).arrival):
                return scanned
        return self.least_worth()

    cdef NodeId oldest_used_once(self) noexcept:
        cdef NodeId node, oldest = ROOT
        cdef int i
        for i in range(self.class_count):
            node = self.classes[i].oldest.node
            if self.classes[i].number < FIRST_USE_KINDS * ENDINGS and (oldest == ROOT or self.is_older(node, oldest)):
                oldest = node
        return oldest

    cdef NodeId least_worth(self) noexcept:
        if not self.class_count:
            return NO_NODE
        cdef Contender* stalest = &self.classes[0].oldest
        cdef Contender* least = stalest
        cdef LeafClass* leaves
        cdef int i
        for i in range(self.class_count):
            leaves = &self.classes[i]
            if self.history.clock >= min(leaves.oldest.valid_until, leaves.newest.valid_until):
                self.appraise(leaves)
            if leaves.oldest.last_access < stalest.last_access:
                stalest = &leaves.oldest
            least = cheaper(cheaper(least, &leaves.oldest), &leaves.newest)
        return least.node if least.worth * self.history.margin() < stalest.worth else stalest.node

    cdef void appraise(self, LeafClass* leaves) noexcept:
        self.appraise_one(&leaves.oldest, leaves.number)
        if leaves.newest.node == leaves.oldest.node:
            leaves.newest = leaves.oldest
        else:
            self.appraise_one(&leaves.newest, leaves.number)

    cdef inline void appraise_one(self, Contender* leaf, int number) noexcept:
        cdef AdaptivePart* part = self.part(leaf.node)
        cdef int64_t age = self.history.clock - part.used_at
        if self.history.clock >= leaf.valid_until:
            leaf.worth = self.history.hazards.worth(number // ENDINGS, number % ENDINGS, age)
            leaf.last_access = part.oldest.key
            leaf.valid_until = min(self.history.next_refit, part.used_at + start_of(bin_of(age) + 1))

    cdef Py_ssize_t expendable(self, NodeId victim) noexcept:
        cdef TreeNode* record = self.tree.at(victim)
        cdef Py_ssize_t fresh = record.depth - self.part(victim).kinds.known_until
        return fresh if 0 < fresh < record.length else record.length

    cdef int64_t saving(self, NodeId end, bint may_be_superseded) noexcept:
        cdef AdaptivePart* part = self.part(end)
        cdef Py_ssize_t depth = self.tree.at(end).depth
        if may_be_superseded and self.is_superseded(end):
            return 0
        cdef int64_t age = self.history.clock - part.used_at
        cdef double worth = self.history.hazards.worth(kind_at(part.kinds, depth), part.kinds.ending, age)
        return 1 + <int64_t>(min(worth * self.pages_since_fork(end), 1e6) * 1e12)

    cdef bint is_superseded(self, NodeId node) noexcept:
        """Whether all that passes here goes on to a later place to resume from, within a prompt.

        One at the end of an answer does not count, since the next turn need not repeat the answer.
        """
        cdef Py_ssize_t asked = self.part(node).kinds.asked
        for _ in range(LONGEST_WALK):
            node = self.tree.only_child(node)
            if node == NO_NODE or self.tree.at(node).depth > asked:
                return False
            if store_of(self).ends_match(node, self.tree.at(node).length):
                return True
        return False

    cdef Py_ssize_t pages_since_fork(self, NodeId end) noexcept:
        """What is computed again without this place to resume from, since a fork is likely to be one."""
        cdef NodeId above = self.tree.at(end).parent
        for _ in range(LONGEST_WALK):
            if above == ROOT or self.tree.only_child(above) == NO_NODE:
                return self.tree.at(end).depth - self.tree.at(above).depth
            above = self.tree.at(above).parent
        return self.tree.at(end).depth

    cdef object gain(self):
        return self.history.rival.lead

    cdef void clearing(self) noexcept:
        self.class_count = 0
        memset(self.places, 0, sizeof(self.places))

    cdef bint holds(self, NodeId node) noexcept:
        return self.part(node).filed_under != 0

    cdef size_t bytes_used(self) noexcept:
        return sizeof(self.expectations) + self.history.bytes_used()

    cdef int check(self) except -1:
        cdef AdaptivePart* part
        cdef LeafClass* leaves
        cdef NodeId node
        for node in range(1, self.tree.used):
            part = self.part(node)
            if self.tree.at(node).serial and part.filed_under:
                expect(self.places[part.filed_under - 1], "a leaf's class is listed", node)
                leaves = &self.classes[self.places[part.filed_under - 1] - 1]
                expect(not self.is_older(node, leaves.oldest.node), "a class knows its oldest leaf", node)
                expect(not self.is_older(leaves.newest.node, node), "a class knows its newest leaf", node)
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
