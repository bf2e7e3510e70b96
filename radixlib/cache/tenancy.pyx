"""One request's slots and its hold on the tree, from admission to release."""

import numpy

cimport cython

from radixlib._core.keys cimport MAX_LENGTH, copy_slots, new_slots, slots_data
from radixlib._core.slot_pool cimport SlotPool
from radixlib._core.spans cimport span_append, span_drop_front, span_free, span_reserve
from radixlib._core.tree cimport ROOT
from radixlib.cache.admission cimport admit, free_up
from radixlib.cache.insertion cimport Differences, Insertion, apply, compare, locate
from radixlib.cache.recurrent cimport NO_STATE
from radixlib.cache.store cimport CacheNode, Store


# Tokens of room behind a lease's leaf, so that decoding a typical answer does not move the whole prompt in memory.
cdef Py_ssize_t LIKELY_ANSWER = 512


@cython.final
cdef class Tenancy:
    def __cinit__(self):
        self.state = self.source_state = NO_STATE

    def __dealloc__(self):
        free_spans(self)

    cdef Amounts demand(self, Py_ssize_t pages, Py_ssize_t room) noexcept:
        pages = max(0, self.core.pages_for(room) - pages)
        return Amounts(pages, pages * (self.core.window is not None),
                       self.core.states is not None and self.state == NO_STATE)

    cdef int make_room(self, Py_ssize_t new_pages, Py_ssize_t new_tokens) except -1:
        span_reserve(&self.tail, new_tokens)
        span_reserve(&self.slots, new_pages)
        return span_reserve(&self.window, new_pages) if self.core.window is not None else 0

    cdef void grow(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count) noexcept:
        cdef Store store = self.core.store
        cdef Amounts new = self.demand(self.slots.length, room)
        cdef uint32_t state
        take_into(&self.slots, store.pool, new.pages)
        take_into(&self.window, store.window_pool, new.window_pages)
        if new.states:
            store.state_pool.take(&state, 1)
            self.state = state
        span_append(&self.tail, tokens, count)
        self.length += count
        self.room = max(self.room, room)
        self.most_room = max(self.most_room, room)

    cdef object enlarge(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count):
        if room > MAX_LENGTH:
            raise ValueError(f"the lease would be longer than the limit of {MAX_LENGTH:,} tokens")
        cdef Py_ssize_t i, pages = self.slots.length
        cdef Amounts wanted = self.demand(pages, room)
        if wanted.pages:
            admit(self.core, wanted, Amounts(0, 0, 0))
        added = new_slots(wanted.pages)
        self.make_room(wanted.pages, count)
        if wanted.pages:
            free_up(self.core, wanted)
        self.grow(room, tokens, count)
        cdef uint32_t* slots = slots_data(added)
        for i in range(wanted.pages):
            slots[i] = self.slots.data[pages + i]
        return added

    cdef object commit(self, Py_ssize_t count, bint checkpoint):
        cdef Core core = self.core
        checkpoint = checkpoint and core.sharing and count > 0
        if count == self.committed and self.source_state != NO_STATE:  # the cache has the state at this point
            checkpoint = False
        if core.sharing and (checkpoint or count // core.page_size > self.shared):
            changed = share(self, count // core.page_size, checkpoint)
        else:
            changed = new_slots(0)
            if count > self.committed:
                release_source_state(self)
        self.committed = max(self.committed, count)
        if core.window is not None:
            slide_window(self)
        return changed

    cdef void rewind(self, Py_ssize_t count) noexcept:
        cdef Amounts freed = self.beyond(count)
        give_from_end(&self.slots, self.core.store.pool, freed.pages)
        give_from_end(&self.window, self.core.store.window_pool, freed.window_pages)
        self.tail.length -= max(0, self.length - count)
        self.committed, self.length = min(self.committed, count), min(self.length, count)
        self.room = min(self.room, count)

    cdef Amounts beyond(self, Py_ssize_t count) noexcept:
        cdef Py_ssize_t pages = max(0, <Py_ssize_t>self.slots.length - self.core.pages_for(count))
        return Amounts(pages, min(pages, <Py_ssize_t>self.window.length), 0)

    cdef void hold(self) noexcept:
        self.core.hold(self.node)
        if self.source_state != NO_STATE:
            self.core.states.change_locks(self.node, 1)

    cdef void let_go(self) noexcept:
        if self.source_state != NO_STATE:
            self.core.states.change_locks(self.node, -1)
        self.core.let_go(self.node)

    cdef void vacate(self) noexcept:
        cdef Core core = self.core
        cdef uint32_t state = self.state
        if self.state != NO_STATE:
            if can_donate_state(self):
                core.states.offer(self.node, state)
            else:
                core.store.state_pool.give(&state, 1)
        self.state = self.source_state = NO_STATE
        self.rewind(self.shared * core.page_size)
        free_spans(self)

    cdef bint state_is_current(self) noexcept:
        return self.most_room == self.committed

    cdef tuple own_slots(self):
        cdef Amounts own = self.beyond(self.shared * self.core.page_size)
        states = numpy.array([self.state] if self.state != NO_STATE else [], numpy.int32)
        return copy_of_end(&self.slots, own.pages), copy_of_end(&self.window, own.window_pages), states


cdef void free_spans(Tenancy tenancy) noexcept:
    span_free(&tenancy.tail)
    span_free(&tenancy.slots)
    span_free(&tenancy.window)
    span_free(&tenancy.scratch)


cdef inline void take_into(Span* row, SlotPool pool, Py_ssize_t count) noexcept:
    if count:
        pool.take(row.data + row.length, count)
        row.length += count


cdef inline void give_from_end(Span* row, SlotPool pool, Py_ssize_t count) noexcept:
    if count:
        row.length -= count
        pool.give(row.data + row.length, count)


cdef object copy_of_end(const Span* row, Py_ssize_t count):
    return copy_slots(row.data + (row.length - count), count) if count else new_slots(0)


cdef bint can_donate_state(Tenancy tenancy) noexcept:
    """Only a state that is certain to stand at the node's end may be shared."""
    if tenancy.node == ROOT or tenancy.source_state != NO_STATE or not tenancy.state_is_current():
        return False
    at_node = tenancy.committed == tenancy.shared * tenancy.core.page_size
    return at_node and tenancy.core.states.slot_at(tenancy.node) == NO_STATE


cdef void release_source_state(Tenancy tenancy) noexcept:
    if tenancy.source_state != NO_STATE:
        tenancy.core.states.change_locks(tenancy.node, -1)
        tenancy.source_state = NO_STATE


cdef void slide_window(Tenancy tenancy) noexcept:
    """Forget the window pages that no later token reads. Shared ones are the tree's, and unlocked by now."""
    cdef Core core = tenancy.core
    cdef Py_ssize_t first_kept = core.window.start_before(tenancy.committed // core.page_size)
    cdef Py_ssize_t count = first_kept - (<Py_ssize_t>tenancy.slots.length - <Py_ssize_t>tenancy.window.length)
    if count > 0:
        if not core.sharing:
            core.store.window_pool.give(tenancy.window.data, count)
        span_drop_front(&tenancy.window, count)


cdef object share(Tenancy tenancy, Py_ssize_t depth, bint checkpoint):
    """Put the pages up to `depth` in the tree and move the hold there. Returns the positions whose slot changed."""
    cdef Core core = tenancy.core
    cdef Store store = core.store
    cdef Py_ssize_t base = tenancy.shared, pages = depth - base
    cdef uint32_t* slots = tenancy.slots.data + base
    cdef uint32_t* window = NULL
    cdef Insertion insertion
    insertion.start, insertion.words, insertion.slots, insertion.pages = tenancy.node, tenancy.tail.data, slots, pages
    insertion.priority, insertion.state, insertion.window_pages = tenancy.priority, NO_STATE, 0
    insertion.spare_pages = core.pages_for(LIKELY_ANSWER)
    if core.window is not None:
        window = tenancy.window.data + (tenancy.window.length - (tenancy.slots.length - base))
        insertion.window_slots, insertion.window_pages = window, pages
    locate(core, tenancy.namespace, &insertion)
    checkpoint = checkpoint and insertion.cached_state == NO_STATE
    if checkpoint:
        insertion.state = tenancy.state
        frees_source = tenancy.source_state != NO_STATE and core.states.part(tenancy.node).locks == 1
        admit(core, Amounts(0, 0, 1), Amounts(0, 0, -frees_source))
    span_reserve(&tenancy.scratch, insertion.cached_pages + insertion.window_pages + 1)
    cdef uint32_t* kept = tenancy.scratch.data
    cdef uint32_t* kept_window = kept + insertion.cached_pages
    compare(core, &insertion, kept, kept_window)
    changed = new_slots(insertion.duplicates.count)
    cdef NodeId node = apply(core, tenancy.namespace, &insertion)

    swap_duplicates(slots, kept, insertion.duplicates, store.pool, slots_data(changed), base)
    swap_duplicates(window, kept_window, insertion.window_duplicates, store.window_pool, NULL, 0)
    release_source_state(tenancy)
    core.hold(node)
    core.let_go(tenancy.node)
    tenancy.node, tenancy.shared = node, depth
    span_drop_front(&tenancy.tail, pages * core.page_size)
    if checkpoint:
        core.states.change_locks(node, 1)
        tenancy.source_state, tenancy.state = tenancy.state, NO_STATE
        free_up(core, Amounts(0, 0, 1))
        tenancy.grow(tenancy.room, NULL, 0)
    join_nodes(tenancy, base)
    return changed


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


cdef void join_nodes(Tenancy tenancy, Py_ssize_t old_depth) noexcept:
    """Undo the cuts that earlier commits and the sliding window left behind, so that decoding makes no long chain."""
    cdef Core core = tenancy.core
    cdef Store store = core.store
    cdef Py_ssize_t top = core.window.start_before(old_depth) if core.window is not None else old_depth
    cdef NodeId node = tenancy.node
    cdef CacheNode* record
    cdef CacheNode* parent
    cdef bint joins
    while node != ROOT:
        record = store.at(node)
        parent = store.at(record.link.parent)
        if parent.link.depth < top:
            break
        joins = parent.link.depth - parent.link.length >= tenancy.own_from or parent.created == record.created
        if joins and core.host is not None:
            core.host.part(node).joins_parent = True
        if not (joins and store.merge(node)):
            node = record.link.parent
