"""CacheManager: the prefix cache together with its slots, handed out as leases."""

cimport cython
from libc.stdint cimport INT32_MAX, INT64_MAX, INT64_MIN

from radixlib._core.arguments cimport brief, check_flag, check_int, check_namespace
from radixlib._core.ids cimport MAX_LENGTH, copy_slots
from radixlib.cache._cache.layered cimport Amounts, LayeredCache
from radixlib.cache._leases.allocation cimport Session
from radixlib.cache._leases.lease_table cimport LeaseTable, Terms
from radixlib.cache._leases.room cimport available
from radixlib.cache._store.slot_pool cimport SlotPool
from radixlib.cache._store.store cimport Store
from radixlib.cache.lease cimport Lease
from radixlib.cache.view cimport CacheView, hand_out_events, hand_out_transfers

from radixlib.errors import LockError, RadixError


cdef struct Vacancies:
    Amounts free
    Amounts available


cdef class CacheManager:
    """CacheManager(capacity, page_size=1, eviction='lru', first_slot=0, *, window=None, window_capacity=None, \
recurrent=False, state_capacity=None, host=None, sharing=True, events=False, stable_slots=True)\n--\n
    A prefix cache over `capacity` tokens of KV, in consecutive slots from `first_slot`.

    A slot that a lease was given stays in its place until the release, so a block table is only ever appended to.
    `stable_slots=False` saves the memory of duplicate pages, for an engine that rewrites what `commit` has changed.

    The other options are those of `RadixCache`. A window needs `window_capacity` (tokens), and recurrent state
    needs `state_capacity` (states); those pools number their slots from `first_slot` too.
    """

    cdef LeaseTable table
    cdef CacheView view
    cdef object __weakref__

    def __init__(self, capacity, page_size=1, eviction="lru", first_slot=0, *, window=None, window_capacity=None,
                 recurrent=False, state_capacity=None, host=None, sharing=True, events=False, stable_slots=True):
        cdef LayeredCache cache = LayeredCache(page_size, eviction, window, recurrent, host, sharing, events)
        cdef Store store = cache.store
        cdef Py_ssize_t first = check_int(first_slot, "first_slot", 0, INT32_MAX)
        if (window is None) != (window_capacity is None):
            raise ValueError("window and window_capacity must be given together")
        if (cache.states is None) != (state_capacity is None):
            raise ValueError("recurrent=True and state_capacity must be given together")
        store.managed = True
        store.pool = new_pool(capacity, "capacity", cache.page_size, first)
        if window is not None:
            store.window_pool = new_pool(window_capacity, "window_capacity", cache.page_size, first)
        if cache.states is not None:
            store.state_pool = new_pool(state_capacity, "state_capacity", 1, first)
        cdef CacheView view = CacheView.__new__(CacheView)
        view.cache = cache
        cdef LeaseTable table = LeaseTable(cache, check_flag(stable_slots, "stable_slots"))
        with cython.critical_section(self):
            if self.table is not None:
                raise RadixError("this CacheManager is initialised already; reset() empties it")
            self.view, self.table = view, table

    def acquire(self, tokens, namespace=None, *, priority=0, count=True, max_cached=None, allocate=None, headroom=0,
                session=None, lookahead=0):
        """Match, lock, evict and allocate for one request. Returns its `Lease`.

        At most `max_cached` tokens come from the cache. With `allocate`, only that many tokens after the cached ones
        get slots now, and the rest through `Lease.reserve`. `lookahead` adds room for that many more, also beyond the
        prompt. `headroom` tokens must stay available afterwards. `session`, any hashable, keeps the pages between the
        turns of a conversation.

        Raises `CapacityError` if there is no room. Nothing is then evicted or counted, except that with a `write_back`
        host the call may have started the copies that will make the room.
        """
        cdef Terms terms
        terms.priority = check_int(priority, "priority", INT64_MIN + 1, INT64_MAX)
        terms.count = check_flag(count, "count")
        terms.max_cached = INT64_MAX if max_cached is None else check_int(max_cached, "max_cached")
        terms.allocate = INT64_MAX if allocate is None else check_int(allocate, "allocate")
        terms.lookahead = check_int(lookahead, "lookahead", 0, MAX_LENGTH)
        terms.headroom = check_int(headroom, "headroom", 0, 2**60)
        if namespace is not None:
            namespace = check_namespace(namespace)
        cdef Lease lease = Lease.__new__(Lease)
        cdef LeaseTable table = enter(self)
        try:
            if session is not None:
                lease.session = session_for_turn(table, session)
            read_prompt(table.cache, tokens)
            lease.table, lease.resets = table, table.resets
            lease.allocation = table.acquire(namespace, terms, lease.session, &lease.branch_len)
            lease.cached_len = lease.allocation.committed
            return lease
        except BaseException:
            if lease.session is not None and lease.session.parked is None:
                table.sessions.pop(session, None)
            raise
        finally:
            table.cache.leave()

    def release_session(self, session):
        """End a session and give back what it keeps, once its open lease is released. Unknown ones are ignored."""
        cdef LeaseTable table = ready(self)
        if table.in_call():  # from a finalizer, as in `Lease.release`
            ended = table.sessions.pop(hashable(session), None)
            if ended is not None:
                table.put_off.append((None, ended))
            return
        table.enter()
        try:
            ended = table.sessions.pop(hashable(session), None)
            if ended is not None:
                table.end_session(ended)
        finally:
            table.cache.leave()

    def load_back(self, tokens, namespace=None):
        """Start to load the part of this prompt that is on the host only, unless that is under way.

        Returns by how many tokens `cached_len` will grow once the transfer completes: 0 means that there is nothing
        to wait for. Raises `CapacityError` if there is no room.
        """
        namespace = check_namespace(namespace)
        cdef LeaseTable table = enter(self)
        try:
            read_prompt(table.cache, tokens)
            return table.load_back(namespace)
        finally:
            table.cache.leave()

    def evict(self, num_tokens):
        """Evict ahead of need, so that write-backs overlap with other work. `acquire` evicts by itself."""
        cdef Py_ssize_t tokens = check_int(num_tokens, "num_tokens")
        cdef LayeredCache cache = enter(self).cache
        try:
            cache.store.order.consult()
            cache.evict(Amounts(cache.pages_for(tokens), 0, 0))
        finally:
            cache.leave()

    def invalidate(self, slots):
        """Take the pages in these slots, and all that was computed from them, out of every later match.

        Open leases go on reading such pages, but share nothing that follows them. A page is freed once no lease or
        transfer holds it, and a session that kept one keeps nothing. Slots that are not in use are ignored.
        """
        cdef LeaseTable table = enter(self)
        try:
            table.cache.slots.read(slots, True)
            table.invalidate(copy_slots(table.cache.slots.data, table.cache.slots.length))
        finally:
            table.cache.leave()

    def take_transfers(self):
        """The transfers started since the last call, oldest first. What they free goes back to the manager."""
        cdef LayeredCache cache = enter(self).cache
        try:
            return hand_out_transfers(cache)
        finally:
            cache.leave()

    def take_events(self):
        """The KV events since the last call, oldest first. There are none unless `events=True`."""
        cdef LayeredCache cache = enter(self).cache
        try:
            return hand_out_events(cache)
        finally:
            cache.leave()

    @property
    def cache(self):
        """A read-only `CacheView`: `peek`, sizes, `stats` and `check`."""
        ready(self)
        return self.view

    @property
    def capacity(self):
        """Tokens of KV, rounded down to whole pages."""
        return ready(self).cache.store.pool.capacity * self.table.cache.page_size

    @property
    def free_size(self):
        """Tokens of KV that nothing uses."""
        return vacancies(self).free.pages * self.table.cache.page_size

    @property
    def available_size(self):
        """Tokens of KV that are free or evictable."""
        return vacancies(self).available.pages * self.table.cache.page_size

    @property
    def window_free_size(self):
        """Tokens of window KV that nothing uses."""
        return vacancies(self).free.window_pages * self.table.cache.page_size

    @property
    def window_available_size(self):
        """Tokens of window KV that are free or evictable."""
        return vacancies(self).available.window_pages * self.table.cache.page_size

    @property
    def state_free_count(self):
        """State slots that nothing uses."""
        return vacancies(self).free.states

    @property
    def state_available_count(self):
        """State slots that are free or evictable."""
        return vacancies(self).available.states

    def check(self):
        """Check the cache, and that every slot of every pool has exactly one owner. Raises `RadixError` if not."""
        cdef LeaseTable table = enter(self)
        try:
            table.check()
        finally:
            table.cache.leave()

    def reset(self):
        """Empty the cache, void all leases and sessions, and free every slot but those of handed-out transfers."""
        cdef LeaseTable table = enter(self)
        try:
            table.reset()
        finally:
            table.cache.leave()

    def __reduce__(self):
        raise TypeError("a CacheManager cannot be copied or pickled: each slot must have one owner")

    def __repr__(self):
        if self.table is None or self.table.in_call():
            return object.__repr__(self)
        return (
            f"<{type(self).__name__} of {self.capacity:,} tokens in pages of {self.table.cache.page_size}: "
            f"{self.free_size:,} free, {self.view.total_size:,} cached, {self.available_size:,} available>"
        )


