"""Puts a cache together from its options, and runs what spans all of its layers."""

import numpy

cimport cython

from radixlib._core.arguments cimport brief, check_flag, check_int
from radixlib._core.ids cimport MAX_LENGTH, SLOT_BITS, TOKEN_BITS, copy_slots, new_slots, slots_data
from radixlib._core.tree cimport NO_NODE
from radixlib.cache._layers.host_eviction cimport evict_to_host
from radixlib.cache._layers.transfers cimport detach_transfers, detached_slots, prepare_reset
from radixlib.cache._store.slot_pool cimport SlotPool

from radixlib.cache.eviction import order_for
from radixlib.cache.host_tier import COPY_THRESHOLDS, HostTier
from radixlib.errors import RadixError


@cython.final
cdef class LayeredCache:
    def __cinit__(self, page_size, eviction, window, recurrent, host, sharing, events):
        self.page_size = check_int(page_size, "page_size", 1, MAX_LENGTH)
        self.sharing = check_flag(sharing, "sharing")
        self.tokens = Ids("tokens", TOKEN_BITS)
        self.slots = Ids("slots", SLOT_BITS)
        self.window_slots = Ids("window_slots", SLOT_BITS)
        self.store = Store(self.page_size, order_for(eviction))
        if window is not None:
            self.window = Window(check_int(window, "window", 1, 2**40))
            self.store.add_layer(self.window)
        if check_flag(recurrent, "recurrent"):
            self.states = States()
            self.store.add_layer(self.states)
        if host is not None:
            if not isinstance(host, HostTier):
                raise TypeError(f"host must be a HostTier, not {brief(host)}")
            capacity = check_int(host.capacity, "the host's capacity", self.page_size, self.page_size * 2**31)
            self.host = Host(capacity // self.page_size, COPY_THRESHOLDS[host.write_policy])
            self.store.add_layer(self.host)
        if check_flag(events, "events"):
            self.event_log = EventLog()
            self.store.add_layer(self.event_log)

    cdef int enter(self) except -1:
        return self.store.mutex.acquire()

    cdef void leave(self) noexcept:
        self.tokens.release()
        self.slots.release()
        self.store.mutex.release()

    cdef int frame(self, NodeId node) except -1:
        return self.window.frame(node) if self.window is not None else 0

    cdef Py_ssize_t hold(self, NodeId node) noexcept:
        if self.window is not None:
            self.window.change_locks(node, 1)
        return -self.store.pin(node)

    cdef Py_ssize_t let_go(self, NodeId node) noexcept:
        if self.window is not None:
            self.window.change_locks(node, -1)
        return self.store.unpin(node)

    cdef int evict(self, Amounts wanted) except -1:
        cdef Store store = self.store
        # Slots that a host eviction left waiting for the caller count as freed by this call.
        cdef Py_ssize_t window_goal = wanted.window_pages + store.managed * store.window_pool.free_count()
        cdef Py_ssize_t state_goal = wanted.states + store.managed * store.state_pool.free_count()
        cdef Py_ssize_t count, pages = min(wanted.pages, store.evictable_pages)
        cdef NodeId victim
        if pages > 0:
            if store.outlet == NULL:
                store.pool.reserve(store.pool.free_count() + pages)
            store.order.begin()
        if pages > 0 and self.host is not None:
            evict_to_host(self.host, pages)
        else:
            while pages > 0:
                victim = store.victim()
                if victim == NO_NODE:
                    break
                store.tree.warm(victim)
                count = min(pages, store.order.expendable(victim))
                store.drop(victim, count)
                pages -= count
        if self.window is not None:
            self.window.evict(window_goal - store.window_pool.free_count())
        if self.states is not None:
            self.states.evict(state_goal - store.state_pool.free_count())
        return 0

    cdef int reset(self) except -1:
        cdef Store store = self.store
        cdef list kept = [], kept_on_host = []
        if self.host is not None:
            kept, kept_on_host = prepare_reset(self.host)
        if store.managed:
            store.pool.refill(kept)
            store.window_pool.refill(None)
            store.state_pool.refill(None)
        else:
            freed = joined(store.slot_arrays())
            if kept:
                freed = freed[~numpy.isin(freed, joined(kept))]
            window_slots = joined(self.window.slot_arrays() if self.window is not None else [])
            states = joined(self.states.slot_arrays() if self.states is not None else [])
            store.pool.reserve(store.pool.free_count() + len(freed))
            give_all(store.pool, freed)
            give_all(store.window_pool, window_slots)
            give_all(store.state_pool, states)
        if self.host is not None:
            self.host.pool.refill(kept_on_host)
            detach_transfers(self.host)
        store.clear()
        return 0

    cdef int check(self) except -1:
        cdef Store store = self.store
        cdef list in_transfer = [], kept_on_host
        store.check()
        if self.host is not None:
            in_transfer, kept_on_host = detached_slots(self.host)
            self.host.pool.check(self.host.slot_arrays() + kept_on_host, "host slots")
        if not store.managed:  # a manager's check knows every owner, and every slot that there is
            check_distinct(store.slot_arrays() + in_transfer, store.pool, "slot")
            if self.window is not None:
                check_distinct(self.window.slot_arrays(), store.window_pool, "window slot")
            if self.states is not None:
                check_distinct(self.states.slot_arrays(), store.state_pool, "state")
        return 0


cdef object joined(list arrays):
    return numpy.concatenate([new_slots(0), *arrays])


cdef int check_distinct(list held, SlotPool freed, str name) except -1:
    slots = joined([*held, copy_slots(freed.returned, freed.returned_count)])
    slots.sort()
    repeated = slots[1:][slots[1:] == slots[:len(slots) - 1]]
    if len(repeated):
        raise RadixError(f"{name} {repeated[0]} has two owners: it was given to the cache while the cache held it")
    return 0


cdef inline void give_all(SlotPool pool, object slots) noexcept:
    pool.give(slots_data(slots), len(slots))
