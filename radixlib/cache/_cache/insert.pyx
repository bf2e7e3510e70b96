"""Inserting: storing a prompt's new pages, and telling which of the caller's slots were not needed."""

from libc.string cimport memcpy

from radixlib._core.ids cimport MAX_LENGTH
from radixlib._core.kernels cimport mismatch
from radixlib._core.spans cimport Span, span_append, span_free, span_pack, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT
from radixlib.cache._cache.invalidation cimport descend_into_invalid
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._layers.transfers cimport write_through
from radixlib.cache._store.store cimport CacheNode, Store


cdef int locate(LayeredCache cache, object namespace, Insertion* insertion) except -1:
    cdef Store store = cache.store
    insertion.base = store.at(insertion.start).link.depth
    if (insertion.base + insertion.pages) * cache.page_size > MAX_LENGTH:
        raise ValueError(f"the prefix would be longer than the limit of {MAX_LENGTH:,} tokens")
    cdef Position end = descend(store, namespace, insertion)
    insertion.reached, insertion.cached_state = end, NO_STATE
    if cache.states is not None and end.depth == insertion.base + insertion.pages:
        if cache.states.ends_match(end.node, end.within):
            insertion.cached_state = cache.states.slot_at(end.node)
    while store.on_host_only(end.node):
        end = store.end_of(store.at(end.node).link.parent)
    insertion.on_device, insertion.cached_pages = end, end.depth - insertion.base
    return 0


cdef inline Position descend(Store store, object namespace, const Insertion* insertion) noexcept:
    cdef Position end
    if insertion.wide != NULL:
        return store.tree.descend_wide(insertion.start, namespace, insertion.wide, insertion.pages,
                                       <uint32_t*>insertion.words)
    if store.has_invalid_nodes():
        end = descend_into_invalid(store, insertion.start, namespace, insertion.words, insertion.slots, insertion.pages)
        if end.node != NO_NODE:
            return end
    return store.tree.descend(insertion.start, namespace, insertion.words, insertion.pages)


cdef Differences differences(const uint32_t* ours, const uint32_t* theirs, Py_ssize_t count) noexcept:
    cdef Differences found = Differences(mismatch(ours, theirs, count), count, 0)
    cdef Py_ssize_t i
    while found.end > found.first and ours[found.end - 1] == theirs[found.end - 1]:
        found.end -= 1
    for i in range(found.first, found.end):
        found.count += ours[i] != theirs[i]
    return found


cdef void compare(LayeredCache cache, Insertion* insertion, uint32_t* slots, uint32_t* window_slots) noexcept:
    cache.store.gather(insertion.on_device, insertion.base, slots)
    insertion.duplicates = differences(slots, insertion.slots, insertion.cached_pages)
    insertion.window_duplicates = Differences(0, 0, 0)
    if insertion.window_pages:
        memcpy(window_slots, insertion.window_slots, 4 * insertion.window_pages)
        cache.window.gather(insertion.reached, window_start(insertion), window_slots)
        insertion.window_duplicates = differences(window_slots, insertion.window_slots, insertion.window_pages)


cdef NodeId apply(LayeredCache cache, object namespace, const Insertion* insertion) except -1:
    cdef Store store = cache.store
    cdef NodeId known = store.cut(insertion.reached)
    cdef bint was_leaf = store.at(known).link.first_child == NO_NODE
    if insertion.duplicates.count:
        store.cut_above(known, insertion.base + insertion.duplicates.end)
        store.cut_above(known, insertion.base + insertion.duplicates.first)
    if store.layered:
        make_room_in_layers(cache, insertion, known)
    cdef NodeId end = add_pages(cache, namespace, insertion, known)

    store.tick()
    refresh_known_path(cache, insertion, known)
    if insertion.reached.depth > insertion.on_device.depth:
        return_to_device(store, insertion)
    if end != known:
        if store.at(end).link.parent != known:
            book_new_node(store, store.at(end).link.parent)
        book_new_node(store, end)
    if store.layered:
        if cache.window is not None:
            supply_window(cache, insertion, known if was_leaf and end != known else <NodeId>ROOT, end)
        if cache.states is not None:
            cache.states.offer(end, insertion.state)
        if cache.host is not None:
            write_through(cache.host, end, insertion.base)
    return end


cdef inline Py_ssize_t window_start(const Insertion* insertion) noexcept:
    return insertion.base + insertion.pages - insertion.window_pages


cdef inline Py_ssize_t last_window_start(LayeredCache cache, const Insertion* insertion) noexcept:
    return cache.window.start_before(insertion.base + insertion.pages)


