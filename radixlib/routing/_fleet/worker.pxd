cimport cython
from libc.stdint cimport int32_t, int64_t

from radixlib.routing._fleet.circuit cimport Breaker
from radixlib.routing._fleet.guard cimport Guard


cdef enum Role:
    REGULAR
    PREFILL
    DECODE


# What one route owes one worker. It lives inside the route, which is never freed while it owes.
cdef struct Charge:
    Charge* older         # in the worker's queue of prefills
    Charge* newer
    int64_t tokens
    int64_t uncached      # the prefill work that the router expects
    int64_t stamp         # the pool's count of routes, this one included
    int64_t epoch         # of the worker's breaker
    double started
    int32_t depth_before  # in the index
    bint in_prefill
    bint is_open


# One figure that a worker reported, and what was sent to it since.
cdef struct Report:
    double value
    double expires_at
    int64_t stamp  # the pool's count of routes when it came
    int64_t routes_since
    int64_t tokens_since


@cython.final
cdef class Worker:
    cdef readonly str url
    cdef readonly str base_url
    cdef readonly object rank
    cdef readonly object model
    cdef readonly object bootstrap_port
    cdef readonly object metadata
    cdef Role kind
    cdef int64_t kv_tokens       # the capacity, or 0

    cdef Guard guard
    cdef object pool             # None once it is removed
    cdef int32_t slot            # its number in the pool, and in the pool's indexes
    cdef bint is_healthy
    cdef bint is_excluded        # by the request that is being routed
    cdef bint is_candidate
    cdef Breaker breaker
    cdef int64_t last_routed     # a stamp; among equals, the worker that has waited longest goes first

    cdef int64_t open_routes
    cdef int64_t open_tokens     # whole prompts
    cdef int64_t prefills        # open routes that wait for their first token
    cdef int64_t prefill_tokens  # their whole prompts
    cdef int64_t prefill_work    # their uncached tokens
    cdef Charge* first_prefill
    cdef Charge* last_prefill

    cdef Report queued           # tokens that wait for prefill
    cdef Report usage            # of the KV cache
    cdef int64_t foreign_work    # of `queued`, what this router had not sent

    cdef void charge(self, Charge* charge) noexcept
    cdef void end_prefill(self, Charge* charge) noexcept
    cdef void discharge(self, Charge* charge) noexcept
    # The request never ran, so it no longer tops up the reported queue.
    cdef void refund(self, const Charge* charge) noexcept
    # The reported figures, topped up. Each needs a report that is fresh.
    cdef double queued_now(self) noexcept
    cdef double usage_now(self) noexcept

    cdef inline bint is_fresh(self, const Report* report) noexcept:
        return self.guard.now < report.expires_at


cdef str role_name(Role role)
cdef Worker new_worker(Guard guard, str url, object role, object model, object capacity, object port, object metadata)
# An exact str of bounded length; None passes if it is `optional`.
cpdef object check_name(object value, str name, bint optional=*)
