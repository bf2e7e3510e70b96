cimport cython
from libc.stdint cimport int64_t

from radixlib._core.gate cimport Gate
from radixlib._core.pool cimport Pool, Request, Settings
from radixlib._core.worker cimport Worker


# The pools of one model.
@cython.final
cdef class Deployment:
    cdef Pool prompt_pool  # regular or prefill workers
    cdef Pool decode_pool  # None unless the pools are split
    cdef bint is_split


cdef struct Totals:
    int64_t load
    int64_t routes
    int64_t failures
    int64_t input_tokens
    int64_t matched_tokens


# A router's workers. Its Python methods take the mutex themselves.
@cython.final
cdef class Fleet(Gate):
    cdef Settings settings
    cdef readonly object registry
    cdef object revision   # of the registry, when the pools were last bound to it
    cdef dict workers      # by URL
    cdef dict deployments  # by model
    cdef set draining
    cdef Request request
    cdef Totals totals

    # `enter`, and then follow any change of policy.
    cdef int enter_bound(self) except -1
    cdef Worker find(self, object url)
    # A removed worker has one route fewer.
    cdef void note_drained(self, Worker worker) noexcept
