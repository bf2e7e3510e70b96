# Every native allocation goes through these, so that a test can make any one of them fail.

cdef void* allocate(size_t size) except NULL
cdef void* allocate_zeroed(size_t size) except NULL
# On failure the old block is left as it was.
cdef void* reallocate(void* block, size_t size) except NULL
# Gives back the end of a block where it can; the result holds at least `size` bytes.
cdef void* shrink(void* block, size_t size) noexcept
cdef void deallocate(void* block) noexcept
# Raises the failure that a test asked for. For allocations that another library makes.
cdef int count_allocation() except -1
