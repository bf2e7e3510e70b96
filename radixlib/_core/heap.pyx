"""An indexed 4-ary heap, kept up to date entry by entry."""

cimport cython
from cpython.object cimport Py_LT, PyObject_RichCompareBool
from libc.string cimport memset

from radixlib._core.memory cimport deallocate, reallocate

from radixlib.errors import RadixError


@cython.final
cdef class Heap:
    def __dealloc__(self):
        deallocate(self.entries)
        deallocate(self.positions)

    cdef int reserve(self, Py_ssize_t capacity) except -1:
        if capacity > self.capacity:
            self.entries = <HeapEntry*>reallocate(self.entries, capacity * sizeof(HeapEntry))
            self.positions = <int32_t*>reallocate(self.positions, capacity * sizeof(int32_t))
            memset(self.positions + self.capacity, 0, (capacity - self.capacity) * sizeof(int32_t))
            if self.scores is not None:
                self.scores.extend([()] * (capacity - len(self.scores)))
            self.capacity = capacity
        return 0

    cdef void put(self, int32_t item, int64_t major, int64_t minor) noexcept:
        cdef Py_ssize_t index = self.positions[item] - 1
        if index < 0:
            index = self.size
            self.size += 1
        elif self.entries[index].major == major and self.entries[index].minor == minor and self.scores is None:
            return
        settle(self, index, HeapEntry(major, minor, item))

    cdef void remove(self, int32_t item) noexcept:
        cdef Py_ssize_t index = self.positions[item] - 1
        self.positions[item] = 0
        self.size -= 1
        if index < self.size:
            settle(self, index, self.entries[self.size])

    cdef void reorder(self) noexcept:
        cdef Py_ssize_t size = self.size
        self.size = 0
        while self.size < size:
            self.size += 1
            settle(self, self.size - 1, self.entries[self.size - 1])

    cdef void clear(self) noexcept:
        while self.size:
            self.size -= 1
            self.positions[self.entries[self.size].item] = 0

    cdef size_t bytes_used(self) noexcept:
        return self.capacity * (sizeof(HeapEntry) + sizeof(int32_t))

    cdef int check(self) except -1:
        cdef Py_ssize_t index
        for index in range(self.size):
            if self.positions[self.entries[index].item] != index + 1:
                raise RadixError(f"heap entry {index} is not where its item says")
            if index and before(self, &self.entries[index], &self.entries[(index - 1) // 4]):
                raise RadixError(f"heap entry {index} ranks before its parent")
        return 0


cdef bint scored_before(list scores, const HeapEntry* a, const HeapEntry* b) noexcept:
    if PyObject_RichCompareBool(scores[a.item], scores[b.item], Py_LT):
        return True
    return a.minor < b.minor and not PyObject_RichCompareBool(scores[b.item], scores[a.item], Py_LT)


cdef inline bint before(Heap heap, const HeapEntry* a, const HeapEntry* b) noexcept:
    if a.major != b.major:
        return a.major < b.major
    return a.minor < b.minor if heap.scores is None else scored_before(heap.scores, a, b)


cdef inline void place(Heap heap, Py_ssize_t index, HeapEntry entry) noexcept:
    heap.entries[index] = entry
    heap.positions[entry.item] = <int32_t>index + 1


cdef void settle(Heap heap, Py_ssize_t index, HeapEntry entry) noexcept:
    """Move the hole at `index` up or down to where `entry` belongs."""
    cdef HeapEntry* entries = heap.entries
    cdef Py_ssize_t start = index, child, best
    while index and before(heap, &entry, &entries[(index - 1) >> 2]):
        place(heap, index, entries[(index - 1) >> 2])
        index = (index - 1) >> 2
    if index == start:
        while 4 * index + 1 < heap.size:
            best = 4 * index + 1
            for child in range(best + 1, min(best + 4, heap.size)):
                if before(heap, &entries[child], &entries[best]):
                    best = child
            if not before(heap, &entries[best], &entry):
                break
            place(heap, index, entries[best])
            index = best
    place(heap, index, entry)
