cimport cython
from libc.stdint cimport int64_t


cdef enum:
    GROUPS = 7
    KINDS_PER_GROUP = 9
    KINDS = 63            # a kind is its group times KINDS_PER_GROUP, plus a variant
    FIRST_USE_KINDS = 18  # the first two groups: pages that no request has come back to
    POOLS = 3             # of kinds: wholly new prompts, conversations, and prefixes that are used very often
    LENGTHS = 5           # classes of an answer's length; 0 is unknown
    ENDINGS = 20          # how a turn ended: its outcome times LENGTHS, plus its length's class; 0 is unknown
    AGE_BINS = 48         # two an octave; ages are in requests


# What became of some prefixes, at each age. Hits over exposure is their hazard: their rate of coming back.
cdef struct Evidence:
    double hits[AGE_BINS]
    double exposure[AGE_BINS]  # weight times the requests that it waited


# A hazard at each age, or the ratio of two. It is fitted only when it is asked about.
cdef struct Curve:
    float at[AGE_BINS]
    bint is_fitted


# How often prefixes of each kind come back at each age, and what keeping one is therefore worth.
@cython.final
@cython.no_gc
cdef class Hazards:
    cdef Evidence of_kind[KINDS]
    cdef Evidence of_ending[POOLS][ENDINGS]  # its exposure is scaled by each kind's factor
    cdef bint has_seen[ENDINGS]
    cdef double pooled[2][AGE_BINS]          # the hazard of wholly new prompts, and of all else
    cdef double factors[KINDS]               # each kind's hazard over the pooled one
    cdef Curve hazards[KINDS]
    cdef Curve ratios[POOLS][ENDINGS]        # the hazard after that ending, over the hazard after any
    cdef int bins                            # in use

    cdef void waited(self, int kind, int ending, double weight, int64_t from_age, int64_t to_age) noexcept
    cdef void came_back(self, int kind, int ending, double weight, int64_t age) noexcept
    # Scales all evidence so far by `decay`.
    cdef void refit(self, double decay) noexcept
    # Expected hits for each request's time in the cache, if the prefix is kept for as long as is best.
    cdef float worth(self, int kind, int ending, int64_t age) noexcept


cdef inline int bin_of(int64_t age) noexcept:
    cdef int octave = 0
    while age >= 64:
        age >>= 4
        octave += 4
    while age >= 4:
        age >>= 1
        octave += 1
    return min(2 * octave + age, AGE_BINS - 1)


cdef inline int64_t start_of(int age_bin) noexcept:
    return age_bin if age_bin < 4 else <int64_t>(2 + age_bin % 2) << (age_bin // 2 - 1)


cdef inline int ending_of(int outcome, Py_ssize_t answer_len) noexcept:
    return LENGTHS * outcome + (answer_len >= 0) + (answer_len >= 16) + (answer_len >= 128) + (answer_len >= 512)
