cimport cython
from libc.stdint cimport int32_t


# Callers name a worker by any hashable, and the indexes by a small int. A removed worker's number is used again.
@cython.final
cdef class WorkerNumbers:
    cdef dict numbers  # by worker
    cdef list workers  # by number; None where the number is free
    cdef list free

    # None for an unknown worker.
    cdef object find(self, object worker)
    # The number that `add` will give; MAX_WORKERS when none is left.
    cdef int32_t upcoming(self) noexcept
    cdef int32_t add(self, object worker) except -1
    # Returns the worker as it was added, so that the caller can let its finalizer run outside a mutex.
    cdef object remove(self, int32_t number)
