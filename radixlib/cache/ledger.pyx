"""Admitting and releasing a manager's requests."""

cimport cython
from libc.stdint cimport uint32_t

from radixlib._core.keys cimport new_slots, slots_data
from radixlib._core.tree cimport NodeId
from radixlib.cache.admission cimport admit, free_up, taken_by_holding
from radixlib.cache.core cimport Amounts
from radixlib.cache.lookup cimport Found, cut_ends, find, note_missed_window, refresh
from radixlib.cache.recurrent cimport NO_STATE
from radixlib.cache.store cimport Store
from radixlib.cache.transfers cimport detached_slots, device_depth, start_load


@cython.final
cdef class Ledger:
    def __cinit__(self, Core core not None):
        self.core = core
        self.tenancies, self.sessions, self.put_off = set(), {}, []

    cdef int enter(self) except -1:
        self.core.enter()
        while self.put_off:
            tenancy, session = self.put_off.pop()
            if tenancy is None:
                self.end_session(session)
            elif tenancy in self.tenancies:
                self.release(tenancy, session)
        return 0

    cdef Tenancy acquire(self, object namespace, Terms terms, Session session, Py_ssize_t* branch_len):
        cdef Core core = self.core
        cdef Py_ssize_t limit = max(0, min(core.tokens.length - 1, terms.max_cached)), resumed = 0
        cdef Found found = find(core, namespace, core.tokens.data, limit // core.page_size)
        cdef Tenancy tenancy, parked = session.parked if session is not None else None
        found.host = found.device  # a lease uses nothing that is on the host only
        branch_len[0] = found.kv.depth * core.page_size
        if parked is not None:
            resumed = session.resumable(namespace, core.tokens.data, limit, found.kv)
        if resumed > found.device.depth * core.page_size:
            tenancy = resume(parked, resumed, terms)
            found.device = found.host = core.store.end_of(tenancy.node)
        else:
            tenancy = begin(self, &found, namespace, terms, session)
        tenancy.priority = terms.priority
        if session is not None:
            session.parked, session.in_turn = None, True
        refresh(core, &found, namespace, core.tokens.data, core.tokens.length // core.page_size, terms.count)
        if terms.count:
            core.count_request(tenancy.length, tenancy.committed)
        return tenancy

    cdef void release(self, Tenancy tenancy, Session session) noexcept:
        if session is None or session.ended:
            tenancy.let_go()
            tenancy.vacate()
            self.tenancies.discard(tenancy)
        else:
            tenancy.rewind(tenancy.committed)
            session.parked, session.in_turn = tenancy, False

    cdef void end_session(self, Session session) noexcept:
        session.ended = True
        if session.parked in self.tenancies:  # a reset may have come between
            self.release(session.parked, None)
            session.parked = None

    cdef Py_ssize_t load_back(self, object namespace) except -1:
        cdef Core core = self.core
        cdef Py_ssize_t pages = max(0, core.tokens.length - 1) // core.page_size
        cdef Found found = find(core, namespace, core.tokens.data, pages)
        if found.host.depth > found.device.depth and core.host.part(found.host.node).loads == 0:
            load(core, &found)
            refresh(core, &found, namespace, core.tokens.data, pages, False)
        return (found.host.depth - found.device.depth) * core.page_size

    cdef int reset(self) except -1:
        self.core.reset()
        self.resets += 1
        self.tenancies.clear()
        self.sessions.clear()
        return 0

    cdef int check(self) except -1:
        cdef Core core = self.core
        core.check()
        own = [(<Tenancy>tenancy).own_slots() for tenancy in self.tenancies]
        in_transfer = detached_slots(core.host)[0] if core.host is not None else []
        core.store.pool.check(core.store.slot_arrays() + in_transfer + [slots[0] for slots in own], "slots")
        if core.window is not None:
            core.store.window_pool.check(core.window.slot_arrays() + [slots[1] for slots in own], "window slots")
        if core.states is not None:
            core.store.state_pool.check(core.states.slot_arrays() + [slots[2] for slots in own], "states")
        return 0


cdef inline Py_ssize_t first_room(Core core, Py_ssize_t cached, Terms terms) noexcept:
    return cached + min(core.tokens.length - cached, terms.allocate)


cdef inline Amounts less(Amounts a, Amounts b) noexcept:
    return Amounts(a.pages - b.pages, a.window_pages - b.window_pages, a.states - b.states)


cdef Tenancy begin(Ledger ledger, Found* found, object namespace, Terms terms, Session session):
    """A tenancy on the tree's match. It replaces what the session has parked, whose room it may use."""
    cdef Core core = ledger.core
    cdef Tenancy tenancy = Tenancy(), parked = session.parked if session is not None else None
    cdef Py_ssize_t pages = found.device.depth, cached = pages * core.page_size, room = first_room(core, cached, terms)
    tenancy.core, tenancy.namespace = core, namespace
    cdef Amounts aside, wanted = tenancy.demand(pages, room)
    if parked is not None:
        parked.let_go()
    try:
        aside = taken_by_holding(core, found.device)
        aside.pages += core.pages_for(terms.headroom)
        if parked is not None:
            aside = less(aside, parked.beyond(parked.shared * core.page_size))
            aside.states -= parked.state != NO_STATE
        admit(core, wanted, aside)
        tenancy.make_room(pages + wanted.pages, core.tokens.length - cached)
        cut_ends(core, found)
        ledger.tenancies.add(tenancy)
    finally:
        if parked is not None:
            parked.hold()

    note_missed_window(core, found)
    move_in(tenancy, found.device.node)
    if parked is not None:
        ledger.release(parked, None)
        session.parked = None
    try:
        free_up(core, wanted)
    except BaseException:
        # What still matches of the session's history stays safe while the turn waits for its room.
        ledger.release(tenancy, session if parked is not None else None)
        raise
    tenancy.grow(room, core.tokens.data + cached, core.tokens.length - cached)
    return tenancy


cdef void move_in(Tenancy tenancy, NodeId node) noexcept:
    cdef Core core = tenancy.core
    cdef Store store = core.store
    cdef Py_ssize_t pages = store.at(node).link.depth
    tenancy.node, tenancy.shared, tenancy.own_from = node, pages, pages
    tenancy.committed = tenancy.length = tenancy.room = tenancy.most_room = pages * core.page_size
    store.gather(store.end_of(node), 0, tenancy.slots.data)
    tenancy.slots.length = pages
    if core.window is not None:
        core.window.gather(store.end_of(node), core.window.start_before(pages), tenancy.window.data)
        tenancy.window.length = pages - core.window.start_before(pages)
    if core.states is not None:
        tenancy.source_state = core.states.slot_at(node)
    tenancy.hold()


cdef Tenancy resume(Tenancy parked, Py_ssize_t cached, Terms terms):
    cdef Core core = parked.core
    cdef Py_ssize_t room = first_room(core, cached, terms)
    cdef Amounts wanted = parked.demand(core.pages_for(cached), room)
    admit(core, wanted, less(Amounts(core.pages_for(terms.headroom), 0, 0), parked.beyond(cached)))
    parked.make_room(wanted.pages, core.tokens.length - cached)
    parked.rewind(cached)
    free_up(core, wanted)
    parked.grow(room, core.tokens.data + cached, core.tokens.length - cached)
    parked.own_from = parked.shared
    return parked


cdef int load(Core core, Found* found) except -1:
    cdef Store store = core.store
    cdef Amounts wanted = Amounts(found.host.depth - device_depth(store, found.host.node), 0, 0)
    admit(core, wanted, Amounts(taken_by_holding(core, found.host).pages, 0, 0))
    array = new_slots(wanted.pages)
    cdef uint32_t* slots = slots_data(array)
    cut_ends(core, found)
    store.pin(found.host.node)
    try:
        free_up(core, wanted)
        store.pool.take(slots, wanted.pages)
        try:
            start_load(core.host, found.host.node, slots, wanted.pages)
        except BaseException:
            store.pool.give(slots, wanted.pages)
            raise
    finally:
        store.unpin(found.host.node)
    return 0
