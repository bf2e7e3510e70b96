cimport cython
from libc.stdint cimport int32_t, int64_t


cdef struct HeapEntry:
    int64_t major
    int64_t minor
    int32_t item


# A min-heap of small non-negative ints (node ids) that can re-rank or remove any of them in place.
@cython.final
cdef class Heap:
    cdef HeapEntry* entries
    cdef int32_t* positions  # by item: its index in `entries` plus one, or 0
    cdef Py_ssize_t size
    cdef Py_ssize_t capacity
    cdef list scores         # optional, by item: tuples of plain numbers that rank between `major` and `minor`

    # Room for every item below `capacity`, after which nothing can fail.
    cdef int reserve(self, Py_ssize_t capacity) except -1
    cdef void put(self, int32_t item, int64_t major, int64_t minor) noexcept
    cdef void remove(self, int32_t item) noexcept
    # After the entries' keys were changed where they stand.
    cdef void reorder(self) noexcept
    cdef void clear(self) noexcept
    cdef size_t bytes_used(self) noexcept
    cdef int check(self) except -1

    cdef inline bint holds(self, int32_t item) noexcept:
        return self.positions[item] != 0

    cdef inline void discard(self, int32_t item) noexcept:
        if self.positions[item]:
            self.remove(item)

    cdef inline int32_t first(self) noexcept:
        """The smallest item, or -1."""
        return self.entries[0].item if self.size else -1
