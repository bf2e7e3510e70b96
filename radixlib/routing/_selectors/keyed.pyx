"""Selectors that keep a key, or a prompt's beginning, on one worker."""

from collections import OrderedDict

import numpy
from sortedcontainers import SortedList

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from radixlib._core.kernels cimport mix
from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Charge, Worker
from radixlib.routing._index.prompts cimport digest_text


cdef uint64_t POINTS_PER_WORKER = 150
cdef uint64_t SLOT_MASK = (1 << 17) - 1  # a worker joins before the one that it replaces leaves, so slots pass 2**16


cdef class Ring(Selector):
    """A hash ring that depends on the workers' URLs alone. A point's low bits are its worker's slot."""

    cdef object points
    cdef const uint64_t[::1] flat  # the same points, for a search without Python calls
    cdef bint is_flat
    cdef Worker preferred          # for the current request; None if it has no key

    def __cinit__(self):
        self.points = SortedList()

    cdef int add(self, Pool pool, Worker worker) except -1:
        self.is_flat = False
        self.points.update(points_of(worker))
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        self.is_flat, self.preferred = False, None
        for point in points_of(worker):
            self.points.discard(point)
        return 0

    cdef Worker owner(self, Pool pool, uint64_t digest):
        """The first candidate clockwise."""
        if not self.is_flat:
            self.flat = numpy.fromiter(self.points, numpy.uint64)
            self.is_flat = True
        cdef Py_ssize_t count = self.flat.shape[0], low = 0, high = count, middle
        while low < high:
            middle = (low + high) // 2
            if self.flat[middle] | SLOT_MASK < digest:
                low = middle + 1
            else:
                high = middle
        for middle in range(low, low + count):
            worker = pool.slots[<int32_t>(self.flat[middle % count] & SLOT_MASK)]
            if worker is not None and (<Worker>worker).is_candidate:
                return <Worker>worker
        return None

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        return 0 if worker is self.preferred else 1 + worker.open_routes

    cdef Worker choose(self, Pool pool, Request request):
        self.prepare(pool, request)
        return self.preferred if self.preferred is not None else Selector.choose(self, pool, request)


cdef list points_of(Worker worker):
    cdef uint64_t digest = digest_text(worker.url), i
    return [mix(digest + i * 0x9E3779B97F4A7C15ULL) & ~SLOT_MASK | worker.slot for i in range(POINTS_PER_WORKER)]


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
        cdef Py_ssize_t length = max(1, <Py_ssize_t>(self.prefix_tokens * request.units_per_token))
        cdef Worker owner = self.owner(pool, request.prompt.digest_head(length))
        if pool.candidate_count < pool.size:
            total = 0
            for candidate in pool.candidates():
                total += (<Worker>candidate).open_routes
        if owner is not None and owner.open_routes <= self.load_factor * (total + 1) / pool.candidate_count:
            self.preferred = owner
        return 0


@cython.final
@cython.internal
cdef class Assignment:
    cdef Worker home
    cdef Worker standby  # takes the key while `home` cannot
    cdef double used_at


@cython.final
cdef class Manual(Selector):
    """Requests without a key go to `fallback`, which is told of everything."""

    cdef Selector fallback
    cdef str mode
    cdef double max_idle
    cdef int64_t max_keys
    cdef object assignments  # by the key's digest, the least recently used first
    cdef dict key_counts     # by worker

    # For the current request.
    cdef object key
    cdef Worker preferred

    def __cinit__(self, Selector fallback not None, str mode not None, double max_idle, int64_t max_keys):
        self.fallback, self.mode, self.max_idle, self.max_keys = fallback, mode, max_idle, max_keys
        self.block_size, self.max_size, self.runs_python = fallback.block_size, fallback.max_size, fallback.runs_python
        self.estimates, self.prefill_rate = fallback.estimates, fallback.prefill_rate
        self.assignments, self.key_counts = OrderedDict(), {}

    cdef int add(self, Pool pool, Worker worker) except -1:
        self.fallback.add(pool, worker)
        self.key_counts[worker] = 0
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        self.fallback.remove(pool, worker)
        self.key_counts.pop(worker, None)
        return 0

    cdef void changed(self, Pool pool, Worker worker) noexcept:
        self.fallback.changed(pool, worker)

    cdef void prefilled(self, Pool pool, Worker worker, const Charge* charge, int64_t cached) noexcept:
        self.fallback.prefilled(pool, worker, charge, cached)

    cdef int look_up(self, Pool pool, Request request) except -1:
        cdef Assignment assignment
        self.key = self.preferred = None
        if not request.routing_key:
            return 0
        self.forget(pool.guard.now - self.max_idle, self.max_keys)
        self.key = digest_text(request.routing_key)
        assignment = self.assignments.get(self.key)
        if assignment is not None and assignment.home.is_candidate:
            self.preferred = assignment.home
        elif assignment is not None and assignment.standby is not None and assignment.standby.is_candidate:
            self.preferred = assignment.standby
        return 0

    cdef int prepare(self, Pool pool, Request request) except -1:
        self.look_up(pool, request)
        return self.fallback.prepare(pool, request)

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        if self.key is None:
            return self.fallback.score(pool, request, worker)
        if worker is self.preferred:
            return 0
        if self.mode == "min_group":
            return 1 + self.key_counts.get(worker, 0)
        return 1 + (worker.open_routes if self.mode == "min_load" else 0)

    cdef Worker choose(self, Pool pool, Request request):
        self.look_up(pool, request)
        if self.key is None:
            return self.fallback.choose(pool, request)
        if self.preferred is None and self.mode != "random":
            return Selector.choose(self, pool, request)
        # The fallback's `routed` would otherwise act on what it worked out for an earlier request.
        self.fallback.prepare(pool, request)
        if self.preferred is not None:
            return self.preferred
        return <Worker>pool.candidates()[pool.guard.random_below(pool.candidate_count)]

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        cdef Assignment assignment
        self.fallback.routed(pool, request, worker)
        if self.key is None:
            return 0
        assignment = self.assignments.get(self.key)
        if assignment is None:
            assignment = self.assignments[self.key] = Assignment()
        self.assignments.move_to_end(self.key)
        assignment.used_at = pool.guard.now
        if self.preferred is None:
            self.count_keys(assignment, -1)
            if assignment.standby is not None and assignment.standby.pool is not None:
                assignment.home, assignment.standby = assignment.standby, worker
            elif assignment.home is not None and assignment.home.pool is not None:
                assignment.standby = worker
            else:
                assignment.home, assignment.standby = worker, None
            self.count_keys(assignment, 1)
            self.forget(pool.guard.now - self.max_idle, self.max_keys)
        return 0

    cdef int count_keys(self, Assignment assignment, int change) except -1:
        for worker in (assignment.home, assignment.standby):
            if worker in self.key_counts:
                self.key_counts[worker] += change
        return 0

    cdef int forget(self, double used_before, int64_t keep) except -1:
        cdef Assignment oldest
        while self.assignments:
            key = next(iter(self.assignments))
            oldest = self.assignments[key]
            if oldest.used_at >= used_before and len(self.assignments) <= keep:
                break
            del self.assignments[key]
            self.count_keys(oldest, -1)
        return 0
