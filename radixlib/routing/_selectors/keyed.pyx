"""Selectors that keep a key, or a prompt's beginning, on one worker."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memmove

from radixlib._core.kernels cimport mix
from radixlib._core.memory cimport deallocate, reallocate
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.sticky_keys cimport Assignment, StickyKeys
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.prompts cimport digest_text


cdef uint64_t POINTS_PER_WORKER = 150
cdef uint64_t SLOT_MASK = (1 << 17) - 1  # a worker joins before the one that it replaces leaves, so slots pass 2**16


cdef enum:
    ARCS = 1024
    ARC_SHIFT = 54


# The points of one stretch of the ring, in order. A join or a leave moves only the points of the arcs that it touches.
cdef struct Arc:
    uint64_t* points
    uint32_t count
    uint32_t capacity


cdef class Ring(Selector):
    """A hash ring that depends on the workers' URLs alone. A point's low bits are its worker's slot."""

    cdef Arc arcs[ARCS]
    cdef Worker preferred  # for the current request; None if it has no key

    def __dealloc__(self):
        for arc in range(ARCS):
            deallocate(self.arcs[arc].points)

    cdef int add(self, Pool pool, Worker worker) except -1:
        cdef uint64_t digest = digest_text(worker.url), point, i
        try:
            for i in range(POINTS_PER_WORKER):
                point = point_of(digest, i, worker.slot)
                add_point(&self.arcs[point >> ARC_SHIFT], point)
        except MemoryError:
            self.remove(pool, worker)
            raise
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        cdef uint64_t digest = digest_text(worker.url), point, i
        self.preferred = None
        for i in range(POINTS_PER_WORKER):
            point = point_of(digest, i, worker.slot)
            discard_point(&self.arcs[point >> ARC_SHIFT], point)
        return 0

    cdef Worker owner(self, Pool pool, uint64_t digest):
        """The first candidate clockwise."""
        cdef size_t first = digest >> ARC_SHIFT, number, i
        cdef uint32_t start = points_below(&self.arcs[first], digest & ~SLOT_MASK)
        cdef Arc* arc
        for number in range(first, first + ARCS + 1):
            arc = &self.arcs[number % ARCS]
            for i in range(start, arc.count):
                worker = pool.slots[<int32_t>(arc.points[i] & SLOT_MASK)]
                if worker is not None and (<Worker>worker).is_candidate:
                    return <Worker>worker
            start = 0
        return None

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return 0 if worker is self.preferred else 1 + worker.open_routes

    cdef Worker choose(self, Pool pool, Request request):
        self.prepare(pool, request)
        return self.preferred if self.preferred is not None else Selector.choose(self, pool, request)


cdef inline uint64_t point_of(uint64_t url_digest, uint64_t number, int32_t slot) noexcept:
    return mix(url_digest + number * 0x9E3779B97F4A7C15ULL) & ~SLOT_MASK | slot


cdef uint32_t points_below(const Arc* arc, uint64_t point) noexcept:
    cdef uint32_t low = 0, high = arc.count, middle
    while low < high:
        middle = (low + high) // 2
        if arc.points[middle] < point:
            low = middle + 1
        else:
            high = middle
    return low


cdef int add_point(Arc* arc, uint64_t point) except -1:
    if arc.count == arc.capacity:
        arc.points = <uint64_t*>reallocate(arc.points, (2 * arc.capacity + 3) * sizeof(uint64_t))
        arc.capacity = 2 * arc.capacity + 3
    cdef uint32_t place = points_below(arc, point)
    memmove(arc.points + place + 1, arc.points + place, (arc.count - place) * sizeof(uint64_t))
    arc.points[place] = point
    arc.count += 1
    return 0


cdef void discard_point(Arc* arc, uint64_t point) noexcept:
    cdef uint32_t place = points_below(arc, point)
    if place < arc.count and arc.points[place] == point:
        arc.count -= 1
        memmove(arc.points + place, arc.points + place + 1, (arc.count - place) * sizeof(uint64_t))


@cython.final
cdef class ConsistentHashing(Ring):
    cdef int prepare(self, Pool pool, Request request) except -1:
        self.preferred = self.owner(pool, digest_text(request.routing_key)) if request.routing_key else None
        return 0


