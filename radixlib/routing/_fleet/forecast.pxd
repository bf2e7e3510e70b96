cimport cython
from libc.stdint cimport int64_t

from radixlib.routing._fleet.worker cimport Charge, Timings, Worker


# A worker's queue of prefills, in a form that stays true as time passes. Its length in seconds is
# `max(done_at - now, least + max(0, now - late_at))`.
cdef struct Outlook:
    double done_at
    double least    # what is owed until a first token shows otherwise
    double late_at


# With the pool's `Timings`, the sums for a straight line through a token's seconds against its depth in the prompt.
cdef struct DepthSums:
    double depth
    double depth_squared
    double depth_seconds


# How fast one pool's workers are, and when each should be through its queue. Times are in seconds.
@cython.final
cdef class Forecast:
    cdef double pace          # seconds a token, on a typical worker
    cdef double usual_depth   # of the tokens that have that pace
    cdef double growth        # the share of `pace` that each further token of depth adds
    cdef Timings timings      # of all workers
    cdef DepthSums depths
    cdef int64_t first_tokens
    cdef int64_t answers      # first tokens, and releases that came without one
    cdef double memory        # in first tokens
    cdef double grace         # an answer is late once it is so far behind the prediction, which few are
    cdef Py_ssize_t unusual   # the workers whose `slowness` is not 1

    # `rate`, in tokens a second, holds until there is a first token.
    cdef void assume(self, double rate) noexcept
    cdef void resize(self, Py_ssize_t workers) noexcept
    # Drops what was learnt of the worker.
    cdef void forget(self, Worker worker) noexcept
    # Brings its `slowness` up to date, and says whether that changed.
    cdef bint reassess(self, Worker worker) noexcept

    # The worker has just been charged.
    cdef void sent(self, Worker worker, Charge* charge, double now) noexcept
    # These two come before the charge's prefill is ended, and `settle` after. `computed` is in tokens.
    cdef void first_token(self, Worker worker, const Charge* charge, int64_t computed, double now) noexcept
    cdef void answered(self, Worker worker, const Charge* charge, double now) noexcept
    cdef void settle(self, Worker worker, double now) noexcept

    # Whether the worker has been silent for longer than this route and the work ahead of it explain.
    cdef bint is_overdue(self, Worker worker, const Charge* charge, double now) noexcept
    cdef Outlook outlook(self, Worker worker) noexcept
    # Work that the worker has reported and this router did not send counts too.
    cdef double wait(self, Worker worker, double now) noexcept
    # In tokens a second.
    cdef double speed_of(self, Worker worker) noexcept

    cdef inline double seconds_for(self, Worker worker, double tokens) noexcept:
        return tokens * self.pace * worker.slowness

    cdef inline int64_t effort_of(self, int64_t tokens, int64_t uncached) noexcept:
        """Attention makes a token cost more the deeper it lies in its prompt."""
        return <int64_t>(0.5 + uncached * (1 + self.growth * (tokens - uncached / 2.0 - self.usual_depth)))
