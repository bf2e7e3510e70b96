cimport cython
from libc.stdint cimport int64_t, uint64_t

from radixlib.routing._fleet.guard cimport Guard
from radixlib.routing._fleet.pool cimport Binding, Pool, Request, Settings
from radixlib.routing._fleet.worker cimport Charge, Worker


# The pools of one model.
@cython.final
cdef class Deployment:
    cdef Pool prompt_pool  # regular or prefill workers
    cdef Pool decode_pool  # None unless the pools are split
    cdef bint is_split


# Where pools get their policies. `PolicyRegistry` fills it in.
cdef class PolicySource:
    cdef object revision  # another object after each change of policy

    # `current` if it is a clone of the policy that now serves this pool, or else a new one.
    cpdef Binding _binding(self, model, role, Binding current)
    cpdef _worker_joined(self, model)
    cpdef _worker_left(self, model)


# Hears of a router's own routes, once for each of a route's workers. A replica's journal fills it in.
cdef class Recorder:
    # The pool's index still has the route's prompt located.
    cdef void started(self, Pool pool, Worker worker, Charge* charge, Request request) noexcept
    cdef void prefilled(self, const Charge* charge, int64_t cached, double waited) noexcept
    cdef void counted(self, const Charge* charge, int64_t prompt_tokens, int64_t cached) noexcept
    cdef void ended(self, const Charge* charge, bint was_served, bint was_answered) noexcept


cdef struct Totals:
    int64_t load
    int64_t routes
    int64_t failures
    int64_t input_tokens
    int64_t matched_tokens


# A router's workers. Its Python methods take the mutex themselves.
@cython.final
cdef class Fleet(Guard):
    cdef Settings settings
    cdef PolicySource policies
    cdef object revision   # of the policies, when the pools were last bound to them
    cdef dict workers      # by URL
    cdef dict by_digest    # the same workers
    cdef dict deployments  # by model
    cdef set draining
    cdef Request request
    cdef Totals totals
    cdef uint64_t tag_salt  # so that no two routers make the same tags, whatever their seeds
    cdef Recorder recorder  # None unless the router has a replica's name

    # `enter`, and then follow any change of policy.
    cdef int enter_bound(self) except -1
    cdef list pools(self)
    cdef Worker find(self, object url)
    # A removed worker has one route fewer.
    cdef void note_drained(self, Worker worker) noexcept
