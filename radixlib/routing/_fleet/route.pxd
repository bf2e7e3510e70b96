cimport cython
from libc.stdint cimport int64_t

from radixlib.routing._fleet.fleet cimport Fleet
from radixlib.routing._fleet.guard cimport Deferred
from radixlib.routing._fleet.worker cimport Charge, Worker


cdef enum Ending:
    NOT_YET
    RELEASED
    BLAMED
    CANCELLED
    ABANDONED
    SUSPECTED
    REFUSED


# The engine's own counts of a prompt's tokens, each or -1.
cdef struct Counts:
    int64_t cached
    int64_t prompt


@cython.final
cdef class Route(Deferred):
    cdef readonly Worker worker
    cdef readonly Worker decode_worker
    cdef readonly str session_id
    cdef Fleet fleet         # None until the route is open
    cdef Charge charge
    cdef Charge decode_charge  # only where the pools are split
    cdef bint has_first_token
    cdef Ending ending       # set once, by whoever ends it first
    cdef Worker blamed       # or suspected, or busy
    cdef double retry_after
    cdef double predicted    # seconds to the first token, or -1
    cdef double waited       # seconds to the first token, once it has come
    cdef int64_t text_length  # 0 for tokens
    cdef Counts counts       # that have been taken in
    cdef Counts counts_at_end  # as `release` gave them
    cdef str new_adapter     # that this route made its workers load
    cdef dict tried          # by worker, in the attempts that this one retries: a suspect's breaker epoch, or else None

    # What a retry of this route has as its `tried`.
    cdef dict tried_so_far(self)
