"""A mutex that knows its owner, and costs a few stores when nobody contends for it."""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)

from radixlib.errors import RadixError


@cython.final
@cython.no_gc
cdef class Mutex:
    """The fields are guarded by the GIL or, where there is none, by a critical section that never blocks."""

    def __cinit__(self, str guarded not None):
        self.guarded = guarded
        self.gate = PyThread_allocate_lock()
        if self.gate == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.gate, WAIT_LOCK)

    def __dealloc__(self):
        if self.gate != NULL:
            if not self.gate_open:
                PyThread_release_lock(self.gate)
            PyThread_free_lock(self.gate)

    cdef int acquire(self) except -1:
        cdef unsigned long me = <unsigned long>PyThread_get_thread_ident()
        cdef unsigned long owner
        cdef bint woken = False
        while True:
            with cython.critical_section(self):
                if woken:
                    self.waiters -= 1
                    self.gate_open = False
                owner = self.owner
                if owner == 0:
                    self.owner = me
                elif owner != me:
                    self.waiters += 1
            if owner == 0:
                return 0
            if owner == me:
                raise RadixError(f"the {self.guarded} was re-entered from a callback or finalizer during its own call")
            with nogil:
                PyThread_acquire_lock(self.gate, WAIT_LOCK)
            woken = True

    cdef void release(self) noexcept:
        with cython.critical_section(self):
            self.owner = 0
            if self.waiters and not self.gate_open:
                self.gate_open = True
                PyThread_release_lock(self.gate)

    cdef bint held_by_me(self) noexcept:
        cdef unsigned long owner
        with cython.critical_section(self):
            owner = self.owner
        return owner == <unsigned long>PyThread_get_thread_ident()
