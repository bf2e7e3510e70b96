cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib.routing._fleet.pool cimport Pool, Request
from radixlib.routing._fleet.worker cimport Worker


# The workers that have just joined a pool under traffic, and how far each is behind its share of the routes. Each
# request looks at one of them, in turn.
@cython.final
cdef class WarmUp:
    cdef list turns
    cdef dict by_slot
    cdef Py_ssize_t turn
    cdef double usual_tokens   # of a prompt

    # For the current request.
    cdef int32_t owed          # the slot of a newcomer that should have it, or -1
    cdef int64_t owed_tokens   # what that one would have to compute

    cdef int add(self, Pool pool, Worker worker) except -1
    cdef int remove(self, int32_t slot) except -1
    cdef void prepare(self, Pool pool, Request request) noexcept
    # `rate` is the prefill speed, in tokens a second.
    cdef int routed(self, Pool pool, Request request, Worker worker, double rate) except -1