cdef SlotPool new_pool(object size, str name, Py_ssize_t unit, Py_ssize_t first):
    return SlotPool(check_int(size, name, unit, (2**31 - first + 1) * unit - 1) // unit, first)


cdef inline LeaseTable ready(CacheManager manager):
    if manager.table is None:
        raise RadixError("this CacheManager was not initialised")
    return manager.table


cdef inline LeaseTable enter(CacheManager manager):
    cdef LeaseTable table = ready(manager)
    table.enter()
    return table


cdef inline int read_prompt(LayeredCache cache, object tokens) except -1:
    return cache.tokens.read(tokens, False) if cache.store.order.runs_user_code else cache.tokens.borrow_wide(tokens)


cdef Vacancies vacancies(CacheManager manager) except *:
    cdef LayeredCache cache = enter(manager).cache
    cdef Store store = cache.store
    cdef Amounts free = Amounts(store.pool.free_count(), store.window_pool.free_count(), store.state_pool.free_count())
    cdef Vacancies now = Vacancies(free, available(cache))
    cache.leave()
    return now


cdef object hashable(object session):
    try:
        hash(session)
    except TypeError:
        raise TypeError(f"session must be hashable, not {brief(session)}") from None
    return session


cdef Session session_for_turn(LeaseTable table, object key):
    cdef Session session = table.sessions.setdefault(hashable(key), Session())
    if session.in_turn:
        raise LockError(f"session {brief(key)} already has an open lease")
    return session
