"""Native allocation that raises MemoryError."""

from libc.stdlib cimport calloc, free, malloc, realloc


cdef Py_ssize_t allocations_until_failure = -1


def fail_allocation(Py_ssize_t after):
    """For tests: let `after` allocations succeed and fail the next; -1 fails none. Returns the previous countdown."""
    global allocations_until_failure
    previous = allocations_until_failure
    allocations_until_failure = after
    return previous


cdef int count_allocation() except -1:
    global allocations_until_failure
    if allocations_until_failure >= 0:
        allocations_until_failure -= 1
        if allocations_until_failure < 0:
            raise MemoryError
    return 0


cdef inline void* checked(void* block) except NULL:
    if block == NULL:
        raise MemoryError
    return block


cdef void* allocate(size_t size) except NULL:
    count_allocation()
    return checked(malloc(size or 1))


cdef void* allocate_zeroed(size_t size) except NULL:
    count_allocation()
    return checked(calloc(size or 1, 1))


cdef void* reallocate(void* block, size_t size) except NULL:
    count_allocation()
    return checked(realloc(block, size or 1))


cdef void* shrink(void* block, size_t size) noexcept:
    cdef void* smaller = realloc(block, size or 1)
    return smaller if smaller != NULL else block


cdef void deallocate(void* block) noexcept:
    free(block)
