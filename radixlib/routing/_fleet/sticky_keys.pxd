cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from radixlib.routing._fleet.worker cimport Worker


@cython.final
cdef class Assignment:
    cdef uint64_t key    # a digest
    cdef Worker home
    cdef Worker standby  # takes the key while `home` cannot; may be None
    cdef uint32_t moves  # how often it was given a worker; where replicas disagree, the one with more is right
    cdef double used_at


# The workers of one pool's routing keys, within a number of keys and a time unused.
@cython.final
cdef class StickyKeys:
    cdef double max_idle
    cdef int64_t max_keys
    cdef object assignments  # by key, the least recently used first
    cdef dict counts         # of keys, by present worker
    cdef Assignment latest   # of the pool's latest route; None if that had no key

    # None if the key is unknown or has expired.
    cdef Assignment find(self, uint64_t key, double now)
    # The key's assignment, which is now the most recently used. A new one has no worker yet.
    cdef Assignment use(self, uint64_t key, double now)
    # The same, except that a known one is left as it is, and a new one is the least recently used. None without room.
    cdef Assignment restore(self, uint64_t key, double used_at)
    cdef int assign(self, Assignment assignment, Worker home, Worker standby, uint32_t moves) except -1
