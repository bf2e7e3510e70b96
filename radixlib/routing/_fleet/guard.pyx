"""Entry to a router, and the queue of work that may not wait for its mutex."""

cimport cython
from libc.math cimport INFINITY

from radixlib._core.arguments cimport check_number


cdef class Deferred:
    def __dealloc__(self):
        # A queue dies with its router, link by link: Python 3.13's trashcan would recurse too deep for a small stack.
        cdef Deferred following
        while self.next_deferred is not None:
            following = self.next_deferred
            self.next_deferred, following.next_deferred = following.next_deferred, None

    cdef int run(self) except -1:
        return 0


cdef class Guard:
    def __cinit__(self):
        self.mutex = Mutex("router")
        self.now = -INFINITY

    cdef int enter(self) except -1:
        cdef Deferred work
        self.mutex.acquire()
        try:
            self.now = max(self.now, check_number(self.clock(), "the clock's time", -INFINITY))
            while True:
                with cython.critical_section(self):
                    work = self.deferred
                    if work is not None:
                        self.deferred, work.next_deferred = work.next_deferred, None
                if work is None:
                    return 0
                work.run()
        except BaseException:
            self.mutex.release()
            raise

    cdef void defer(self, Deferred work) noexcept:
        with cython.critical_section(self):
            work.next_deferred, self.deferred = self.deferred, work

    cdef int catch_up(self) except -1:
        if not self.mutex.held_by_me():
            self.enter()
            self.leave()
        return 0
