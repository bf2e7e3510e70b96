cimport cython
from libc.stdint cimport int32_t

from radixlib.routing._fleet.guard cimport Guard


# The workers of one pool that this replica prefers, where the choice is close. The replicas' shares do not overlap
# unless there are too few workers, so those that decide at the same instant pick different ones.
@cython.final
cdef class Share:
    cdef list workers  # None until they are asked for, and again when a worker joins or leaves
    cdef int32_t rank  # the guard's two figures when they were dealt
    cdef int32_t count

    # How much prefill the other replicas send while one of this router's routes is on its way to them, on average.
    cdef double unseen_tokens
    cdef double recent_routes  # its own, fading with time
    cdef double recent_at
    cdef int32_t heard_since   # peers' routes since then

    # The workers, out of a pool's `slots`. This also sets each one's `is_in_share`.
    cdef list deal(self, Guard guard, list slots)
    cdef void routed(self, double now) noexcept
    cdef void routed_by_peer(self, double tokens, double now) noexcept
