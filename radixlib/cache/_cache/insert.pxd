from libc.stdint cimport int64_t, uint32_t, uint64_t

from radixlib._core.tree cimport NodeId, Position
from radixlib.cache._cache.layered cimport LayeredCache


# The pages in [first, end) include all `count` at which two rows of slots differ.
cdef struct Differences:
    Py_ssize_t first
    Py_ssize_t end
    Py_ssize_t count


cdef struct Insertion:
    # What the caller offers
    NodeId start
    const uint32_t* words
    const uint64_t* wide          # unless NULL, the tokens are these unchecked ids, and `words` is only scratch space
    const uint32_t* slots
    Py_ssize_t pages
    const uint32_t* window_slots  # for the last `window_pages`
    Py_ssize_t window_pages
    int64_t state                 # or NO_STATE
    int64_t priority
    Py_ssize_t spare_pages        # that may well be merged into a new leaf later

    # What `locate` and `compare` find
    Py_ssize_t base               # the depth of `start`
    Position reached              # where the tree stops having these tokens
    Position on_device
    Py_ssize_t cached_pages       # of those offered
    int64_t cached_state          # at the end of the tokens, or NO_STATE
    Differences duplicates
    Differences window_duplicates


# An insert is these three in turn. Only the last changes anything, and it fails only before it does.
cdef int locate(LayeredCache cache, object namespace, Insertion* insertion) except -1
# Fills in the slots that the cache will have for the first `cached_pages` and for the last `window_pages`.
cdef void compare(LayeredCache cache, Insertion* insertion, uint32_t* slots, uint32_t* window_slots) noexcept
cdef NodeId apply(LayeredCache cache, object namespace, const Insertion* insertion) except -1
