from radixlib._core.tree cimport Position
from radixlib.cache._cache.layered cimport Amounts, LayeredCache


# What is free or evictable in a manager.
cdef Amounts available(LayeredCache cache) noexcept
# What stops being evictable once a lease holds `end`.
cdef Amounts taken_by_holding(LayeredCache cache, Position end) noexcept

# Raises ValueError if a lease may not have room for so many tokens.
cdef int check_room(Py_ssize_t room) except -1
# Whether `wanted` can be had, with `aside` of what is available left untouched.
cdef bint fits(LayeredCache cache, Amounts wanted, Amounts aside) noexcept
# Raises CapacityError unless it fits. Then runs the policy's callbacks if it will take an eviction. Changes nothing.
cdef int admit(LayeredCache cache, Amounts wanted, Amounts aside) except -1
# Evicts until `wanted` is free. Raises CapacityError if that has to wait for a write-back, which it starts.
cdef int free_up(LayeredCache cache, Amounts wanted) except -1


cdef inline Amounts less(Amounts a, Amounts b) noexcept:
    return Amounts(a.pages - b.pages, a.window_pages - b.window_pages, a.states - b.states)
