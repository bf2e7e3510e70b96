"""Matching: finding a prompt's usable prefix, and recording its use."""

from radixlib._core.tree cimport ROOT, NodeId
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._layers.transfers cimport write_through
from radixlib.cache._store.store cimport Store


cdef Found find(LayeredCache cache, object namespace, Ids tokens, Py_ssize_t pages) noexcept:
    cdef Store store = cache.store
    cdef Position end
    if tokens.wide != NULL:
        end = store.tree.descend_wide(ROOT, namespace, tokens.wide, pages, tokens.scratch)
    else:
        end = store.tree.descend(ROOT, namespace, tokens.data, pages)
    cdef Found found = Found(end, end, end)
    if store.layered:
        while end.node != ROOT and not store.ends_match(end.node, end.within):
            end = store.end_of(store.at(end.node).link.parent)
        found.host = end
        found.device = usable_on_device(cache, end) if store.on_host_only(end.node) else end
    return found


cdef Position usable_on_device(LayeredCache cache, Position end) noexcept:
    cdef Store store = cache.store
    while end.node != ROOT and (store.on_host_only(end.node) or not store.ends_match(end.node, end.within)):
        end = store.end_of(store.at(end.node).link.parent)
    return end


cdef inline bint lacks_window(LayeredCache cache, const Found* found) noexcept:
    return cache.window is not None and cache.states is None and found.kv.depth > found.host.depth


cdef int cut_ends(LayeredCache cache, Found* found) except -1:
    cdef Store store = cache.store
    cdef NodeId device = store.cut(found.device), host = device, kv
    if found.host.depth > found.device.depth:
        host = store.cut(found.host)
        cache.frame(host)
    if lacks_window(cache, found):
        kv = store.cut(found.kv)
        cache.frame(kv)
        found.kv = store.end_of(kv)
    cache.frame(device)
    found.device, found.host = store.end_of(device), store.end_of(host)
    return 0


cdef void note_missed_window(LayeredCache cache, const Found* found) noexcept:
    """The request recomputes that window. As interior pages it would be gone again before the next one asks."""
    if lacks_window(cache, found):
        cache.window.anchor(found.kv.node, True)


cdef void refresh(LayeredCache cache, const Found* found, object namespace, const uint32_t* words, Py_ssize_t pages,
                  bint credit) noexcept:
    cdef Store store = cache.store
    cdef NodeId node = found.host.node
    store.tick()
    if credit:
        store.order.requested(node, found.kv.depth, namespace, words, pages)
    while node != ROOT:
        store.touch(node, credit)
        node = store.at(node).link.parent
    if store.layered:
        use_end(cache, found.device.node)
        if found.host.node != found.device.node:
            use_end(cache, found.host.node)
        if credit and cache.host is not None and cache.host.copy_threshold > 1:
            write_through(cache.host, found.host.node, 0)


cdef inline void use_end(LayeredCache cache, NodeId end) noexcept:
    """Only the window and the state at the end are of use to this request, so those before it keep their age."""
    if cache.window is not None:
        cache.window.anchor(end, True)
    if cache.states is not None:
        cache.states.offer(end, NO_STATE)
