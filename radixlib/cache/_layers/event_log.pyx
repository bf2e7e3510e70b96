"""The cache as a source of KV events.

A page's hash is its namespace's seed plus one term for each page of its prefix. A sum can be undone, so a node keeps
only its last page's hash: the others follow from either end, and no hook allocates for them or walks up the tree.
"""

import marshal

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t, uint64_t

from radixlib._core.event_types cimport CPU, GPU, AllBlocksCleared, BlockStored, new_removed, new_stored
from radixlib._core.kernels cimport digest_blocks, mix
from radixlib._core.memory cimport count_allocation
from radixlib._core.tree cimport NO_NODE, ROOT, NodeId, TreeNode
from radixlib.cache._store.store cimport DEVICE, HOST, Store, Tier, expect, store_of


cdef enum:
    EVENT_WORDS = 64          # an event's size besides its hashes and tokens
    SPARE_BACKLOG = 4194304   # words, beyond twice what announcing the whole device would take

cdef struct Announced:
    uint64_t last_hash
    uint32_t tiers  # a bit for each that has the node


@cython.final
cdef class EventLog(Layer):
    def __cinit__(self):
        self.events = []

    cdef int attach(self, Store store) except -1:
        Layer.attach(self, store)
        self.offset = self.tree.claim(sizeof(Announced))
        return 0

    cdef list take(self):
        cdef list taken = snapshot(self) if self.stale else self.events
        self.events, self.backlog, self.stale = [], 0, False
        return taken

    cdef void arrived(self, NodeId node, Tier tier) noexcept:
        if store_of(self).at(node).invalid:
            return
        announced(self, node).tiers |= 1 << tier
        if not self.stale:
            try:
                record(self, stored_event(self, node, tier), self.tree.at(node).length * (self.tree.width + 2))
            except MemoryError:
                give_up(self)

    cdef void departing(self, NodeId node, Py_ssize_t pages, Tier tier) noexcept:
        if store_of(self).at(node).invalid:
            return
        if pages == self.tree.at(node).length:
            announced(self, node).tiers &= ~(1 << tier)
        if not self.stale:
            try:
                record(self, removed_event(self, node, pages, tier), 2 * pages)
            except MemoryError:
                give_up(self)

    cdef void invalidating(self, NodeId node) noexcept:
        """Its pages are announced as gone now, and never again: by the time they go, others may have their hashes."""
        if announced(self, node).tiers & 1 << DEVICE:
            self.departing(node, self.tree.at(node).length, DEVICE)
        if announced(self, node).tiers & 1 << HOST:
            self.departing(node, self.tree.at(node).length, HOST)

    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept:
        cdef Py_ssize_t length = self.tree.at(node).length
        if pages < length:
            announced(self, node).last_hash -= sum_of_terms(self, node, length - pages, length)

    cdef void split(self, NodeId upper, NodeId lower) noexcept:
        cdef TreeNode* head = self.tree.at(upper)
        cdef Py_ssize_t tail = self.tree.at(lower).length
        if head.parent != ROOT and head.length < tail:
            announced(self, upper).last_hash = announced(self, head.parent).last_hash
            announced(self, upper).last_hash += sum_of_terms(self, upper, 0, head.length)
        else:
            announced(self, upper).last_hash -= sum_of_terms(self, lower, 0, tail)

    cdef void clearing(self) noexcept:
        if not self.stale:
            try:
                record(self, AllBlocksCleared(), 0)
            except MemoryError:
                give_up(self)

    cdef size_t bytes_used(self) noexcept:
        return 4 * self.backlog

    cdef int check(self) except -1:
        cdef NodeId node = self.tree.next_below(ROOT, ROOT, True)
        cdef uint64_t last_hash
        while node != NO_NODE:
            if store_of(self).at(node).invalid:
                expect(announced(self, node).tiers == 0, "what is invalid has been announced as gone", node)
                node = self.tree.next_below(ROOT, node, False)
                continue
            on_device = announced(self, node).tiers & 1 << DEVICE != 0
            expect(on_device != store_of(self).on_host_only(node), "what is on the device has been announced", node)
            last_hash = hash_before(self, node) + sum_of_terms(self, node, 0, self.tree.at(node).length)
            expect(self.stale or announced(self, node).last_hash == last_hash, "a hash follows from its prefix", node)
            node = self.tree.next_below(ROOT, node, True)
        return 0


