"""Taking pages whose KV is wrong out of every later match, while their readers keep them."""

from radixlib._core.heap cimport Heap
from radixlib._core.ids cimport slots_data
from radixlib._core.kernels cimport mismatch
from radixlib._core.spans cimport span_append, span_read
from radixlib._core.tree cimport NO_NODE, ROOT, Tree, TreeNode
from radixlib.cache._store.store cimport CacheNode, Layer


cdef enum:
    BATCH = 1024  # slots that are unpacked at a time


cdef Py_ssize_t first_listed(const Span* slots, object listed) noexcept:
    cdef const uint32_t* ordered = slots_data(listed)
    cdef Py_ssize_t i, count, start = 0, total = len(listed)
    cdef uint32_t batch[BATCH]
    while total and start < slots.length:
        count = min(<Py_ssize_t>BATCH, <Py_ssize_t>slots.length - start)
        span_read(slots, start, count, batch)
        for i in range(count):
            if ordered[0] <= batch[i] <= ordered[total - 1] and contains(ordered, total, batch[i]):
                return start + i
        start += count
    return slots.length


cdef inline bint contains(const uint32_t* ordered, Py_ssize_t count, uint32_t slot) noexcept:
    while count > 1:
        ordered += count // 2 * (ordered[count // 2] <= slot)
        count -= count // 2
    return ordered[0] == slot


cdef int mark_invalid(Store store, object listed) except -1:
    cdef Heap garbage
    cdef NodeId node
    cdef Py_ssize_t i
    cdef list tops = cut_before_listed(store, listed)
    if not tops:
        return 0
    if store.hidden is None:
        garbage = store.tree.new_heap()
        store.hidden = store.tree.new_heap()
        store.garbage = garbage
    store.pool.reserve(store.pool.free_count() + store.evictable_pages)
    store.trail.length = 0
    for node in tops:
        trace_valid_below(store, node)

    for node in tops:
        store.tree.hide(node)
        store.hidden.put(node, 0, node)
    for i in reversed(range(<Py_ssize_t>store.trail.length)):
        node = store.trail.data[i]
        for layer in store.layers:
            (<Layer>layer).invalidating(node)
        store.at(node).invalid = True
        store.refile(node)
    return 0


cdef list cut_before_listed(Store store, object listed):
    """The nodes that start with the first listed page of their path, once they are split there."""
    cdef list tops = []
    cdef CacheNode* record
    cdef Py_ssize_t head
    cdef bint clean
    cdef NodeId node = store.tree.next_below(ROOT, ROOT, True)
    while node != NO_NODE:
        record, clean = store.at(node), False
        if record.slots.length and not record.invalid:
            head = first_listed(&record.slots, listed)
            clean = head == record.link.length
            if not clean:
                tops.append(node)
                store.cut_above(node, record.link.depth - record.link.length + head)
        node = store.tree.next_below(ROOT, node, clean)
    return tops


cdef int trace_valid_below(Store store, NodeId top) except -1:
    cdef NodeId node = top
    while node != NO_NODE:
        if not store.at(node).invalid:
            span_append(&store.trail, <uint32_t*>&node, 1)
        node = store.tree.next_below(top, node, not store.at(node).invalid)
    return 0


cdef Position descend_into_invalid(Store store, NodeId start, object namespace, const uint32_t* words,
                                   const uint32_t* slots, Py_ssize_t pages) noexcept:
    cdef Tree tree = store.tree
    cdef Py_ssize_t i, first, same, base = tree.at(start).depth
    cdef Position deepest = Position(NO_NODE, 0, 0)
    cdef CacheNode* record
    cdef NodeId top
    cdef uint32_t slot
    for i in range(store.hidden.size):
        top = store.hidden.entries[i].item
        record = store.at(top)
        first = record.link.depth - record.link.length - base
        if not 0 <= first < pages or record.slots.length == 0:
            continue
        span_read(&record.slots, 0, 1, &slot)
        if slot != slots[first] or (start == ROOT and tree.namespace_of(top) != namespace):
            continue
        same = min(<Py_ssize_t>record.link.length, pages - first)
        same = mismatch(record.link.key.data, words + first * tree.width, same * tree.width) // tree.width
        if same and base + first + same > deepest.depth and spells(tree, start, record.link.parent, words):
            deepest = Position(top, same, base + first + same)
    if deepest.node == NO_NODE or deepest.within < tree.at(deepest.node).length:
        return deepest
    first = deepest.depth - base
    return tree.descend(deepest.node, None, words + first * tree.width, pages - first)


cdef bint spells(Tree tree, NodeId start, NodeId end, const uint32_t* words) noexcept:
    """Whether `end` is below `start`, and the keys between them are the first of `words`."""
    cdef Py_ssize_t base = tree.at(start).depth, first
    cdef TreeNode* record = tree.at(end)
    while record.depth > base:
        first = record.depth - record.length - base
        if first < 0 or mismatch(record.key.data, words + first * tree.width, record.key.length) < record.key.length:
            return False
        end = record.parent
        record = tree.at(end)
    return end == start
