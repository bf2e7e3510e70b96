"""The pool of free slots."""

import numpy

cimport cython
from libc.string cimport memcpy, memset

from radixlib._core.ids cimport copy_slots, new_slots, slots_data
from radixlib._core.kernels cimport fill_run
from radixlib._core.memory cimport deallocate, reallocate
from radixlib._core.spans cimport span_read

from radixlib.errors import RadixError


@cython.final
@cython.no_gc
cdef class SlotPool:
    def __cinit__(self, Py_ssize_t capacity=0, Py_ssize_t first=0):
        if capacity < 0 or first < 0 or first > 2**31 - capacity:
            raise ValueError(f"{capacity} slots from slot {first} do not fit below 2**31")
        self.reserve(capacity)
        self.first = first
        self.capacity = self.untouched = capacity

    def __dealloc__(self):
        deallocate(self.returned)

    cdef int reserve(self, Py_ssize_t count) except -1:
        if count > self.room and self.capacity == 0:
            count = max(count, 2 * self.room)
            self.returned = <uint32_t*>reallocate(self.returned, 4 * count)
            self.room = count
        return 0

    cdef void give(self, const uint32_t* slots, Py_ssize_t count) noexcept:
        cdef Span borrowed = Span(<uint32_t*>slots, count, 0)
        self.give_last(&borrowed, count)

    cdef void give_last(self, const Span* slots, Py_ssize_t count) noexcept:
        if self.free_count() + count > self.room:
            raise RadixError(f"{count} slots were freed into a pool with room for {self.room - self.free_count()}")
        if count:
            span_read(slots, slots.length - count, count, self.returned + self.returned_count)
            self.returned_count += count

    cdef void take(self, uint32_t* slots, Py_ssize_t count) noexcept:
        cdef Py_ssize_t reused = min(count, self.returned_count)
        cdef uint32_t fresh = self.first + self.capacity - self.untouched
        if reused:
            self.returned_count -= reused
            memcpy(slots, self.returned + self.returned_count, 4 * reused)
        if count > reused:
            fill_run(slots + reused, fresh, count - reused)
        self.untouched -= count - reused

    cdef void refill(self, list kept) noexcept:
        cdef Py_ssize_t i, used = self.capacity - self.untouched
        cdef const uint32_t* slots
        self.returned_count = 0
        if not kept:
            self.untouched = self.capacity
            return
        # The stack first serves as a table of which slots are kept, so that nothing is allocated.
        memset(self.returned, 0, 4 * used)
        for array in kept:
            slots = slots_data(array)
            for i in range(len(array)):
                self.returned[slots[i] - self.first] = True
        for i in range(used):
            if not self.returned[i]:
                self.returned[self.returned_count] = self.first + i
                self.returned_count += 1

    cdef int check(self, list owned, str name) except -1:
        slots = numpy.sort(numpy.concatenate([copy_slots(self.returned, self.returned_count), *owned]))
        if not numpy.array_equal(slots, used_range(self)):
            lost = len(numpy.setdiff1d(used_range(self), slots))
            surplus = len(slots) - (self.capacity - self.untouched - lost)
            raise RadixError(f"of the {name}, {lost} have no owner and {surplus} have two")
        return 0


cdef object used_range(SlotPool pool):
    return numpy.arange(pool.first, pool.first + pool.capacity - pool.untouched)


cdef object array_of(const Span* slots):
    array = new_slots(slots.length)
    span_read(slots, 0, slots.length, slots_data(array))
    return array
