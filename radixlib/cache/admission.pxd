from radixlib._core.tree cimport Position
from radixlib.cache.core cimport Amounts, Core


# What is free or evictable in a manager.
cdef Amounts available(Core core) noexcept
# What stops being evictable once a lease holds `end`.
cdef Amounts taken_by_holding(Core core, Position end) noexcept

# Raises CapacityError unless `wanted` can be had, with `aside` of what is available left untouched. Then runs the
# policy's callbacks if it will take an eviction. Changes nothing.
cdef int admit(Core core, Amounts wanted, Amounts aside) except -1
# Evicts until `wanted` is free. Raises CapacityError if that has to wait for a write-back, which it starts.
cdef int free_up(Core core, Amounts wanted) except -1
