cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint32_t, uint64_t

from radixlib._core.heap cimport Heap
from radixlib._core.spans cimport Span


ctypedef int32_t NodeId

cdef enum:
    NO_NODE = -1
    ROOT = 0
    MAX_LANES = 8


# The start of every node's record. What the tree's owner claims follows it. Lengths are in symbols.
cdef struct TreeNode:
    Span key             # the edge's symbols, `Tree.width` words each; read it only, as its block may be shared
    uint64_t serial      # names this node's end, and is never reused; 0 in a free record
    PyObject* space      # the namespace's entry in `Tree.spaces`, or NULL for the namespace None
    NodeId parent
    NodeId first_child
    NodeId next_sibling  # also links the free records
    NodeId previous_sibling
    NodeId heir          # the child whose key follows this one in the same block, or ROOT
    int32_t length
    int32_t depth        # from the root to this node's end
    uint32_t edge_hash   # of the parent, the namespace and the first symbol


# Where a descent stopped: `within` symbols into `node`, and `depth` from the root. Only the root has `within` 0.
cdef struct Position:
    NodeId node
    int32_t within
    int32_t depth


# A span in every record with `width` words for each of the node's *last* symbols: all of them, some, or none.
# The tree splits, merges, trims and frees lanes along with the key.
cdef struct Lane:
    size_t offset
    size_t width


cdef struct Edge:
    uint32_t hash
    NodeId child  # 0 in an empty bucket: the root is nobody's child


cdef struct EdgeTable:
    Edge* buckets
    size_t mask


# Every method that can fail does so before it changes anything. Pointers to records last until a node is added.
@cython.final
cdef class Tree:
    cdef size_t width           # words in a symbol
    cdef char* records
    cdef size_t record_size
    cdef Py_ssize_t capacity    # records allocated
    cdef Py_ssize_t used        # every node's id is below this
    cdef Py_ssize_t node_count  # the root not counted
    cdef NodeId first_free
    cdef uint64_t last_serial
    cdef Lane lanes[MAX_LANES]
    cdef int lane_count
    cdef EdgeTable edges        # one open-addressed table holds the children of all nodes
    cdef EdgeTable outgrown     # the table before it, while its edges move over; else without buckets
    cdef size_t moved           # the edges whose home in `outgrown` is below this have moved
    cdef dict spaces            # the namespaces that have nodes
    cdef list heaps

    # Layout, before the first node is added. `claim` gives the offset of `size` more bytes in every record; they
    # are zero in a new leaf, and a split copies them.
    cdef Py_ssize_t claim(self, size_t size) except -1
    cdef int add_lane(self, size_t offset, size_t width) except -1
    # A heap that always has room for every node. Its owner takes a node out before the tree forgets that node.
    cdef Heap new_heap(self)

    # `namespace` comes from `check_namespace`, and counts only at the root: other nodes pass on their own.
    cdef Position descend(self, NodeId start, object namespace, const uint32_t* words, Py_ssize_t symbols) noexcept
    # The same for 64-bit ids, one to a word. Those that match need no range check. `scratch` has room for a symbol.
    cdef Position descend_wide(self, NodeId start, object namespace, const uint64_t* ids, Py_ssize_t symbols,
                               uint32_t* scratch) noexcept
    # The key gets room for `spare` more symbols, for a leaf that is likely to absorb more. With `wide`, it is taken
    # from those ids and not from `words`; one that does not fit a word is an OverflowError.
    cdef NodeId add_leaf(self, NodeId parent, object namespace, const uint32_t* words, Py_ssize_t symbols,
                         Py_ssize_t spare=*, const uint64_t* wide=*) except -1
    # Appends to a leaf, which keeps its serial. For trees without lanes.
    cdef int extend(self, NodeId leaf, const uint32_t* words, Py_ssize_t symbols) except -1
    # The first `head` symbols become a new parent, which is returned. The node keeps its id, serial and children.
    cdef NodeId split(self, NodeId node, Py_ssize_t head) except -1
    # The reverse: an only child takes over its parent's symbols and place, and the parent's record is freed. In each
    # lane, either the parent must be empty or the child full.
    cdef int absorb_parent(self, NodeId node) except -1
    # Drops the last `symbols` of a leaf, which gets a new serial; all of them, and the leaf is unlinked and freed.
    cdef void trim(self, NodeId leaf, Py_ssize_t symbols) noexcept
    # No descent finds the node from now on, so a sibling may take its key. It stays its parent's child.
    cdef void hide(self, NodeId node) noexcept
    # Forgets every node, and empties the heaps. The root gets a new serial, and its claimed bytes are zeroed.
    cdef void clear(self) noexcept

    # Starts to fetch the memory that trimming this leaf will touch. It is cold, and the waits then overlap.
    cdef void warm(self, NodeId leaf) noexcept
    cdef object namespace_of(self, NodeId node)
    # The node after `node` in a parents-first walk below `top`, or NO_NODE. `enter` False skips `node`'s children.
    cdef NodeId next_below(self, NodeId top, NodeId node, bint enter) noexcept
    cdef size_t bytes_used(self) noexcept
    cdef int check(self) except -1

    cdef inline TreeNode* at(self, NodeId node) noexcept:
        return <TreeNode*>(self.records + node * self.record_size)

    cdef inline void* claimed(self, NodeId node, size_t offset) noexcept:
        return self.records + node * self.record_size + offset

    cdef inline bint is_only_child(self, NodeId node) noexcept:
        return self.at(node).previous_sibling == NO_NODE and self.at(node).next_sibling == NO_NODE

    cdef inline NodeId only_child(self, NodeId node) noexcept:
        cdef NodeId child = self.at(node).first_child
        return child if child != NO_NODE and self.is_only_child(child) else <NodeId>NO_NODE
