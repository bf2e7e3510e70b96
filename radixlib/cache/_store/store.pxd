cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t

from radixlib._core.heap cimport Heap
from radixlib._core.mutex cimport Mutex
from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId, Position, Tree, TreeNode
from radixlib.cache._store.slot_pool cimport SlotPool


cdef enum Tier:
    DEVICE = 0
    HOST = 1


cdef enum Outcome:
    UNKNOWN_OUTCOME = 0
    TOOL_CALL = 1
    END_OF_TURN = 2
    END_OF_CONVERSATION = 3


# A tree symbol is one page, so every length and depth in the compiled cache is in pages.
cdef struct CacheNode:
    TreeNode link
    Span slots               # on the device, perhaps packed; empty in a node on the host only, and in all below it
    int64_t hit_count
    int64_t last_access
    int64_t created
    int64_t priority
    int64_t locked_since     # the number of the lock that took `own_locks` from 0 to 1
    int32_t own_locks        # those taken on this very node through `inc_lock_ref`
    int32_t pins             # its own locks, leases and transfers, plus one for each pinned child
    int32_t device_children
    uint32_t departures      # times it has left the device, which voids handles on its device pages
    bint invalid             # no match finds it, and it goes once it is unpinned; so is all below it


# Data and logic that ride on the nodes. Hooks cannot fail, and run before the change they announce unless noted.
cdef class Layer:
    cdef PyObject* owner  # the Store; borrowed, so that a cache is freed without the cycle collector
    cdef Tree tree
    cdef size_t offset    # of its part in each record

    cdef int attach(self, Store store) except -1
    # After anything that may change the node's place in an eviction order.
    cdef void refile(self, NodeId node) noexcept
    # After a split; the upper record is a copy of the lower.
    cdef void split(self, NodeId upper, NodeId lower) noexcept
    cdef bint can_merge(self, NodeId upper, NodeId lower) noexcept
    # After `lower` has absorbed its parent `upper`, whose freed record can still be read.
    cdef void merged(self, NodeId upper, NodeId lower) noexcept
    # After the whole node has gained a copy in `tier`. Parents are announced before children.
    cdef void arrived(self, NodeId node, Tier tier) noexcept
    # The node's last `pages` lose their copy in `tier`.
    cdef void departing(self, NodeId node, Py_ssize_t pages, Tier tier) noexcept
    # The node's last `pages`, perhaps all, leave the tree.
    cdef void trimming(self, NodeId node, Py_ssize_t pages) noexcept
    # The node is about to become invalid. Children are announced before parents.
    cdef void invalidating(self, NodeId node) noexcept
    cdef void clearing(self) noexcept
    # Whether a match may end `within` pages into the node.
    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept
    cdef size_t bytes_used(self) noexcept
    cdef int check(self) except -1


# Decides which leaf leaves the device next. Of a layer's hooks it gets `arrived` and `departing` for the device only,
# and none of `refile`, `invalidating` and `ends_match`.
cdef class Order(Layer):
    cdef bint runs_user_code
    cdef bint ignores_tokens  # `requested` does not read `words`, so 64-bit input need not be narrowed for it
    cdef bint savings_drift   # what `saving` returns changes with time, and not only when a node is refiled

    # Like `refile`. A candidate is an unpinned device leaf.
    cdef void file(self, NodeId node, bint candidate) noexcept
    # After a match or insert has refreshed the node.
    cdef void used(self, NodeId node, bint credited) noexcept
    # Once a request, with all its `pages`, before its match refreshes the path to `end`.
    # Of those, `cached` have full KV, which may be more than it can resume from.
    cdef void requested(
        self, NodeId end, Py_ssize_t cached, object namespace, const uint32_t* words, Py_ssize_t pages
    ) noexcept
    # Once a turn, when it ends. Its cached path ends at `end`, which may be the root and is refiled afterwards.
    # `answer_len` is in tokens, as the caller counts them, or -1 if unknown.
    cdef void ended(self, NodeId end, Outcome outcome, Py_ssize_t answer_len) noexcept
    # Runs users' callbacks. Called before a call that may evict has changed anything.
    cdef int consult(self) except -1
    # At the start of each eviction.
    cdef int begin(self) except -1
    cdef NodeId victim(self) noexcept
    # How many of the victim's last pages may go before the order is asked again.
    cdef Py_ssize_t expendable(self, NodeId victim) noexcept
    # Ranks host copies ahead of their recency; the lowest goes first.
    cdef int64_t grade(self, NodeId node) noexcept
    # The same for the state, or the last window, at the node's end. A window's own layer knows when it is superseded.
    cdef int64_t saving(self, NodeId end, bint may_be_superseded) noexcept
    # The pages that were hit beyond what LRU would have had, or None if the order does not know.
    cdef object gain(self)
    cdef bint holds(self, NodeId node) noexcept


