"""The table that keeps routing keys on their workers."""

from collections import OrderedDict

cimport cython


# Each use of a key frees at most this many expired ones, so that the first request after a lull does not pay for all.
cdef int EXPIRIES_PER_USE = 16


@cython.final
cdef class Assignment:
    pass


@cython.final
cdef class StickyKeys:
    def __cinit__(self, double max_idle, int64_t max_keys):
        self.max_idle, self.max_keys = max_idle, max_keys
        self.assignments, self.counts = OrderedDict(), {}

    cdef Assignment find(self, uint64_t key, double now):
        cdef Assignment assignment = self.assignments.get(key)
        return assignment if assignment is not None and assignment.used_at >= now - self.max_idle else None

    cdef Assignment use(self, uint64_t key, double now):
        cdef Assignment assignment = self.assignments.get(key), oldest
        if assignment is None:
            assignment = self.assignments[key] = Assignment()
            assignment.key = key
        else:
            self.assignments.move_to_end(key)
            if assignment.used_at < now - self.max_idle:
                self.assign(assignment, None, None, assignment.moves)
        assignment.used_at = now
        for _ in range(EXPIRIES_PER_USE):
            oldest = next(iter(self.assignments.values()))
            if oldest.used_at >= now - self.max_idle and len(self.assignments) <= self.max_keys:
                break
            del self.assignments[oldest.key]
            self.assign(oldest, None, None, 0)
        return assignment

    cdef Assignment restore(self, uint64_t key, double used_at):
        cdef Assignment assignment = self.assignments.get(key)
        if assignment is None and len(self.assignments) < self.max_keys:
            assignment = self.assignments[key] = Assignment()
            assignment.key, assignment.used_at = key, used_at
            self.assignments.move_to_end(key, last=False)
        return assignment

    cdef int assign(self, Assignment assignment, Worker home, Worker standby, uint32_t moves) except -1:
        count(self, assignment, -1)
        assignment.home, assignment.standby, assignment.moves = home, standby, moves
        return count(self, assignment, 1)


cdef int count(StickyKeys keys, Assignment assignment, int change) except -1:
    for worker in (assignment.home, assignment.standby):
        if worker in keys.counts:
            keys.counts[worker] += change
    return 0
