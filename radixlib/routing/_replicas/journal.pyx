"""Recording a router's own routes for its peers."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport UINT32_MAX, int64_t, uint32_t

from radixlib._core.memory cimport deallocate, reallocate
from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.sticky_keys cimport StickyKeys
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.sent cimport SentIndex
from radixlib.routing._replicas.wire cimport (
    ANSWERED,
    COUNTS,
    DROPPED,
    END,
    FIRST_TOKEN,
    MAX_LISTED,
    OPEN_ROUTES,
    START,
    TAG,
    UNSTREAMED,
    WITHDRAWN,
    End,
    EngineCounts,
    FirstToken,
    RecordHead,
    RouteFacts,
    Start,
    Tag,
    as_seconds,
)


cdef size_t MAX_UNTAKEN_BYTES = 16 << 20
# Seconds between lists of the open routes. They make up for lost batches, and show that the replica is alive.
cdef double LIST_INTERVAL = 1


@cython.final
cdef class Journal(Recorder):
    """A route must not fail for its record's sake, so one that there is no memory for is lost."""

    def __cinit__(self):
        self.writer, self.listed_at, self.used = Writer(), -INFINITY, 1

    def __dealloc__(self):
        deallocate(self.entries)

    cdef void started(self, Pool pool, Worker worker, Charge* charge, Request request) noexcept:
        cdef SentIndex sent = pool.index.sent
        cdef StickyKeys keys = pool.selector.sticky_keys
        cdef Start* record
        cdef Tag* tag
        self.routes += 1
        pool.share.routed(charge.started)
        cdef RouteFacts route = RouteFacts(self.routes, worker.digest, clamped(charge.tokens), clamped(charge.uncached))
        try:
            charge.journal_entry = add_entry(self, route)
            make_room(self)
            if charge.is_unstreamed:
                (<End*>self.writer.add(UNSTREAMED, sizeof(End))).number = route.number
            if charge.tag:
                tag = <Tag*>self.writer.add(TAG, sizeof(Tag))
                tag.number, tag.tag = route.number, charge.tag
                tag.tail, tag.length = request.text.tail, request.text.length
            if sent is None or not sent.symbols.count:
                record = <Start*>self.writer.add(START, sizeof(Start))
            else:
                record = <Start*>self.writer.add_with_prompt(START, sizeof(Start), sent.to_share(), sent.space)
            record.route = route
            if keys is not None and keys.latest is not None:
                self.writer.add_sticky_key(keys.latest, charge.started)
        except MemoryError:
            self.listed_at = -INFINITY

    cdef void prefilled(self, const Charge* charge, int64_t cached, double waited) noexcept:
        cdef FirstToken* record
        if not charge.journal_entry:
            return
        self.entries[charge.journal_entry].has_first_token = True
        try:
            make_room(self)
            record = <FirstToken*>self.writer.add(FIRST_TOKEN, sizeof(FirstToken))
            record.number, record.waited = self.entries[charge.journal_entry].route.number, as_seconds(waited)
            record.cached = UINT32_MAX if cached < 0 else clamped(cached)
        except MemoryError:
            self.listed_at = -INFINITY

    cdef void counted(self, const Charge* charge, int64_t prompt_tokens, int64_t cached) noexcept:
        cdef EngineCounts* record
        if not charge.journal_entry:
            return
        try:
            make_room(self)
            record = <EngineCounts*>self.writer.add(COUNTS, sizeof(EngineCounts))
            record.number = self.entries[charge.journal_entry].route.number
            record.prompt, record.cached = <uint32_t>prompt_tokens, <uint32_t>cached
        except MemoryError:
            self.listed_at = -INFINITY

    cdef void ended(self, const Charge* charge, bint was_served, bint was_answered) noexcept:
        cdef End* record
        if not charge.journal_entry:
            return
        cdef RouteFacts* route = &self.entries[charge.journal_entry].route
        try:
            make_room(self)
            record = <End*>self.writer.add(END, sizeof(End))
            record.number = route.number
            record.head.detail = ANSWERED if was_answered else DROPPED if was_served else WITHDRAWN
        except MemoryError:
            self.listed_at = -INFINITY
        route.number, route.worker, self.first_free = 0, self.first_free, charge.journal_entry
        self.open_count -= 1

    cdef void named(self, uint64_t name, uint64_t worker) noexcept:
        try:
            make_room(self)
            self.writer.add_name(name, worker)
        except MemoryError:
            self.listed_at = -INFINITY

    cdef bytes take(self, uint64_t name, uint64_t sender, double now):
        if now >= self.listed_at + LIST_INTERVAL and (self.writer.size or self.open_count):
            list_open_routes(self)
            self.listed_at = now
        if not self.writer.size:
            return b""
        cdef bytes batch = self.writer.finish(name, sender, self.batches + 1)
        self.batches += 1
        return batch


cdef inline uint32_t clamped(int64_t tokens) noexcept:
    return min(tokens, <int64_t>UINT32_MAX - 1)


cdef inline void make_room(Journal journal) noexcept:
    if journal.writer.size > MAX_UNTAKEN_BYTES:
        journal.writer.drop_older_half()
        journal.listed_at = -INFINITY


cdef int32_t add_entry(Journal journal, RouteFacts route) except -1:
    """0 past the limit: peers then drop the route at the next list."""
    cdef int32_t entry = journal.first_free
    if entry:
        journal.first_free = journal.entries[entry].route.worker
    elif journal.used > MAX_LISTED:
        return 0
    else:
        if journal.used >= journal.capacity:
            journal.entries = <Listed*>reallocate(journal.entries, (2 * journal.used + 16) * sizeof(Listed))
            journal.capacity = 2 * journal.used + 16
        entry = journal.used
        journal.used += 1
    journal.entries[entry] = Listed(route, False)
    journal.open_count += 1
    return entry


cdef int list_open_routes(Journal journal) except -1:
    cdef size_t size = sizeof(RecordHead) + journal.open_count * sizeof(Listed)
    cdef Listed* listed = <Listed*>(<RecordHead*>journal.writer.add(OPEN_ROUTES, size) + 1)
    cdef int32_t entry
    for entry in range(1, journal.used):
        if journal.entries[entry].route.number:
            listed[0] = journal.entries[entry]
            listed += 1
    return 0