# The tree with the device's books: what is cached, pinned and evictable.
@cython.final
cdef class Store:
    cdef Mutex mutex
    cdef Tree tree
    cdef Py_ssize_t page_size
    cdef Order order
    cdef list layers
    cdef bint layered           # false in a plain cache, which then skips every layer's hook
    cdef Heap unmatchable       # candidates at whose end no match can stop; they go first under every policy
    cdef int64_t clock
    cdef Py_ssize_t device_pages
    cdef Py_ssize_t evictable_pages
    cdef Py_ssize_t idle_host_pages  # on the host only, and not pinned
    cdef int64_t evicted_pages
    cdef Span trail             # see `trace`
    # Both None until the first invalidation
    cdef Heap hidden            # the invalid nodes that were cut off from their parents
    cdef Heap garbage           # the invalid nodes that have neither pins nor children

    # Where freed slots go. A manager's pools keep them; otherwise they wait for the next EvictResult.
    cdef bint managed
    cdef SlotPool pool
    cdef SlotPool window_pool
    cdef SlotPool state_pool
    cdef uint32_t* outlet       # while set, device slots go straight here instead

    cdef int add_layer(self, Layer layer) except -1
    cdef void refile(self, NodeId node) noexcept
    cdef bint ends_match(self, NodeId node, Py_ssize_t within) noexcept
    cdef NodeId victim(self) noexcept

    # Splits, if need be, so that a node ends there.
    cdef NodeId cut(self, Position position) except -1
    cdef NodeId cut_above(self, NodeId below, Py_ssize_t depth) except -1
    # Joins the node with its parent if nothing tells them apart but their age.
    cdef bint merge(self, NodeId node) noexcept
    # Lists in `trail`, root first, the nodes from `depth` down to `node`.
    cdef int trace(self, NodeId node, Py_ssize_t depth) except -1
    # Copies the device slots from `depth` down to `end`.
    cdef void gather(self, Position end, Py_ssize_t depth, uint32_t* slots) noexcept

    cdef void touch(self, NodeId node, bint credit) noexcept
    # These return how many device pages stopped, or started, being evictable.
    cdef Py_ssize_t pin(self, NodeId node) noexcept
    cdef Py_ssize_t unpin(self, NodeId node) noexcept

    # Books a node whose `slots` were just filled. A new leaf comes here as well.
    cdef void arrive(self, NodeId node, bint from_host) noexcept
    # A whole unpinned device leaf stays on the host only.
    cdef void demote(self, NodeId node) noexcept
    # The last `pages` of an unpinned, childless node leave the tree.
    cdef void drop(self, NodeId node, Py_ssize_t pages) noexcept
    # Drops every invalid node that is not pinned, and returns the device pages. The pool must have room for them.
    cdef Py_ssize_t sweep(self) noexcept
    cdef void clear(self) noexcept
    # The device slots of every node, as arrays.
    cdef list slot_arrays(self)
    cdef int check(self) except -1

    cdef inline CacheNode* at(self, NodeId node) noexcept:
        return <CacheNode*>self.tree.at(node)

    cdef inline Position end_of(self, NodeId node) noexcept:
        return Position(node, self.tree.at(node).length, self.tree.at(node).depth)

    cdef inline bint on_host_only(self, NodeId node) noexcept:
        return self.at(node).slots.length == 0 and self.tree.at(node).length != 0

    cdef inline bint has_invalid_nodes(self) noexcept:
        return self.hidden is not None and self.hidden.size != 0

    cdef inline int64_t tick(self) noexcept:
        self.clock += 1
        return self.clock


cdef inline Store store_of(Layer layer):
    return <Store>layer.owner


cdef inline bint needs_regrading(Order order, Py_ssize_t* evictions, Heap heap) noexcept:
    """Counts one more eviction from a heap of savings. They are renewed each time that an eighth of it has gone."""
    evictions[0] += 1
    if not order.savings_drift or 8 * evictions[0] < heap.size:
        return False
    evictions[0] = 0
    return True


cdef inline bint is_candidate(const CacheNode* record) noexcept:
    return record.pins == 0 and record.device_children == 0 and record.slots.length != 0


cdef int expect(bint holds, str what, NodeId node=*) except -1