@cython.final
cdef class PrefixHash(Ring):
    cdef int64_t prefix_tokens
    cdef double load_factor

    def __cinit__(self, int64_t prefix_tokens, double load_factor):
        self.prefix_tokens, self.load_factor = prefix_tokens, load_factor

    cdef int prepare(self, Pool pool, Request request) except -1:
        cdef int64_t total = pool.open_routes
        self.preferred = None
        if not request.prompt.length:
            return 0
        cdef double units_per_token = 1 if request.prompt.text is None else pool.settings.chars_per_token
        cdef Py_ssize_t length = max(1, <Py_ssize_t>(self.prefix_tokens * units_per_token))
        cdef Worker owner = self.owner(pool, request.prompt.digest_head(length))
        if pool.candidate_count < pool.size:
            total = 0
            for candidate in pool.candidates():
                total += (<Worker>candidate).open_routes
        if owner is not None and owner.open_routes <= self.load_factor * (total + 1) / pool.candidate_count:
            self.preferred = owner
        return 0


@cython.final
cdef class Manual(Selector):
    """Requests without a key go to `fallback`, which is told of everything."""

    cdef Selector fallback
    cdef str mode

    # For the current request.
    cdef bint has_key
    cdef uint64_t key
    cdef Worker preferred

    def __cinit__(self, Selector fallback not None, str mode not None, double max_idle, int64_t max_keys):
        self.fallback, self.mode, self.sticky_keys = fallback, mode, StickyKeys(max_idle, max_keys)
        self.block_size, self.max_size, self.runs_python = fallback.block_size, fallback.max_size, fallback.runs_python
        self.estimates, self.prefill_rate = fallback.estimates, fallback.prefill_rate

    cdef int add(self, Pool pool, Worker worker) except -1:
        self.fallback.add(pool, worker)
        self.sticky_keys.counts[worker] = 0
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        self.fallback.remove(pool, worker)
        self.sticky_keys.counts.pop(worker, None)
        return 0

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        self.fallback.changed(pool, worker)

    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1:
        return self.fallback.routed_by_peer(pool, worker, charge)

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        self.fallback.prefilled(pool, worker, charge, cached)

    cdef int look_up(self, Pool pool, Request request) except -1:
        self.has_key, self.preferred = bool(request.routing_key), None
        if not self.has_key:
            return 0
        self.key = digest_text(request.routing_key)
        cdef Assignment assignment = self.sticky_keys.find(self.key, pool.guard.now)
        if assignment is not None and assignment.home.is_candidate:
            self.preferred = assignment.home
        elif assignment is not None and assignment.standby is not None and assignment.standby.is_candidate:
            self.preferred = assignment.standby
        return 0

    cdef inline bint delegates(self) noexcept:
        return not self.has_key or (self.preferred is None and self.mode == "delegate")

    cdef int prepare(self, Pool pool, Request request) except -1:
        self.look_up(pool, request)
        return self.fallback.prepare(pool, request)

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        if self.delegates():
            return self.fallback.score(pool, request, worker)
        if worker is self.preferred:
            return 0
        if self.mode == "min_group":
            return 1 + self.sticky_keys.counts.get(worker, 0)
        return 1 + (worker.open_routes if self.mode == "min_load" else 0)

    cdef Worker choose(self, Pool pool, Request request):
        self.look_up(pool, request)
        if self.delegates():
            return self.fallback.choose(pool, request)
        if self.preferred is None and self.mode != "random":
            return Selector.choose(self, pool, request)
        # The fallback's `routed` would otherwise act on what it worked out for an earlier request.
        self.fallback.prepare(pool, request)
        if self.preferred is not None:
            return self.preferred
        return <Worker>pool.candidates()[pool.guard.random_below(pool.candidate_count)]

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        self.fallback.routed(pool, request, worker)
        self.sticky_keys.latest = None
        if not self.has_key:
            return 0
        cdef Assignment assignment = self.sticky_keys.use(self.key, pool.guard.now)
        self.sticky_keys.latest = assignment
        if self.preferred is not None:
            return 0
        for earlier in (assignment.standby, assignment.home):
            if earlier is not None and (<Worker>earlier).pool is not None:
                return self.sticky_keys.assign(assignment, earlier, worker, assignment.moves + 1)
        return self.sticky_keys.assign(assignment, worker, None, assignment.moves + 1)
