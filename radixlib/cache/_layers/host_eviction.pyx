"""Device eviction in a cache with a host tier."""

from radixlib._core.spans cimport span_reserve
from radixlib._core.tree cimport NO_NODE, NodeId, Position
from radixlib.cache._layers.transfers cimport Transfer, start_write
from radixlib.cache._store.store cimport CacheNode, Store, store_of


cdef int evict_to_host(Host host, Py_ssize_t pages) except -1:
    """Victims that wait for a write-back stay on the device, but are hidden so that their parents take their turn."""
    cdef Store store = store_of(host)
    cdef list waiting = [], passed_over = []
    cdef Py_ssize_t leaving = 0
    cdef Transfer transfer
    cdef NodeId node
    try:
        while pages > 0 and store.victim() != NO_NODE:
            pages -= evict_victim(host, store.victim(), pages, waiting, passed_over)
    finally:
        for node in passed_over:
            hide(store, node, -1)
        for node in waiting:
            hide_from_parent(host, node, -1)
            leaving += store.at(node).link.length
        if waiting:
            waiting.reverse()
            transfer = start_write(host, waiting)
            transfer.leaving = leaving
            host.leaving_pages += leaving
    return 0


cdef Py_ssize_t evict_victim(Host host, NodeId victim, Py_ssize_t pages, list waiting, list passed_over) except -1:
    """Deal with some of the victim's last pages, and return how many."""
    cdef Store store = store_of(host)
    store.tree.warm(victim)
    cdef bint must_wait = host.part(victim).awaits_child, copied = host.has_copy(victim)
    pages = min(pages, store.order.expendable(victim))
    cdef Py_ssize_t kept = pages
    if not must_wait and not worth_keeping(host, victim):
        kept = 0
    elif not copied:
        kept = min(pages, host.room())

    if kept < pages and not must_wait:
        host.drop_descendants(victim)
        store.drop(victim, pages - kept)
        return pages - kept
    if kept == 0:
        passed_over.append(victim)
        hide(store, victim, 1)
        return 0

    cdef CacheNode* record = store.at(victim)
    if kept < record.link.length:
        store.cut(Position(victim, record.link.length - kept, record.link.depth - kept))
    if copied and not must_wait:
        store.demote(victim)
        return kept
    if not copied:
        span_reserve(&host.part(victim).slots, kept)
    waiting.append(victim)
    hide_from_parent(host, victim, 1)
    if not copied:
        host.allot(victim)
    return kept


cdef bint worth_keeping(Host host, NodeId victim) noexcept:
    cdef Store store = store_of(host)
    cdef CacheNode* record = store.at(victim)
    if record.link.first_child == NO_NODE and store.unmatchable.holds(victim):
        return False
    return host.has_copy(victim) or (host.copy_threshold == 0 and host.part(victim).failed_at < record.last_access)


cdef void hide(Store store, NodeId node, int change) noexcept:
    """A node that seems to have a child on the device is no candidate."""
    store.at(node).device_children += change
    store.refile(node)


cdef void hide_from_parent(Host host, NodeId node, int change) noexcept:
    cdef NodeId parent = host.tree.at(node).parent
    hide(store_of(host), node, change)
    hide(store_of(host), parent, -change)
    host.part(parent).awaits_child = change > 0
