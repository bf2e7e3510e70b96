"""Matching: finding a prompt's usable prefix, and recording its use."""

from radixlib._core.tree cimport ROOT, NodeId
from radixlib.cache.recurrent cimport NO_STATE
from radixlib.cache.store cimport Store
from radixlib.cache.transfers cimport write_through


cdef Found find(Core core, object namespace, const uint32_t* words, Py_ssize_t pages) noexcept:
    cdef Store store = core.store
    cdef Position end = store.tree.descend(ROOT, namespace, words, pages)
    cdef Found found = Found(end, end, end)
    if store.layered:
        while end.node != ROOT and not store.ends_match(end.node, end.within):
            end = store.end_of(store.at(end.node).link.parent)
        found.host = end
        found.device = usable_on_device(core, end) if store.on_host_only(end.node) else end
    return found


cdef Position usable_on_device(Core core, Position end) noexcept:
    cdef Store store = core.store
    while end.node != ROOT and (store.on_host_only(end.node) or not store.ends_match(end.node, end.within)):
        end = store.end_of(store.at(end.node).link.parent)
    return end


cdef inline bint lacks_window(Core core, const Found* found) noexcept:
    return core.window is not None and core.states is None and found.kv.depth > found.host.depth


cdef int cut_ends(Core core, Found* found) except -1:
    cdef Store store = core.store
    cdef NodeId device = store.cut(found.device), host = device, kv
    if found.host.depth > found.device.depth:
        host = store.cut(found.host)
        core.frame(host)
    if lacks_window(core, found):
        kv = store.cut(found.kv)
        core.frame(kv)
        found.kv = store.end_of(kv)
    core.frame(device)
    found.device, found.host = store.end_of(device), store.end_of(host)
    return 0


cdef void note_missed_window(Core core, const Found* found) noexcept:
    """The request recomputes that window. As interior pages it would be gone again before the next one asks."""
    if lacks_window(core, found):
        core.window.anchor(found.kv.node, True)


cdef void refresh(Core core, const Found* found, object namespace, const uint32_t* words, Py_ssize_t pages,
                  bint credit) noexcept:
    cdef Store store = core.store
    cdef NodeId node = found.host.node
    store.tick()
    if credit:
        store.order.requested(node, namespace, words, pages)
    while node != ROOT:
        store.touch(node, credit)
        node = store.at(node).link.parent
    if store.layered:
        use_end(core, found.device.node)
        if found.host.node != found.device.node:
            use_end(core, found.host.node)
        if credit and core.host is not None and core.host.copy_threshold > 1:
            write_through(core.host, found.host.node, 0)


cdef inline void use_end(Core core, NodeId end) noexcept:
    """Only the window and the state at the end are of use to this request, so those before it keep their age."""
    if core.window is not None:
        core.window.anchor(end, True)
    if core.states is not None:
        core.states.offer(end, NO_STATE)
