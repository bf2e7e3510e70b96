cimport cython
from libc.stdint cimport uint32_t

from radixlib._core.spans cimport Span


# Free slots. With a capacity, it owns the slots `first` to `first + capacity - 1` and hands them out. With none, it
# only collects slots that are on their way back to the caller.
@cython.final
@cython.no_gc
cdef class SlotPool:
    cdef Py_ssize_t first
    cdef Py_ssize_t capacity
    cdef Py_ssize_t untouched  # the slots at the end of the range that were never handed out
    cdef uint32_t* returned    # a stack, so that memory that is still warm is used first
    cdef Py_ssize_t returned_count
    cdef Py_ssize_t room       # of the stack

    # Room to hold `count` slots in all, after which `give` cannot fail. A pool with a capacity always has it.
    cdef int reserve(self, Py_ssize_t count) except -1
    cdef void give(self, const uint32_t* slots, Py_ssize_t count) noexcept
    cdef void give_last(self, const Span* slots, Py_ssize_t count) noexcept
    # The caller has made sure that there are enough.
    cdef void take(self, uint32_t* slots, Py_ssize_t count) noexcept
    # Makes every slot free again, except those in the arrays `kept`, which may be None.
    cdef void refill(self, list kept) noexcept
    # Raises unless each slot is either free or in exactly one of the arrays `owned`.
    cdef int check(self, list owned, str name) except -1

    cdef inline Py_ssize_t free_count(self) noexcept:
        return self.untouched + self.returned_count


# The span as a new int32 array.
cdef object array_of(const Span* slots)
