"""Admitting and releasing a manager's requests."""

import numpy

cimport cython
from libc.stdint cimport uint32_t

from radixlib._core.ids cimport copy_slots, new_slots, slots_data
from radixlib._core.tree cimport ROOT, NodeId
from radixlib.cache._cache.invalidation cimport first_listed, mark_invalid
from radixlib.cache._cache.layered cimport Amounts
from radixlib.cache._cache.match cimport Found, cut_ends, find, note_missed_window, refresh, usable_on_device
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._layers.transfers cimport detached_slots, device_depth, start_load
from radixlib.cache._leases.allocation cimport NO_LIMIT
from radixlib.cache._leases.room cimport admit, available, check_room, free_up, less, taken_by_holding
from radixlib.cache._store.store cimport Store
from radixlib.cache._store.turns cimport end_turn


@cython.final
cdef class LeaseTable:
    def __cinit__(self, LayeredCache cache not None, bint stable_slots):
        self.cache, self.stable_slots = cache, stable_slots
        self.allocations, self.sessions, self.put_off = set(), {}, []

    cdef int enter(self) except -1:
        self.cache.enter()
        while self.put_off:
            allocation, session = self.put_off.pop()
            if allocation is None:
                self.end_session(session)
            elif allocation in self.allocations:
                self.finish(allocation, session)
        return 0

    cdef Allocation acquire(self, object namespace, Terms terms, Session session, Py_ssize_t* branch_len):
        cdef LayeredCache cache = self.cache
        cdef Py_ssize_t limit = max(0, min(cache.tokens.length - 1, terms.max_cached)), resumed = 0
        cdef Found found = find(cache, namespace, cache.tokens, limit // cache.page_size)
        cdef Allocation allocation, parked = session.parked if session is not None else None
        if parked is None and ends_at_last_state(cache, found.device.node):
            found.device = usable_on_device(cache, cache.store.end_of(cache.store.at(found.device.node).link.parent))
        cache.tokens.narrow(found.device.depth * cache.page_size if parked is None and cache.store.order.ignores_tokens
                            else 0)
        found.host = found.device  # a lease uses nothing that is on the host only
        branch_len[0] = found.kv.depth * cache.page_size
        if parked is not None:
            resumed = session.resumable(namespace, cache.tokens.data, limit, found.kv)
        if resumed > found.device.depth * cache.page_size:
            allocation = resume(parked, resumed, terms)
            found.device = found.host = cache.store.end_of(allocation.node)
        else:
            allocation = begin(self, &found, namespace, terms, session)
        allocation.priority, allocation.prompt_len = terms.priority, allocation.length
        if session is not None:
            session.parked, session.in_turn = None, True
        refresh(cache, &found, namespace, cache.tokens.data, cache.tokens.length // cache.page_size, terms.count)
        if terms.count:
            cache.count_request(allocation.length, allocation.committed)
        return allocation

    cdef void finish(self, Allocation allocation, Session session) noexcept:
        if allocation.ending.answer_len < 0 and allocation.length > allocation.prompt_len:
            allocation.ending.answer_len = allocation.length - allocation.prompt_len
        end_turn(self.cache.store, allocation.node, allocation.ending)
        self.release(allocation, session)

    cdef void release(self, Allocation allocation, Session session) noexcept:
        allocation.drop_copies()
        if session is not None and not session.ended:
            allocation.rewind(allocation.committed)
            session.in_turn = False
            if allocation.share_limit == NO_LIMIT:
                session.parked = allocation
                return
        allocation.let_go()
        allocation.vacate()
        self.allocations.discard(allocation)
        self.cache.store.sweep()

    cdef void end_session(self, Session session) noexcept:
        session.ended = True
        if session.parked in self.allocations:  # a reset may have come between
            self.release(session.parked, None)
            session.parked = None

    cdef Py_ssize_t load_back(self, object namespace) except -1:
        cdef LayeredCache cache = self.cache
        cdef Py_ssize_t pages = max(0, cache.tokens.length - 1) // cache.page_size
        cdef Found found = find(cache, namespace, cache.tokens, pages)
        cache.tokens.check_wide(found.kv.depth * cache.page_size)
        if found.host.depth > found.device.depth and cache.host.part(found.host.node).loads == 0:
            load(cache, &found)
            refresh(cache, &found, namespace, cache.tokens.data, pages, False)
        return (found.host.depth - found.device.depth) * cache.page_size

    cdef int invalidate(self, object listed) except -1:
        cdef Store store = self.cache.store
        cdef Allocation allocation
        cdef Session session
        cdef Py_ssize_t depth
        cdef list limits = [], suspects = [listed]
        listed = numpy.unique(listed)
        for allocation in self.allocations:
            depth = first_listed(&allocation.slots, listed)
            if depth < allocation.slots.length:
                limits.append((allocation, depth))
            if depth < allocation.shared:  # it may be the lease's own copy, from which it computed pages of the tree
                suspects.append(copy_slots(allocation.slots.data + depth, allocation.shared - depth))
        cdef list idle = [each for each in self.sessions.values() if (<Session>each).parked is not None]
        mark_invalid(store, numpy.unique(numpy.concatenate(suspects)))

        for allocation, depth in limits:
            allocation.share_limit = min(allocation.share_limit, depth)
        for allocation in self.allocations:
            if store.at(allocation.node).invalid:
                allocation.share_limit = 0
        for session in idle:
            if session.parked.share_limit != NO_LIMIT:
                self.release(session.parked, None)
                session.parked = None
        store.sweep()
        return 0

    cdef int reset(self) except -1:
        self.cache.reset()
        self.resets += 1
        self.allocations.clear()
        self.sessions.clear()
        return 0

    cdef int check(self) except -1:
        cdef LayeredCache cache = self.cache
        cache.check()
        own = [(<Allocation>allocation).own_slots() for allocation in self.allocations]
        in_transfer = detached_slots(cache.host)[0] if cache.host is not None else []
        cache.store.pool.check(cache.store.slot_arrays() + in_transfer + [slots[0] for slots in own], "slots")
        if cache.window is not None:
            cache.store.window_pool.check(cache.window.slot_arrays() + [slots[1] for slots in own], "window slots")
        if cache.states is not None:
            cache.store.state_pool.check(cache.states.slot_arrays() + [slots[2] for slots in own], "states")
        return 0


cdef inline bint ends_at_last_state(LayeredCache cache, NodeId end) noexcept:
    """A lease needs a state of its own, so it cannot also start from the only one that can be had."""
    if cache.states is None or end == ROOT:
        return False
    return cache.states.part(end).locks == 0 and available(cache).states == 1


cdef inline Py_ssize_t first_room(LayeredCache cache, Py_ssize_t cached, Terms terms) except -1:
    cdef Py_ssize_t room = cached + min(cache.tokens.length - cached, terms.allocate) + terms.lookahead
    if terms.lookahead:
        check_room(room)
    return room


cdef Allocation begin(LeaseTable table, Found* found, object namespace, Terms terms, Session session):
    """An allocation on the tree's match. It replaces what the session has parked, whose room it may use."""
    cdef LayeredCache cache = table.cache
    cdef Allocation allocation = Allocation(), parked = session.parked if session is not None else None
    cdef Py_ssize_t pages = found.device.depth, cached = pages * cache.page_size
    cdef Py_ssize_t room = first_room(cache, cached, terms)
    allocation.cache, allocation.namespace, allocation.stable = cache, namespace, table.stable_slots
    cdef Amounts aside, wanted = allocation.demand(pages, room)
    if parked is not None:
        parked.let_go()
    try:
        aside = taken_by_holding(cache, found.device)
        aside.pages += cache.pages_for(terms.headroom)
        if parked is not None:
            aside = less(aside, parked.beyond(parked.shared * cache.page_size))
            aside.states -= parked.state != NO_STATE
        admit(cache, wanted, aside)
        allocation.make_room(pages + wanted.pages, cache.tokens.length - cached)
        cut_ends(cache, found)
        table.allocations.add(allocation)
    finally:
        if parked is not None:
            parked.hold()

    note_missed_window(cache, found)
    allocation.move_in(found.device.node)
    if parked is not None:
        table.release(parked, None)
        session.parked = None
    try:
        free_up(cache, wanted)
    except BaseException:
        # What still matches of the session's history stays safe while the turn waits for its room.
        table.release(allocation, session if parked is not None else None)
        raise
    allocation.grow(room, cache.tokens.data + cached, cache.tokens.length - cached)
    return allocation


cdef Allocation resume(Allocation parked, Py_ssize_t cached, Terms terms):
    cdef LayeredCache cache = parked.cache
    cdef Py_ssize_t room = first_room(cache, cached, terms)
    cdef Amounts wanted = parked.demand(cache.pages_for(cached), room)
    admit(cache, wanted, less(Amounts(cache.pages_for(terms.headroom), 0, 0), parked.beyond(cached)))
    parked.make_room(wanted.pages, cache.tokens.length - cached)
    parked.rewind(cached)
    free_up(cache, wanted)
    parked.grow(room, cache.tokens.data + cached, cache.tokens.length - cached)
    parked.own_from = parked.shared
    return parked


cdef int load(LayeredCache cache, Found* found) except -1:
    cdef Store store = cache.store
    cdef Amounts wanted = Amounts(found.host.depth - device_depth(store, found.host.node), 0, 0)
    admit(cache, wanted, Amounts(taken_by_holding(cache, found.host).pages, 0, 0))
    array = new_slots(wanted.pages)
    cdef uint32_t* slots = slots_data(array)
    cut_ends(cache, found)
    store.pin(found.host.node)
    try:
        free_up(cache, wanted)
        store.pool.take(slots, wanted.pages)
        try:
            start_load(cache.host, found.host.node, slots, wanted.pages)
        except BaseException:
            store.pool.give(slots, wanted.pages)
            raise
    finally:
        store.unpin(found.host.node)
    return 0
