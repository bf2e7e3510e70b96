from libc.stdint cimport int64_t

from radixlib._core.tree cimport NodeId, Tree


# Pairing heaps whose links live in the nodes' records, so that any number of them cost no memory of their own and
# nothing can fail. A heap is named by its smallest node; ROOT, which is never in one, stands for none.
cdef struct HeapLinks:
    int64_t key
    NodeId child
    NodeId next
    NodeId previous  # a sibling, or the parent of a first child


# Both return the new top. `offset` is that of the links in each record.
cdef NodeId heap_add(Tree tree, size_t offset, NodeId top, NodeId node, int64_t key) noexcept
cdef NodeId heap_remove(Tree tree, size_t offset, NodeId top, NodeId node) noexcept
