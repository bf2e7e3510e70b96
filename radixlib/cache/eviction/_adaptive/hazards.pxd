cimport cython
from libc.stdint cimport int64_t


cdef enum:
    GROUPS = 7
    KINDS_PER_GROUP = 9
    KINDS = 63            # a kind is its group times KINDS_PER_GROUP, plus a variant
    FIRST_USE_KINDS = 18  # the first two groups: pages that no request has come back to
    AGE_BINS = 48         # two an octave; ages are in requests


# How often prefixes of each kind come back at each age, and what keeping one is therefore worth.
@cython.final
@cython.no_gc
cdef class Hazards:
    cdef double hits[KINDS][AGE_BINS]
    cdef double exposure[KINDS][AGE_BINS]  # weight times the requests that it waited
    cdef double pooled[2][AGE_BINS]         # the hazard of wholly new prompts, and of all else
    cdef double factors[KINDS]             # each kind's hazard over the pooled one
    cdef float worths[KINDS][AGE_BINS]
    cdef bint fitted[KINDS]                # `worths` is computed only for the kinds that are asked about
    cdef int bins                          # in use

    cdef void waited(self, int kind, double weight, int64_t from_age, int64_t to_age) noexcept
    cdef void came_back(self, int kind, double weight, int64_t age) noexcept
    # Scales all evidence so far by `decay`.
    cdef void refit(self, double decay) noexcept
    # Expected hits for each request's time in the cache, if the prefix is kept for as long as is best.
    cdef float worth(self, int kind, int64_t age) noexcept
