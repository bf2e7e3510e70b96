"""Entry to a router, and the queue of work that may not wait for its mutex."""

import os

cimport cython
from libc.math cimport INFINITY

from radixlib._core.arguments cimport check_number


cdef double END_OF_TIME = 1e300
cdef uint64_t this_process = 0


def _after_fork():
    global this_process
    this_process = int.from_bytes(os.urandom(8))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


cdef uint64_t process_token() noexcept:
    return this_process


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
        self.now, self.process, self.alarm_at = -INFINITY, this_process, INFINITY

    cdef int enter(self) except -1:
        cdef Deferred work
        self.mutex.acquire()
        try:
            set_time(self, check_number(self.clock(), "the clock's time", -INFINITY))
            if self.process != this_process and not self.is_seeded:
                self.process = this_process
                self.random_state ^= this_process
            if self.now >= self.alarm_at:
                self.alarm.run()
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


cdef inline void set_time(Guard guard, double reading) noexcept:
    """After the clock steps back, time goes on from where it was."""
    reading = min(max(reading, -END_OF_TIME), END_OF_TIME)
    if reading + guard.clock_offset < guard.now:
        guard.clock_offset = guard.now - reading
    else:
        guard.now = min(reading + guard.clock_offset, END_OF_TIME)
