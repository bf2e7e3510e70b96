cimport cython
from cpython.pythread cimport PyThread_type_lock


@cython.final
@cython.no_gc
cdef class Mutex:
    cdef str guarded              # what it guards, for the error message
    cdef unsigned long owner      # the thread that holds it, or 0
    cdef unsigned long forks      # how many had made this process when the mutex was last used
    cdef Py_ssize_t waiters
    cdef bint gate_open
    cdef PyThread_type_lock gate  # where waiters sleep

    # Raises RadixError if this thread holds it already, or if the process was forked while another thread did.
    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef bint held_by_me(self) noexcept