cdef int make_room_in_layers(LayeredCache cache, const Insertion* insertion, NodeId known) except -1:
    """Also in the pools, so that whatever the cache takes now can be freed later without an allocation."""
    cdef Store store = cache.store
    cdef CacheNode* record
    cdef Py_ssize_t i
    if cache.window is not None:
        store.cut_above(known, min(last_window_start(cache, insertion), insertion.reached.depth))
        cache.window.make_room(known, window_start(insertion))
        store.window_pool.reserve(store.window_pool.free_count() + cache.window.held_pages + insertion.window_pages)
    if cache.states is not None:
        store.state_pool.reserve(store.state_pool.free_count() + cache.states.held + 1)
    store.trace(known, insertion.on_device.depth)
    for i in range(store.trail.length):
        record = store.at(store.trail.data[i])
        span_reserve(&record.slots, record.link.length)
    return 0


cdef NodeId add_pages(LayeredCache cache, object namespace, const Insertion* insertion, NodeId known) except -1:
    """The last step that can fail. The last window gets a node of its own. Returns the node at the end."""
    cdef Py_ssize_t depth = insertion.base + insertion.pages
    if depth == insertion.reached.depth:
        return known
    if cache.window is None or last_window_start(cache, insertion) <= insertion.reached.depth:
        return add_leaf(cache, namespace, insertion, known, depth)
    cdef NodeId body = add_leaf(cache, namespace, insertion, known, last_window_start(cache, insertion))
    try:
        return add_leaf(cache, namespace, insertion, body, depth)
    except BaseException:
        cache.store.tree.trim(body, cache.store.at(body).link.length)
        raise


cdef NodeId add_leaf(LayeredCache cache, object namespace, const Insertion* insertion, NodeId parent,
                     Py_ssize_t depth) except -1:
    cdef Py_ssize_t first = cache.store.at(parent).link.depth - insertion.base, pages = depth - insertion.base - first
    cdef Span slots = Span(NULL, 0, 0), window_slots = slots
    cdef NodeId leaf
    try:
        span_pack(&slots, insertion.slots + first, pages)
        if depth > window_start(insertion):
            span_reserve(&window_slots, min(pages, depth - window_start(insertion)))
        leaf = cache.store.tree.add_leaf(parent, namespace, insertion.words + first * cache.page_size, pages,
                                         min(insertion.spare_pages, pages // 4),
                                         insertion.wide + first * cache.page_size if insertion.wide != NULL else NULL)
    except BaseException:
        span_free(&slots)
        span_free(&window_slots)
        raise
    cache.store.at(leaf).slots, cache.store.at(leaf).priority = slots, insertion.priority
    cache.store.at(leaf).invalid = cache.store.at(parent).invalid
    if cache.window is not None:
        cache.window.part(leaf).slots = window_slots
    return leaf


cdef inline void book_new_node(Store store, NodeId node) noexcept:
    cdef CacheNode* record = store.at(node)
    record.hit_count, record.created, record.last_access = 1, store.clock, store.clock
    store.arrive(node, False)


cdef void refresh_known_path(LayeredCache cache, const Insertion* insertion, NodeId node) noexcept:
    cdef Store store = cache.store
    cdef const Differences* computed = &insertion.duplicates
    cdef CacheNode* record = store.at(node)
    while record.link.depth > insertion.base:
        record.priority = max(record.priority, insertion.priority)
        store.touch(node, computed.first < record.link.depth - insertion.base <= computed.end)
        node = record.link.parent
        record = store.at(node)
    while node != ROOT and record.priority < insertion.priority:
        record.priority = insertion.priority
        store.refile(node)
        node = record.link.parent
        record = store.at(node)


cdef void return_to_device(Store store, const Insertion* insertion) noexcept:
    """Nodes that were on the host only, which `make_room_in_layers` has traced, take the caller's slots."""
    cdef CacheNode* record
    cdef Py_ssize_t i, first_page
    for i in range(store.trail.length):
        record = store.at(store.trail.data[i])
        first_page = record.link.depth - record.link.length - insertion.base
        span_append(&record.slots, insertion.slots + first_page, record.link.length)
        store.arrive(store.trail.data[i], True)


cdef void supply_window(LayeredCache cache, const Insertion* insertion, NodeId outgrown, NodeId end) noexcept:
    cache.window.adopt(end, window_start(insertion), insertion.window_slots)
    move_on_from(cache, outgrown)
    # A request that recomputes cached pages only paused where its last chunk ended.
    if end != insertion.start and not cache.window.part(insertion.start).is_matched:
        move_on_from(cache, insertion.start)
    cache.window.anchor(end, False)


cdef inline void move_on_from(LayeredCache cache, NodeId end) noexcept:
    """A conversation that has moved on has no use for its old last window, unless a state lets it resume there."""
    if cache.states is None or cache.states.slot_at(end) == NO_STATE:
        cache.window.drop_anchor(end)
