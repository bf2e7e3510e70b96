"""A mutex that knows its owner, and costs a few stores when nobody contends for it."""

import os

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


cdef unsigned long forks = 0
cdef unsigned long forking_thread = 0  # the only one that the last fork copied


def _note_fork():
    global forks, forking_thread
    forks += 1
    forking_thread = <unsigned long>PyThread_get_thread_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cython.final
@cython.no_gc
cdef class Mutex:
    """The fields are guarded by the GIL or, where there is none, by a critical section that never blocks."""

    def __cinit__(self, str guarded not None):
        self.guarded, self.forks, self.gate = guarded, forks, closed_gate()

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
                if self.forks != forks:
                    forget_other_threads(self)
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
            if self.waiters and not self.gate_open and self.forks == forks:
                self.gate_open = True
                PyThread_release_lock(self.gate)

    cdef bint held_by_me(self) noexcept:
        cdef unsigned long owner
        with cython.critical_section(self):
            owner = 0 if is_orphaned(self) else self.owner
        return owner == <unsigned long>PyThread_get_thread_ident()


cdef PyThread_type_lock closed_gate() except NULL:
    cdef PyThread_type_lock gate = PyThread_allocate_lock()
    if gate == NULL:
        raise MemoryError
    PyThread_acquire_lock(gate, WAIT_LOCK)
    return gate


cdef inline bint is_orphaned(Mutex mutex) noexcept:
    return mutex.forks != forks and mutex.owner != 0 and mutex.owner != forking_thread


cdef int forget_other_threads(Mutex mutex) except -1:
    """At the first use in a forked child. A waiter may have been halfway through the old gate, so it is left."""
    if is_orphaned(mutex):
        raise RadixError(
            f"this process was forked while another thread was in a call of the {mutex.guarded}, which may be half "
            "changed: make a new one here, or fork before starting threads"
        )
    mutex.gate = closed_gate()
    mutex.forks, mutex.waiters, mutex.gate_open = forks, 0, False
    return 0
