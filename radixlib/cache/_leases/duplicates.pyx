"""What becomes of a lease's slot for a page that another request stored first."""

from radixlib._core.spans cimport span_append, span_drop_front, span_reserve
from radixlib._core.tree cimport ROOT, Tree, TreeNode
from radixlib.cache._store.store cimport Store


cdef void swap_duplicates(uint32_t* row, const uint32_t* kept, Differences differences, SlotPool pool,
                          uint32_t* positions, Py_ssize_t base) noexcept:
    cdef Py_ssize_t i
    for i in range(differences.first, differences.end):
        if row[i] != kept[i]:
            pool.give(&row[i], 1)
            row[i] = kept[i]
            if positions != NULL:
                positions[0] = base + i
                positions += 1


cdef void keep_duplicates(const uint32_t* row, const uint32_t* kept, Differences differences, Span* pairs,
                          Py_ssize_t base) noexcept:
    cdef uint32_t pair[2]
    cdef Py_ssize_t i
    for i in range(differences.first, differences.end):
        if row[i] != kept[i]:
            pair[0], pair[1] = base + i, row[i]
            span_append(pairs, pair, 2)


cdef void free_copies(Span* pairs, SlotPool pool, Py_ssize_t before) noexcept:
    cdef Py_ssize_t i = 0
    while i < pairs.length and pairs.data[i] < before:
        pool.give(&pairs.data[i + 1], 1)
        i += 2
    span_drop_front(pairs, i)


cdef Amounts prepare_handover(LayeredCache cache, NodeId end, const Copies* copies) except *:
    cdef Store store = cache.store
    while end != ROOT and store.at(end).pins == 1:
        span_reserve(&store.at(end).slots, 0)  # unpacks them, so that single slots can be replaced
        end = store.at(end).link.parent
    cdef Py_ssize_t depth = store.at(end).link.depth
    return Amounts(count_from(&copies.pages, depth), count_from(&copies.window_pages, depth), 0)


cdef void hand_over(LayeredCache cache, NodeId end, Copies* copies, Amounts amounts) noexcept:
    cdef Store store = cache.store
    replace_last(store.tree, end, sizeof(TreeNode), &copies.pages, amounts.pages, store.pool)
    if amounts.window_pages:
        replace_last(store.tree, end, cache.window.offset, &copies.window_pages, amounts.window_pages,
                     store.window_pool)


cdef inline Py_ssize_t count_from(const Span* pairs, Py_ssize_t position) noexcept:
    cdef Py_ssize_t i = pairs.length
    while i and pairs.data[i - 2] >= position:
        i -= 2
    return (pairs.length - i) // 2


cdef void replace_last(Tree tree, NodeId node, size_t lane, Span* pairs, Py_ssize_t count, SlotPool pool) noexcept:
    """Move the last `count` pairs into the tree, whose nodes keep such slots at offset `lane`."""
    cdef Py_ssize_t position
    cdef Span* slots
    cdef uint32_t* replaced
    for _ in range(count):
        pairs.length -= 2
        position = pairs.data[pairs.length]
        while tree.at(node).depth - tree.at(node).length > position:
            node = tree.at(node).parent
        slots = <Span*>tree.claimed(node, lane)
        replaced = slots.data + slots.length - (tree.at(node).depth - position)
        pool.give(replaced, 1)
        replaced[0] = pairs.data[pairs.length + 1]
