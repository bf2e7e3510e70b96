"""Keeping replicas that decide at the same instant off the same worker."""

cimport cython
from libc.math cimport exp

from radixlib.routing._fleet.worker cimport Worker


# A peer's route that is heard of within about this many seconds of one of our own was made without knowing of it.
cdef double CROSSING_TIME = 0.05
# The weight of the latest route in `unseen_tokens`.
cdef double SMOOTHING = 1.0 / 32
# More routes than this at once are a backlog of updates.
cdef int32_t MOST_CROSSING = 32


@cython.final
cdef class Share:
    cdef list deal(self, Guard guard, list slots):
        """In the order of their digests, which is the same on every replica."""
        if self.workers is not None and self.rank == guard.replica_rank and self.count == guard.other_replicas + 1:
            return self.workers
        cdef dict by_digest = {(<Worker>worker).digest: worker for worker in slots if worker is not None}
        cdef Py_ssize_t hands = max(1, min(guard.other_replicas + 1, len(by_digest)))
        cdef list dealt = [by_digest[digest] for digest in sorted(by_digest)[guard.replica_rank % hands :: hands]]
        for worker in by_digest.values():
            (<Worker>worker).is_in_share = False
        for worker in dealt:
            (<Worker>worker).is_in_share = True
        self.workers, self.rank, self.count = dealt, guard.replica_rank, guard.other_replicas + 1
        return dealt

    cdef void routed(self, double now) noexcept:
        self.recent_routes, self.recent_at, self.heard_since = faded_routes(self, now) + 1, now, 0
        self.unseen_tokens *= 1 - SMOOTHING

    cdef void routed_by_peer(self, double tokens, double now) noexcept:
        if self.heard_since < MOST_CROSSING:
            self.heard_since += 1
            self.unseen_tokens += SMOOTHING * tokens * faded_routes(self, now)


cdef inline double faded_routes(Share share, double now) noexcept:
    return share.recent_routes * exp((share.recent_at - now) / CROSSING_TIME) if share.recent_routes else 0
