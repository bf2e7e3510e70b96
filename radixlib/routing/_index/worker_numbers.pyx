"""The numbers by which a public index knows its callers' workers."""

cimport cython

from radixlib._core.arguments cimport brief


@cython.final
cdef class WorkerNumbers:
    def __cinit__(self):
        self.numbers, self.workers, self.free = {}, [], []

    cdef object find(self, object worker):
        try:
            return self.numbers.get(worker)
        except TypeError as error:
            raise TypeError(f"worker must be hashable, not {brief(worker)}: {error}") from None

    cdef int32_t upcoming(self) noexcept:
        return self.free[len(self.free) - 1] if self.free else len(self.workers)

    cdef int32_t add(self, object worker) except -1:
        cdef int32_t number = self.upcoming()
        if not self.free:
            self.workers.append(None)
            self.free.append(number)
        self.numbers[worker] = number
        self.workers[number] = worker
        return self.free.pop()

    cdef object remove(self, int32_t number):
        worker = self.workers[number]
        del self.numbers[worker]
        self.workers[number] = None
        self.free.append(number)
        return worker
