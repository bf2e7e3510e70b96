cimport cython
from libc.stdint cimport int32_t, uint64_t

from radixlib.routing._fleet.fleet cimport Recorder
from radixlib.routing._replicas.wire cimport Listed, Writer


# What a replica has done since its updates were last taken.
@cython.final
cdef class Journal(Recorder):
    cdef Writer writer
    cdef uint64_t routes
    cdef uint64_t batches
    cdef double listed_at  # when a batch last listed the open routes; minus infinity once a record is lost

    # The open routes, by `Charge.journal_entry`. A free entry has the number 0, and the next free one as its worker.
    cdef Listed* entries
    cdef int32_t capacity
    cdef int32_t used
    cdef int32_t first_free
    cdef int32_t open_count

    cdef void named(self, uint64_t name, uint64_t worker) noexcept
    # A batch, or no bytes if there is nothing to tell.
    cdef bytes take(self, uint64_t name, uint64_t sender, double now)
