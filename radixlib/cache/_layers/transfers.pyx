"""Transfers between the device and the host: the cache starts them, and the engine moves the bytes and ends them."""

import numpy

cimport cython

from radixlib._core.ids cimport copy_slots, new_slots, slots_data
from radixlib._core.spans cimport Span, span_append, span_read, span_reserve
from radixlib._core.tree cimport NO_NODE, ROOT
from radixlib.cache._store.results cimport collect_freed
from radixlib.cache._store.store cimport CacheNode, store_of

from radixlib.errors import LockError


@cython.final
cdef class Transfer:
    """A copy for the engine to make: page `source[i]` to page `target[i]`, to the host if `to_host`, else from it.

    Both ends are pinned until exactly one of `complete` and `fail` is called.
    """

    def __init__(self):
        raise TypeError("a Transfer comes from take_transfers")

    def complete(self):
        """The bytes have arrived. Returns an `EvictResult` of what this frees, such as a write-back's device slots."""
        return end_from_outside(self, True)

    def fail(self):
        """The bytes did not arrive; the source stays cached. Returns an `EvictResult`, with a load's target slots."""
        return end_from_outside(self, False)

    def __repr__(self):
        return f"Transfer(to_host={self.to_host}, source={self.source!r}, target={self.target!r})"


cdef object end_from_outside(Transfer transfer, bint succeeded):
    if transfer.store is None:
        raise LockError("this Transfer belongs to no cache")
    transfer.store.mutex.acquire()
    try:
        if transfer.reported:
            raise LockError("this transfer has already ended")
        if not transfer.ended:
            end(transfer, succeeded)
            transfer.store.sweep()
        freed = collect_freed(transfer.store)
        transfer.reported = True
        return freed
    finally:
        transfer.store.mutex.release()


cdef int end(Transfer transfer, bint succeeded) except -1:
    cdef Store store = transfer.store
    cdef Py_ssize_t kept = len(transfer.device_slots) if transfer.device_slots is not None else 0
    store.pool.reserve(store.pool.free_count() + store.device_pages + kept)
    if transfer.outlived_reset:
        end_detached(transfer)
    elif transfer.to_host:
        end_write(transfer, succeeded)
    else:
        end_load(transfer, succeeded)
    transfer.ended = True
    del transfer.host.in_flight[transfer]
    return 0


cdef list nodes_of(Transfer transfer):
    cdef list nodes = []
    cdef Span* trail = &transfer.store.trail
    for node, start in transfer.stretches:
        transfer.store.trace(node, start)
        for i in range(trail.length):
            nodes.append(trail.data[i])
    return nodes


cdef object slots_of(Host host, list nodes, bint on_host):
    cdef Store store = store_of(host)
    cdef Py_ssize_t count = 0
    cdef Span* slots
    cdef NodeId node
    for node in nodes:
        count += store.at(node).link.length
    array = new_slots(count)
    cdef uint32_t* cursor = slots_data(array)
    for node in nodes:
        slots = &host.part(node).slots if on_host else &store.at(node).slots
        span_read(slots, 0, slots.length, cursor)
        cursor += slots.length
    return array


cdef Transfer new_transfer(Host host, bint to_host, list stretches):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    transfer.store, transfer.host, transfer.to_host, transfer.stretches = store_of(host), host, to_host, stretches
    transfer.started = transfer.store.clock
    return transfer


cdef int launch(Transfer transfer) except -1:
    transfer.host.in_flight[transfer] = None
    transfer.host.unsent.append(transfer)
    for node, _ in transfer.stretches:
        transfer.store.pin(node)
    return 0


cdef list take_transfers(Host host):
    transfers, host.unsent = host.unsent, []
    return transfers


# To the host


cdef list being_written(Host host, list nodes):
    return [node for node in nodes if host.part(node).writing]


cdef Transfer start_write(Host host, list nodes):
    cdef Transfer transfer
    cdef NodeId node
    try:
        stretches = [(node, host.tree.at(node).depth - host.tree.at(node).length) for node in nodes]
        transfer = new_transfer(host, True, stretches)
        written = being_written(host, nodes)
        transfer.source, transfer.target = slots_of(host, written, False), slots_of(host, written, True)
        launch(transfer)
    except MemoryError:
        for node in nodes:
            if host.part(node).writing:
                host.end_write(node, False)
        raise
    return transfer


cdef void write_through(Host host, NodeId end, Py_ssize_t depth) noexcept:
    cdef Store store = store_of(host)
    if host.copy_threshold == 0 or store.at(end).invalid:
        return
    cdef bint at_risk = store.on_host_only(end)  # making room must not drop the very path
    if at_risk:
        store.pin(end)
    try:
        nodes = wanted_on_host(host, end, depth)
        for node in nodes:
            host.allot(node)
        if nodes:
            start_write(host, nodes)
    except MemoryError:  # the copy is optional, and the next use of the path tries again
        pass
    if at_risk:
        store.unpin(end)


cdef list wanted_on_host(Host host, NodeId end, Py_ssize_t depth):
    cdef Store store = store_of(host)
    cdef Py_ssize_t i, room = host.room(), lacking = 0
    cdef CacheNode* record
    cdef NodeId node = end
    cdef list nodes = []
    while store.at(node).link.depth > depth:
        node = store.at(node).link.parent
    # Giving up at the first ancestor that cannot be copied keeps a chunk from costing the length of its prefix.
    while node != ROOT and not host.part(node).slots.length:
        lacking += store.at(node).link.length
        if store.at(node).hit_count < host.copy_threshold or lacking > room:
            return nodes
        node = store.at(node).link.parent
    store.trace(end, store.at(node).link.depth)
    for i in range(store.trail.length):
        node = store.trail.data[i]
        record = store.at(node)
        if host.part(node).slots.length:
            continue
        # A copy below a node that has none is lost with that node, so the first refusal ends the list.
        if record.hit_count < host.copy_threshold or record.link.length > room:
            break
        span_reserve(&host.part(node).slots, record.link.length)
        room -= record.link.length
        nodes.append(node)
    return nodes


