cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from radixlib.routing._fleet.backoff cimport UNRESPONSIVE, Backoff
from radixlib.routing._fleet.circuit cimport Breaker
from radixlib.routing._fleet.guard cimport Guard
from radixlib.routing._index.holdings cimport Placement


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
    int64_t effort        # that work in tokens of the usual depth; see `Forecast.effort_of`
    int64_t stamp         # the pool's count of routes, this one included
    int64_t epoch         # of the worker's breaker
    double started
    double unseen_until   # when the prefills ahead of it that report no first token should be done
    Placement placement   # in the index
    uint64_t tag          # the digest of the session id by which it is followed through the events, or 0
    bint in_prefill
    bint is_open
    bint is_unstreamed     # no first token will be reported
    bint is_peers          # another replica made the route
    bint is_untimed        # its first token was heard of too late to show the worker's speed
    int32_t journal_entry  # where the router's `Recorder` keeps it; 0 for nowhere


# One figure that a worker reported, and what was sent to it since.
cdef struct Report:
    double value
    double expires_at
    int64_t stamp  # the pool's count of routes when it came
    int64_t routes_since
    int64_t tokens_since


# Sums over recent prefills, in which older ones fade.
cdef struct Timings:
    double tokens
    double seconds
    double count
    int64_t as_of  # the pool's count of first tokens


# A worker's totals. `WorkerStats` explains them.
cdef struct Traffic:
    int64_t routes
    int64_t failures
    int64_t refusals
    int64_t input_tokens
    int64_t matched_tokens
    int64_t reported_input_tokens
    int64_t reported_matched_tokens
    int64_t cached_tokens
    int64_t mispredicted_tokens


@cython.final
cdef class Worker:
    cdef readonly str url
    cdef readonly str base_url
    cdef readonly object rank
    cdef readonly object model
    cdef readonly object bootstrap_port
    cdef readonly object metadata
    cdef uint64_t digest         # of the URL; replicas know the worker by it
    cdef Role kind
    cdef int64_t kv_tokens       # the capacity, or 0
    cdef int64_t route_limit     # `max_load`, or INT64_MAX
    cdef frozenset loaded_adapters
    cdef dict assumed_adapters   # those that it was sent since it listed its own, oldest first

    cdef Guard guard
    cdef object pool             # None once it is removed
    cdef int32_t slot            # its number in the pool, and in the pool's indexes
    cdef bint is_healthy
    cdef bint is_excluded        # by the request that is being routed
    cdef bint is_pinned          # by that request
    cdef bint is_candidate
    cdef bint is_in_share        # see `Share`
    cdef Breaker breaker
    cdef Backoff backoff
    cdef Traffic traffic
    cdef int64_t last_routed     # a stamp; among equals, the worker that has waited longest goes first

    cdef int64_t open_routes
    cdef int64_t open_tokens     # whole prompts
    cdef int64_t prefills        # open routes that wait for their first token
    cdef int64_t prefill_tokens  # their whole prompts
    cdef int64_t prefill_work    # their uncached tokens
    cdef int64_t prefill_effort
    cdef Charge* first_prefill
    cdef Charge* last_prefill
    # The oldest streamed prefill that no later route has been answered before. Older ones may never report a token.
    cdef Charge* awaited
    cdef int64_t awaited_effort  # that of the streamed ones from there on
    # The length of the last prompt that a client gave up on, and how often in a row, since the worker's last answer.
    cdef int64_t given_up_tokens
    cdef int64_t give_ups

    # The pool's `Forecast` keeps these.
    cdef Timings timings
    cdef double slowness         # its time for a token, over a typical worker's
    cdef double done_at          # when its queue should be empty
    cdef double unseen_until     # the same, up to its last prefill that is not streamed
    cdef double first_token_at   # the latest
    cdef double answered_at      # the latest first token, or release without one

    cdef Report queued           # tokens that wait for prefill
    cdef Report usage            # of the KV cache
    cdef int64_t foreign_work    # of `queued`, what this router had not sent

    cdef void charge(self, Charge* charge) noexcept
    # Stops awaiting the prefills that are older than `charge`, or all of them for NULL.
    cdef void overtake(self, const Charge* charge) noexcept
    cdef void end_prefill(self, Charge* charge) noexcept
    cdef void discharge(self, Charge* charge) noexcept
    # The request never ran, so it no longer tops up the reported queue.
    cdef void refund(self, const Charge* charge) noexcept
    # The reported figures, topped up. Each needs a report that is fresh.
    cdef double queued_now(self) noexcept
    cdef double usage_now(self) noexcept
    cdef str state_now(self)

    cdef inline bint has_adapter(self, str adapter) except -1:
        return adapter in self.loaded_adapters or adapter in self.assumed_adapters

    cdef inline bint is_passed_over(self) noexcept:
        """After its pause, an unresponsive worker gets one route at a time until it answers."""
        if self.backoff.is_paused:
            return True
        if self.backoff.trouble != UNRESPONSIVE:
            return False
        return self.last_prefill != NULL and self.last_prefill.stamp > self.backoff.stamp

    cdef inline bint is_fresh(self, const Report* report) noexcept:
        return self.guard.now < report.expires_at


cdef str role_name(Role role)
cdef Worker new_worker(Guard guard, str url, object role, object model, object capacity, object port, object metadata)
# 0 for None.
cdef int64_t check_capacity(object capacity) except -1
# INT64_MAX for None.
cdef int64_t check_max_load(object max_load) except -1
# The URL of a `Worker`, or else `check_name` of the value.
cdef str check_url(object value, str name)
# An exact str of bounded length; None passes if it is `optional`.
cpdef object check_name(object value, str name, bint optional=*)
