"""One request's slots and its hold on the tree, from admission to release."""

import numpy

cimport cython

from radixlib._core.ids cimport copy_slots, new_slots, slots_data
from radixlib._core.kernels cimport mismatch
from radixlib._core.spans cimport span_append, span_drop_front, span_free, span_reserve
from radixlib._core.tree cimport ROOT
from radixlib.cache._cache.insert cimport Insertion, apply, compare, locate
from radixlib.cache._layers.recurrent cimport NO_STATE
from radixlib.cache._leases.duplicates cimport (
    free_copies,
    hand_over,
    keep_duplicates,
    prepare_handover,
    swap_duplicates,
)
from radixlib.cache._leases.room cimport admit, check_room, fits, free_up, less
from radixlib.cache._store.slot_pool cimport SlotPool, array_of
from radixlib.cache._store.store cimport CacheNode, Store


# Tokens of room behind a lease's leaf, so that decoding a typical answer does not move the whole prompt in memory.
cdef Py_ssize_t LIKELY_ANSWER = 512


@cython.final
cdef class Allocation:
    def __cinit__(self):
        self.state = self.source_state = NO_STATE
        self.share_limit = NO_LIMIT

    def __dealloc__(self):
        free_spans(self)

    cdef Amounts demand(self, Py_ssize_t pages, Py_ssize_t room) noexcept:
        pages = max(0, self.cache.pages_for(room) - pages)
        return Amounts(pages, pages * (self.cache.window is not None),
                       self.cache.states is not None and self.state == NO_STATE)

    cdef int make_room(self, Py_ssize_t new_pages, Py_ssize_t new_tokens) except -1:
        span_reserve(&self.tail, new_tokens)
        span_reserve(&self.slots, new_pages)
        return span_reserve(&self.window, new_pages) if self.cache.window is not None else 0

    cdef void grow(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count) noexcept:
        cdef Store store = self.cache.store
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

    cdef object enlarge(self, Py_ssize_t room, const uint32_t* tokens, Py_ssize_t count, Py_ssize_t headroom):
        check_room(room)
        cdef Py_ssize_t i, pages = self.slots.length
        cdef Amounts wanted = self.demand(pages, room), doubled = Amounts(0, 0, 0), aside = doubled
        if wanted.pages or headroom:
            aside.pages = self.cache.pages_for(headroom)
            if can_hand_over(self) and not fits(self.cache, wanted, aside):
                doubled = prepare_handover(self.cache, self.node, &self.copies)
            admit(self.cache, wanted, less(aside, doubled))
        added = new_slots(wanted.pages)
        self.make_room(wanted.pages, count)
        if doubled.pages or doubled.window_pages:
            hand_over(self.cache, self.node, &self.copies, doubled)
        if wanted.pages:
            free_up(self.cache, wanted)
        self.grow(room, tokens, count)
        cdef uint32_t* slots = slots_data(added)
        for i in range(wanted.pages):
            slots[i] = self.slots.data[pages + i]
        return added

    cdef object commit(self, Py_ssize_t count, bint checkpoint):
        cdef LayeredCache cache = self.cache
        cdef Py_ssize_t depth = min(count // cache.page_size, self.share_limit) if cache.sharing else 0
        checkpoint = checkpoint and count > 0 and count == depth * cache.page_size
        if count == self.committed and self.source_state != NO_STATE:  # the cache has the state at this point
            checkpoint = False
        if checkpoint or depth > self.shared:
            changed = share(self, depth, checkpoint)
        else:
            changed = new_slots(0)
            if count > self.committed:
                release_source_state(self)
        self.committed = max(self.committed, count)
        if cache.window is not None:
            slide_window(self)
        return changed

    cdef void forget(self, Py_ssize_t count) noexcept:
        self.tail.length -= max(0, self.length - count)
        self.committed, self.length = min(self.committed, count), min(self.length, count)
        self.room = min(self.room, count)

    cdef void rewind(self, Py_ssize_t count) noexcept:
        cdef Amounts freed = self.beyond(count)
        give_from_end(&self.slots, self.cache.store.pool, freed.pages)
        give_from_end(&self.window, self.cache.store.window_pool, freed.window_pages)
        self.forget(count)
        if self.slots.length <= self.share_limit:
            self.share_limit = NO_LIMIT

    cdef Amounts beyond(self, Py_ssize_t count) noexcept:
        cdef Py_ssize_t pages = max(0, <Py_ssize_t>self.slots.length - self.cache.pages_for(count))
        return Amounts(pages, min(pages, <Py_ssize_t>self.window.length), 0)

    cdef void move_in(self, NodeId node) noexcept:
        cdef LayeredCache cache = self.cache
        cdef Store store = cache.store
        cdef Py_ssize_t pages = store.at(node).link.depth
        self.node, self.shared, self.own_from = node, pages, pages
        self.committed = self.length = self.room = self.most_room = pages * cache.page_size
        store.gather(store.end_of(node), 0, self.slots.data)
        self.slots.length = pages
        if cache.window is not None:
            cache.window.gather(store.end_of(node), cache.window.start_before(pages), self.window.data)
            self.window.length = pages - cache.window.start_before(pages)
        if cache.states is not None:
            self.source_state = cache.states.slot_at(node)
        self.hold()

    cdef void hold(self) noexcept:
        self.cache.hold(self.node)
        if self.source_state != NO_STATE:
            self.cache.states.change_locks(self.node, 1)

    cdef void let_go(self) noexcept:
        if self.source_state != NO_STATE:
            self.cache.states.change_locks(self.node, -1)
        self.cache.let_go(self.node)

    cdef void drop_copies(self) noexcept:
        cdef Store store = self.cache.store
        if self.copies.pages.length:
            free_copies(&self.copies.pages, store.pool, self.shared)
            store.gather(store.end_of(self.node), 0, self.slots.data)
        if self.copies.window_pages.length:
            free_copies(&self.copies.window_pages, store.window_pool, self.shared)
            self.cache.window.gather(store.end_of(self.node), first_in_window(self), self.window.data)

    cdef void vacate(self) noexcept:
        cdef LayeredCache cache = self.cache
        cdef uint32_t state = self.state
        if self.state != NO_STATE:
            if can_donate_state(self):
                cache.states.offer(self.node, state)
            else:
                cache.store.state_pool.give(&state, 1)
        self.state = self.source_state = NO_STATE
        self.rewind(self.shared * cache.page_size)
        free_spans(self)

    cdef bint state_is_current(self) noexcept:
        return self.most_room == self.committed

    cdef tuple own_slots(self):
        cdef Amounts own = self.beyond(self.shared * self.cache.page_size)
        states = numpy.array([self.state] if self.state != NO_STATE else [], numpy.int32)
        slots = [copy_of_end(&self.slots, own.pages), array_of(&self.copies.pages)[1::2]]
        window = [copy_of_end(&self.window, own.window_pages), array_of(&self.copies.window_pages)[1::2]]
        return numpy.concatenate(slots), numpy.concatenate(window), states


@cython.final
cdef class Session:
    cdef Py_ssize_t resumable(self, object namespace, const uint32_t* tokens, Py_ssize_t limit, Position kv) noexcept:
        cdef Allocation parked = self.parked
        if parked is None or parked.namespace != namespace or kv.depth < parked.shared:
            return 0
        cdef LayeredCache cache = parked.cache
        while cache.store.at(kv.node).link.depth > parked.shared:
            kv.node = cache.store.at(kv.node).link.parent
        if kv.node != parked.node:
            return 0

        cdef Py_ssize_t same = parked.shared * cache.page_size
        same += mismatch(parked.tail.data, tokens + same, min(parked.committed, limit) - same)
        # A state cannot be rolled back, and window pages that have slid out are gone.
        if cache.states is not None and not (same == parked.committed and parked.state_is_current()):
            return 0
        if cache.window is not None:
            if first_in_window(parked) > cache.window.start_before(same // cache.page_size):
                return 0
        return same


cdef void free_spans(Allocation allocation) noexcept:
    span_free(&allocation.tail)
    span_free(&allocation.slots)
    span_free(&allocation.window)
    span_free(&allocation.scratch)
    span_free(&allocation.copies.pages)
    span_free(&allocation.copies.window_pages)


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


cdef inline bint can_hand_over(Allocation allocation) noexcept:
    """Not after an invalidation, which may have been of a copy."""
    cdef bint has_copies = allocation.copies.pages.length or allocation.copies.window_pages.length
    return has_copies and allocation.share_limit == NO_LIMIT


cdef bint can_donate_state(Allocation allocation) noexcept:
    """Only a state that is certain to stand at the node's end may be shared."""
    if allocation.node == ROOT or allocation.source_state != NO_STATE or not allocation.state_is_current():
        return False
    if allocation.share_limit != NO_LIMIT:
        return False
    at_node = allocation.committed == allocation.shared * allocation.cache.page_size
    return at_node and allocation.cache.states.slot_at(allocation.node) == NO_STATE


cdef void release_source_state(Allocation allocation) noexcept:
    if allocation.source_state != NO_STATE:
        allocation.cache.states.change_locks(allocation.node, -1)
        allocation.source_state = NO_STATE


cdef inline Py_ssize_t first_in_window(Allocation allocation) noexcept:
    return <Py_ssize_t>allocation.slots.length - <Py_ssize_t>allocation.window.length


cdef void slide_window(Allocation allocation) noexcept:
    """Forget the window pages that no later token reads. Shared ones are the tree's, and unlocked by now."""
    cdef LayeredCache cache = allocation.cache
    cdef Py_ssize_t first_kept = cache.window.start_before(allocation.committed // cache.page_size)
    cdef Py_ssize_t first = first_in_window(allocation), first_own = max(first, allocation.shared)
    if first_kept > first_own:
        cache.store.window_pool.give(allocation.window.data + (first_own - first), first_kept - first_own)
    if first_kept > first:
        free_copies(&allocation.copies.window_pages, cache.store.window_pool, first_kept)
        span_drop_front(&allocation.window, first_kept - first)


cdef object share(Allocation allocation, Py_ssize_t depth, bint checkpoint):
    """Put the pages up to `depth` in the tree and move the hold there. Returns the positions whose slot changed."""
    cdef LayeredCache cache = allocation.cache
    cdef Store store = cache.store
    cdef Py_ssize_t base = allocation.shared, pages = depth - base
    cdef uint32_t* slots = allocation.slots.data + base
    cdef uint32_t* window = NULL
    cdef Insertion insertion
    insertion.start, insertion.words, insertion.wide = allocation.node, allocation.tail.data, NULL
    insertion.slots, insertion.pages = slots, pages
    insertion.priority, insertion.state, insertion.window_pages = allocation.priority, NO_STATE, 0
    insertion.spare_pages = cache.pages_for(LIKELY_ANSWER)
    if cache.window is not None:
        window = allocation.window.data + (allocation.window.length - (allocation.slots.length - base))
        insertion.window_slots, insertion.window_pages = window, pages
    locate(cache, allocation.namespace, &insertion)
    checkpoint = checkpoint and insertion.cached_state == NO_STATE
    if checkpoint:
        insertion.state = allocation.state
        frees_source = allocation.source_state != NO_STATE and cache.states.part(allocation.node).locks == 1
        admit(cache, Amounts(0, 0, 1), Amounts(0, 0, -frees_source))
    span_reserve(&allocation.scratch, insertion.cached_pages + insertion.window_pages + 1)
    cdef uint32_t* kept = allocation.scratch.data
    cdef uint32_t* kept_window = kept + insertion.cached_pages
    compare(cache, &insertion, kept, kept_window)
    changed = new_slots(0 if allocation.stable else insertion.duplicates.count)
    if allocation.stable:
        span_reserve(&allocation.copies.pages, 2 * insertion.duplicates.count)
        span_reserve(&allocation.copies.window_pages, 2 * insertion.window_duplicates.count)
    cdef NodeId node = apply(cache, allocation.namespace, &insertion)

    if allocation.stable:
        keep_duplicates(slots, kept, insertion.duplicates, &allocation.copies.pages, base)
        keep_duplicates(window, kept_window, insertion.window_duplicates, &allocation.copies.window_pages, base)
    else:
        swap_duplicates(slots, kept, insertion.duplicates, store.pool, slots_data(changed), base)
        swap_duplicates(window, kept_window, insertion.window_duplicates, store.window_pool, NULL, 0)
    release_source_state(allocation)
    cache.hold(node)
    cache.let_go(allocation.node)
    allocation.node, allocation.shared = node, depth
    span_drop_front(&allocation.tail, pages * cache.page_size)
    if checkpoint:
        cache.states.change_locks(node, 1)
        allocation.source_state, allocation.state = allocation.state, NO_STATE
        free_up(cache, Amounts(0, 0, 1))
        allocation.grow(allocation.room, NULL, 0)
    join_nodes(allocation, base)
    return changed


cdef void join_nodes(Allocation allocation, Py_ssize_t old_depth) noexcept:
    """Undo the cuts that earlier commits and the sliding window left behind, so that decoding makes no long chain."""
    cdef LayeredCache cache = allocation.cache
    cdef Store store = cache.store
    cdef Py_ssize_t top = cache.window.start_before(old_depth) if cache.window is not None else old_depth
    cdef NodeId node = allocation.node
    cdef CacheNode* record
    cdef CacheNode* parent
    cdef bint joins
    while node != ROOT:
        record = store.at(node)
        parent = store.at(record.link.parent)
        if parent.link.depth < top:
            break
        joins = parent.link.depth - parent.link.length >= allocation.own_from or parent.created == record.created
        if joins and cache.host is not None:
            cache.host.part(node).joins_parent = True
        if not (joins and store.merge(node)):
            node = record.link.parent