cdef int end_write(Transfer transfer, bint succeeded) except -1:
    cdef Store store = transfer.store
    cdef Host host = transfer.host
    cdef list nodes = nodes_of(transfer)
    cdef CacheNode* record
    cdef NodeId node
    for node in nodes:
        if host.part(node).writing:
            host.end_write(node, succeeded)
            if not succeeded:
                host.part(node).failed_at = store.clock
    for node, _ in transfer.stretches:
        store.unpin(node)
    host.leaving_pages -= transfer.leaving
    if transfer.leaving and succeeded:
        for node in reversed(nodes):
            record = store.at(node)
            # What a request has used in the meantime stays on the device as well.
            if record.pins == 0 and record.device_children == 0 and record.last_access <= transfer.started:
                store.demote(node)
    elif not transfer.leaving:
        for node in nodes:
            join_neighbours(host, node)
    return 0


cdef void join_neighbours(Host host, NodeId node) noexcept:
    """Make the merges that the node's write held up. Each frees the upper node, so parents must come first."""
    cdef NodeId child = host.tree.at(node).first_child
    if host.part(node).joins_parent:
        store_of(host).merge(node)
    if child != NO_NODE and host.part(child).joins_parent:
        store_of(host).merge(child)


# From the host


cdef Py_ssize_t device_depth(Store store, NodeId node) noexcept:
    while store.on_host_only(node):
        node = store.at(node).link.parent
    return store.at(node).link.depth


cdef int start_load(Host host, NodeId end, const uint32_t* slots, Py_ssize_t count) except -1:
    cdef Transfer transfer = new_transfer(host, False, [(end, device_depth(store_of(host), end))])
    cdef list nodes = nodes_of(transfer)
    transfer.source = slots_of(host, nodes, True)
    transfer.target = copy_slots(slots + (count - len(transfer.source)), len(transfer.source))
    transfer.device_slots = copy_slots(slots, count)
    launch(transfer)
    for node in nodes:
        host.part(node).loads += 1
    return 0


cdef int end_load(Transfer transfer, bint succeeded) except -1:
    cdef Store store = transfer.store
    cdef list nodes = nodes_of(transfer)
    cdef NodeId node, bottom = transfer.stretches[0][0]
    cdef Py_ssize_t pages, unused = len(transfer.device_slots)
    cdef const uint32_t* slots = slots_data(transfer.device_slots)
    for node in nodes:
        unused -= store.at(node).link.length
        if succeeded and store.on_host_only(node):
            span_reserve(&store.at(node).slots, store.at(node).link.length)
    store.pool.give(slots, unused)
    slots += unused
    for node in nodes:
        pages = store.at(node).link.length
        transfer.host.part(node).loads -= 1
        # An insert or another load may have put the node on the device first.
        if succeeded and store.on_host_only(node):
            span_append(&store.at(node).slots, slots, pages)
            store.arrive(node, True)
        else:
            store.pool.give(slots, pages)
        slots += pages
    store.unpin(bottom)
    return 0


# Across a reset: the engine may still be moving bytes, so a transfer keeps its slots until it ends


cdef tuple prepare_reset(Host host):
    cdef Transfer transfer
    while host.unsent:
        end(host.unsent[len(host.unsent) - 1], False)
        host.unsent.pop()
    if host.in_flight and host.detached_users is None:
        host.detached_users = numpy.zeros(host.pool.capacity, numpy.int32)
    device, on_host = detached_slots(host)
    for transfer in host.in_flight:
        if not transfer.outlived_reset:
            nodes = nodes_of(transfer)
            if transfer.to_host:
                nodes = being_written(host, nodes)
                transfer.device_slots = slots_of(host, nodes, False)
                device.append(transfer.device_slots)
            transfer.host_slots = slots_of(host, nodes, True)
            on_host.append(transfer.host_slots)
    return device, on_host


cdef void detach_transfers(Host host) noexcept:
    cdef Transfer transfer
    for transfer in host.in_flight:
        if not transfer.outlived_reset:
            transfer.outlived_reset = True
            count_users(host, transfer.host_slots, 1)


cdef tuple detached_slots(Host host):
    cdef Transfer transfer
    device = [transfer.device_slots for transfer in host.in_flight if transfer.outlived_reset or not transfer.to_host]
    return device, [] if host.detached_users is None else [numpy.flatnonzero(host.detached_users).astype(numpy.int32)]


cdef void end_detached(Transfer transfer) noexcept:
    count_users(transfer.host, transfer.host_slots, -1)
    transfer.store.pool.give(slots_data(transfer.device_slots), len(transfer.device_slots))


cdef void count_users(Host host, object host_slots, int change) noexcept:
    """Two loads may read the same page, so a slot is free only when the last has ended."""
    cdef const uint32_t* slots = slots_data(host_slots)
    cdef uint32_t* users = slots_data(host.detached_users)
    cdef Py_ssize_t i
    for i in range(len(host_slots)):
        users[slots[i]] += change
        if users[slots[i]] == 0:
            host.pool.give(&slots[i], 1)
