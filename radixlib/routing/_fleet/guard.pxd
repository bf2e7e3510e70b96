from libc.stdint cimport int32_t, uint64_t

from radixlib._core.kernels cimport mix
from radixlib._core.mutex cimport Mutex


# Work that could not take the mutex, and waits for the next call that does.
cdef class Deferred:
    cdef Deferred next_deferred

    cdef int run(self) except -1


# The way into a router: its mutex, its time and its randomness.
cdef class Guard:
    cdef Mutex mutex
    cdef object clock
    cdef double now  # as of the current call; it never goes back
    cdef double clock_offset  # all that the clock has stepped back by
    cdef uint64_t changes     # to any worker's load or candidacy, so far
    cdef uint64_t random_state
    cdef bint is_seeded
    cdef uint64_t process  # tells a forked child from its parent
    cdef Deferred deferred
    cdef Deferred alarm    # runs in each call from `alarm_at` on, until it moves that
    cdef double alarm_at
    cdef int32_t other_replicas  # that have been heard from lately
    cdef int32_t replica_rank    # how many of them come before this one, in an order that all agree on

    # Takes the mutex, reads the clock and runs what was deferred.
    cdef int enter(self) except -1
    cdef void defer(self, Deferred work) noexcept
    # Brings time and loads up to date, unless this thread is inside a call already.
    cdef int catch_up(self) except -1

    cdef inline void leave(self) noexcept:
        self.mutex.release()

    cdef inline uint64_t random_bits(self) noexcept:
        self.random_state += 0x9E3779B97F4A7C15ULL
        return mix(self.random_state)

    cdef inline Py_ssize_t random_below(self, Py_ssize_t count) noexcept:
        return (self.random_bits() >> 32) * <uint64_t>count >> 32

    cdef inline double random_fraction(self) noexcept:
        return (self.random_bits() >> 11) / 9007199254740992.0


# Another number in each forked child.
cdef uint64_t process_token() noexcept
