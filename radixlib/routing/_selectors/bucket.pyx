"""The selector of `bucket`: each worker takes one range of prompt lengths."""

from bisect import bisect_left, bisect_right
from collections import deque

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t

from radixlib.routing._fleet.pool cimport Pool, Request, Selector
from radixlib.routing._fleet.worker cimport Charge, Worker


# Until there is traffic to go by, the ranges are equal slices of this many tokens, and the last is unbounded.
cdef int64_t FIRST_SPAN = 1024
cdef Py_ssize_t MAX_REMEMBERED = 16384
# A length also belongs to a later range if it fills this share of it. A sliver is not worth mixing short with long.
cdef double OVERLAP = 0.25


@cython.final
@cython.internal
cdef class Bucket:
    cdef Py_ssize_t place  # among the ranges
    cdef int64_t tokens    # routed within the last interval


@cython.final
@cython.internal
cdef class Sent:
    cdef Bucket bucket
    cdef int64_t tokens
    cdef double time


@cython.final
cdef class Buckets(Selector):
    cdef double abs_threshold
    cdef double rel_threshold
    cdef double interval
    cdef dict buckets     # by worker, in the order of their ranges
    cdef list bounds      # the longest prompt of each range but the last; None after the workers have changed
    cdef list overlaps    # for each range but the first, the length that reaches `OVERLAP` into it
    cdef list lengths     # the sorted prompt lengths that the ranges were cut from
    cdef object recent    # of `Sent`, oldest first
    cdef double cut_from  # when the first prompt since the last cut came

    # For the current request.
    cdef bint is_imbalanced
    cdef Py_ssize_t first_place  # of the ranges that fit; a length that fills several ranges has them all
    cdef Py_ssize_t last_place

    def __cinit__(self, double abs_threshold, double rel_threshold, double interval):
        self.abs_threshold, self.rel_threshold, self.interval = abs_threshold, rel_threshold, interval
        self.buckets, self.lengths, self.recent = {}, [], deque()
        self.cut_from = INFINITY

    cdef int add(self, Pool pool, Worker worker) except -1:
        self.buckets[worker], self.bounds = Bucket(), None
        return 0

    cdef int remove(self, Pool pool, Worker worker) except -1:
        self.buckets.pop(worker, None)
        self.bounds = None
        return 0

    cdef int prepare(self, Pool pool, Request request) except -1:
        cdef int64_t least = INT64_MAX, most = 0, tokens
        self.catch_up(pool.guard.now)
        for worker in pool.candidates():
            tokens = (<Bucket>self.buckets[worker]).tokens
            least, most = min(least, tokens), max(most, tokens)
        self.is_imbalanced = most - least > self.abs_threshold and most > self.rel_threshold * least
        self.first_place = bisect_left(self.bounds, length_of(request))
        self.last_place = max(self.first_place, bisect_right(self.overlaps, length_of(request)))
        return 0

    cdef double score(self, Pool pool, Request request, Worker worker) noexcept:
        """How many ranges away the worker is, plus a fraction that grows with its load."""
        cdef Bucket bucket = <Bucket>self.buckets[worker]
        cdef Py_ssize_t distance = max(0, self.first_place - bucket.place, bucket.place - self.last_place)
        return (0 if self.is_imbalanced else distance) + bucket.tokens / (bucket.tokens + 1048576.0)

    cdef int routed(self, Pool pool, Request request, Worker worker) except -1:
        return self.count_sent(worker, length_of(request), pool.guard.now)

    cdef int routed_by_peer(self, Pool pool, Worker worker, const Charge* charge) except -1:
        self.catch_up(pool.guard.now)  # a replica that routes nothing itself must forget too
        return self.count_sent(worker, max(1, charge.tokens), pool.guard.now)

    cdef int count_sent(self, Worker worker, int64_t tokens, double now) except -1:
        cdef Sent sent = Sent.__new__(Sent)
        sent.bucket, sent.tokens, sent.time = self.buckets[worker], tokens, now
        self.recent.append(sent)
        sent.bucket.tokens += sent.tokens
        self.cut_from = min(self.cut_from, sent.time)
        return 0

    cdef int catch_up(self, double now) except -1:
        cdef Sent sent
        if self.cut_from <= now - self.interval:
            self.lengths = sorted([sent.tokens for sent in self.recent if sent.time >= self.cut_from])
            self.bounds, self.cut_from = None, INFINITY
        while self.recent and (len(self.recent) > MAX_REMEMBERED or (<Sent>self.recent[0]).time <= now - self.interval):
            sent = self.recent.popleft()
            sent.bucket.tokens -= sent.tokens
        if self.bounds is None:
            for place, bucket in enumerate(self.buckets.values()):
                (<Bucket>bucket).place = place
            self.overlaps = cut(self.lengths, len(self.buckets), OVERLAP)
            self.bounds = cut(self.lengths, len(self.buckets), 0)
        return 0


cdef inline int64_t length_of(Request request) noexcept:
    """An empty prompt is work too."""
    return max(1, request.num_tokens)


cdef list cut(list lengths, Py_ssize_t count, double shift):
    """The bounds of `count` ranges that share the tokens of `lengths` about equally, moved up by `shift` of a range."""
    cdef double total = sum(lengths), below = 0
    cdef list bounds = []
    cdef int64_t length
    if not total:
        return [int(FIRST_SPAN * (place + shift) / count) for place in range(1, count)]
    for length in lengths:
        below += length
        while len(bounds) < count - 1 and below * count >= total * (len(bounds) + 1 + shift):
            bounds.append(length)
    return bounds