cdef inline Announced* announced(EventLog log, NodeId node) noexcept:
    return <Announced*>log.tree.claimed(node, log.offset)


cdef int record(EventLog log, object event, Py_ssize_t words) except -1:
    count_allocation()
    log.events.append(event)
    log.backlog += EVENT_WORDS + words
    cdef Py_ssize_t whole = store_of(log).device_pages * (log.tree.width + 2) + log.tree.node_count * EVENT_WORDS
    if log.backlog > SPARE_BACKLOG + 2 * whole:  # nobody is taking them
        give_up(log)
    return 0


cdef void give_up(EventLog log) noexcept:
    log.events.clear()
    log.backlog, log.stale = 0, True


cdef list snapshot(EventLog log):
    cdef list events = [AllBlocksCleared()]
    cdef NodeId node = log.tree.next_below(ROOT, ROOT, True)
    while node != NO_NODE:
        if announced(log, node).tiers & 1 << DEVICE:
            events.append(stored_event(log, node, DEVICE))
        if announced(log, node).tiers & 1 << HOST:
            events.append(stored_event(log, node, HOST))
        node = log.tree.next_below(ROOT, node, True)
    return events


cdef BlockStored stored_event(EventLog log, NodeId node, Tier tier):
    """Also sets the node's hash from its parent's."""
    cdef Py_ssize_t pages = log.tree.at(node).length, page
    cdef bytes hashes = PyBytes_FromStringAndSize(NULL, 8 * pages)
    cdef uint64_t before = hash_before(log, node), running = before
    for page in range(pages):
        running += term(log, node, page)
        (<uint64_t*>PyBytes_AS_STRING(hashes))[page] = running
    announced(log, node).last_hash = running
    tokens = PyBytes_FromStringAndSize(<char*>log.tree.at(node).key.data, 4 * pages * log.tree.width)
    cdef BlockStored event = new_stored(hashes, tokens, log.tree.width, GPU if tier == DEVICE else CPU)
    event.parent, event.has_parent = before, log.tree.at(node).parent != ROOT
    event.namespace = log.tree.namespace_of(node)
    return event


cdef object removed_event(EventLog log, NodeId node, Py_ssize_t pages, Tier tier):
    """The last page comes first, so that no page goes before its child."""
    cdef bytes hashes = PyBytes_FromStringAndSize(NULL, 8 * pages)
    cdef uint64_t running = announced(log, node).last_hash
    cdef Py_ssize_t i
    for i in range(pages):
        (<uint64_t*>PyBytes_AS_STRING(hashes))[i] = running
        running -= term(log, node, log.tree.at(node).length - 1 - i)
    return new_removed(hashes, GPU if tier == DEVICE else CPU)


cdef uint64_t hash_before(EventLog log, NodeId node) except? 0:
    cdef uint64_t seed = 0
    cdef bytes name
    if log.tree.at(node).parent != ROOT:
        return announced(log, log.tree.at(node).parent).last_hash
    if log.tree.at(node).space != NULL:
        name = marshal.dumps(log.tree.namespace_of(node), 2)  # later versions depend on the identity of the parts
        digest_blocks(PyBytes_AS_STRING(name), len(name), 1, &seed)
    return seed


cdef inline uint64_t term(EventLog log, NodeId node, Py_ssize_t page) noexcept:
    cdef TreeNode* record = log.tree.at(node)
    cdef uint64_t content = record.key.data[page * log.tree.width]
    cdef uint64_t depth = record.depth - record.length + page + 1
    if log.tree.width > 1:
        digest_blocks(record.key.data + page * log.tree.width, 4 * log.tree.width, 1, &content)
    return mix(content + mix(depth))


cdef uint64_t sum_of_terms(EventLog log, NodeId node, Py_ssize_t first, Py_ssize_t end) noexcept:
    cdef uint64_t total = 0
    cdef Py_ssize_t page
    for page in range(first, end):
        total += term(log, node, page)
    return total
