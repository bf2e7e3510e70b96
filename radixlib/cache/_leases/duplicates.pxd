from libc.stdint cimport uint32_t

from radixlib._core.spans cimport Span
from radixlib._core.tree cimport NodeId
from radixlib.cache._cache.insert cimport Differences
from radixlib.cache._cache.layered cimport Amounts, LayeredCache
from radixlib.cache._store.slot_pool cimport SlotPool


# A stable lease's own slots for pages that the tree has too, as pairs of a position and a slot, in order.
cdef struct Copies:
    Span pages
    Span window_pages


# `row` has a lease's slots from position `base` on, and `kept` the tree's. Where they differ, the lease either takes
# the tree's and lists the position (unless `positions` is NULL), or adds its own to `pairs`, which must have room.
cdef void swap_duplicates(uint32_t* row, const uint32_t* kept, Differences differences, SlotPool pool,
                          uint32_t* positions, Py_ssize_t base) noexcept
cdef void keep_duplicates(const uint32_t* row, const uint32_t* kept, Differences differences, Span* pairs,
                          Py_ssize_t base) noexcept
# Frees those at positions below `before`.
cdef void free_copies(Span* pairs, SlotPool pool, Py_ssize_t before) noexcept

# Where only this lease holds the path to `end`, the tree can take the lease's copies and free its own slots.
# The first says how many that frees and changes no result; the second then cannot fail.
cdef Amounts prepare_handover(LayeredCache cache, NodeId end, const Copies* copies) except *
cdef void hand_over(LayeredCache cache, NodeId end, Copies* copies, Amounts amounts) noexcept
