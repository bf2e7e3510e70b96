"""Intrusive pairing heaps."""

from radixlib._core.tree cimport ROOT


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
