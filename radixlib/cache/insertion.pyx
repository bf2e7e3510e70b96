"""Inserting: storing a prompt's new pages, and telling which of the caller's slots were not needed."""

from libc.string cimport memcpy

from radixlib._core.kernels cimport mismatch
from radixlib._core.keys cimport MAX_LENGTH
from radixlib._core.spans cimport Span, span_append, span_free, span_pack, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT
from radixlib.cache.recurrent cimport NO_STATE
from radixlib.cache.store cimport CacheNode, Store
from radixlib.cache.transfers cimport write_through


cdef int locate(Core core, object namespace, Insertion* insertion) except -1:
    cdef Store store = core.store
    insertion.base = store.at(insertion.start).link.depth
    if (insertion.base + insertion.pages) * core.page_size > MAX_LENGTH:
        raise ValueError(f"the prefix would be longer than the limit of {MAX_LENGTH:,} tokens")
    cdef Position end = store.tree.descend(insertion.start, namespace, insertion.words, insertion.pages)
    insertion.reached, insertion.cached_state = end, NO_STATE
    if core.states is not None and end.depth == insertion.base + insertion.pages:
        if core.states.ends_match(end.node, end.within):
            insertion.cached_state = core.states.slot_at(end.node)
    while store.on_host_only(end.node):
        end = store.end_of(store.at(end.node).link.parent)
    insertion.on_device, insertion.cached_pages = end, end.depth - insertion.base
    return 0


cdef Differences differences(const uint32_t* ours, const uint32_t* theirs, Py_ssize_t count) noexcept:
    cdef Differences found = Differences(mismatch(ours, theirs, count), count, 0)
    cdef Py_ssize_t i
    while found.end > found.first and ours[found.end - 1] == theirs[found.end - 1]:
        found.end -= 1
    for i in range(found.first, found.end):
        found.count += ours[i] != theirs[i]
    return found


cdef void compare(Core core, Insertion* insertion, uint32_t* slots, uint32_t* window_slots) noexcept:
    core.store.gather(insertion.on_device, insertion.base, slots)
    insertion.duplicates = differences(slots, insertion.slots, insertion.cached_pages)
    insertion.window_duplicates = Differences(0, 0, 0)
    if insertion.window_pages:
        memcpy(window_slots, insertion.window_slots, 4 * insertion.window_pages)
        core.window.gather(insertion.reached, window_start(insertion), window_slots)
        insertion.window_duplicates = differences(window_slots, insertion.window_slots, insertion.window_pages)


cdef NodeId apply(Core core, object namespace, const Insertion* insertion) except -1:
    cdef Store store = core.store
    cdef NodeId known = store.cut(insertion.reached)
    cdef bint was_leaf = store.at(known).link.first_child == NO_NODE
    if insertion.duplicates.count:
        store.cut_above(known, insertion.base + insertion.duplicates.end)
        store.cut_above(known, insertion.base + insertion.duplicates.first)
    if store.layered:
        make_room_in_layers(core, insertion, known)
    cdef NodeId end = add_pages(core, namespace, insertion, known)

    store.tick()
    refresh_known_path(core, insertion, known)
    if insertion.reached.depth > insertion.on_device.depth:
        return_to_device(store, insertion)
    if end != known:
        if store.at(end).link.parent != known:
            book_new_node(store, store.at(end).link.parent)
        book_new_node(store, end)
    if store.layered:
        if core.window is not None:
            supply_window(core, insertion, known if was_leaf and end != known else <NodeId>ROOT, end)
        if core.states is not None:
            core.states.offer(end, insertion.state)
        if core.host is not None:
            write_through(core.host, end, insertion.base)
    return end


cdef inline Py_ssize_t window_start(const Insertion* insertion) noexcept:
    return insertion.base + insertion.pages - insertion.window_pages


cdef inline Py_ssize_t last_window_start(Core core, const Insertion* insertion) noexcept:
    return core.window.start_before(insertion.base + insertion.pages)


cdef int make_room_in_layers(Core core, const Insertion* insertion, NodeId known) except -1:
    """Also in the pools, so that whatever the cache takes now can be freed later without an allocation."""
    cdef Store store = core.store
    cdef CacheNode* record
    cdef Py_ssize_t i
    if core.window is not None:
        store.cut_above(known, min(last_window_start(core, insertion), insertion.reached.depth))
        core.window.make_room(known, window_start(insertion))
        store.window_pool.reserve(store.window_pool.free_count() + core.window.held_pages + insertion.window_pages)
    if core.states is not None:
        store.state_pool.reserve(store.state_pool.free_count() + core.states.held + 1)
    store.trace(known, insertion.on_device.depth)
    for i in range(store.trail.length):
        record = store.at(store.trail.data[i])
        span_reserve(&record.slots, record.link.length)
    return 0


cdef NodeId add_pages(Core core, object namespace, const Insertion* insertion, NodeId known) except -1:
    """The last step that can fail. The last window gets a node of its own. Returns the node at the end."""
    cdef Py_ssize_t depth = insertion.base + insertion.pages
    if depth == insertion.reached.depth:
        return known
    if core.window is None or last_window_start(core, insertion) <= insertion.reached.depth:
        return add_leaf(core, namespace, insertion, known, depth)
    cdef NodeId body = add_leaf(core, namespace, insertion, known, last_window_start(core, insertion))
    try:
        return add_leaf(core, namespace, insertion, body, depth)
    except BaseException:
        core.store.tree.trim(body, core.store.at(body).link.length)
        raise


cdef NodeId add_leaf(Core core, object namespace, const Insertion* insertion, NodeId parent,
                     Py_ssize_t depth) except -1:
    cdef Py_ssize_t first = core.store.at(parent).link.depth - insertion.base, pages = depth - insertion.base - first
    cdef Span slots = Span(NULL, 0, 0), window_slots = slots
    cdef NodeId leaf
    try:
        span_pack(&slots, insertion.slots + first, pages)
        if depth > window_start(insertion):
            span_reserve(&window_slots, min(pages, depth - window_start(insertion)))
        leaf = core.store.tree.add_leaf(parent, namespace, insertion.words + first * core.page_size, pages,
                                        min(insertion.spare_pages, pages // 4))
    except BaseException:
        span_free(&slots)
        span_free(&window_slots)
        raise
    core.store.at(leaf).slots, core.store.at(leaf).priority = slots, insertion.priority
    if core.window is not None:
        core.window.part(leaf).slots = window_slots
    return leaf


cdef inline void book_new_node(Store store, NodeId node) noexcept:
    cdef CacheNode* record = store.at(node)
    record.hit_count, record.created, record.last_access = 1, store.clock, store.clock
    store.arrive(node, False)


cdef void refresh_known_path(Core core, const Insertion* insertion, NodeId node) noexcept:
    cdef Store store = core.store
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


cdef void supply_window(Core core, const Insertion* insertion, NodeId outgrown, NodeId end) noexcept:
    core.window.adopt(end, window_start(insertion), insertion.window_slots)
    move_on_from(core, outgrown)
    # A request that recomputes cached pages only paused where its last chunk ended.
    if end != insertion.start and not core.window.part(insertion.start).is_matched:
        move_on_from(core, insertion.start)
    core.window.anchor(end, False)


cdef inline void move_on_from(Core core, NodeId end) noexcept:
    """A conversation that has moved on has no use for its old last window, unless a state lets it resume there."""
    if core.states is None or core.states.slot_at(end) == NO_STATE:
        core.window.drop_anchor(end)
