from libc.stdint cimport uint32_t

from radixlib._core.ids cimport Ids
from radixlib._core.tree cimport Position
from radixlib.cache._cache.layered cimport LayeredCache


cdef struct Found:
    Position kv      # how far the tokens are cached at all
    Position device  # the longest prefix that is usable now
    Position host    # the longest that is usable after a load; the same as `device` if there is no longer one


# For the first `pages` of `tokens`. Changes nothing, and checks none of `tokens.wide` beyond the match.
cdef Found find(LayeredCache cache, object namespace, Ids tokens, Py_ssize_t pages) noexcept
# The longest prefix of `end` that is usable on the device.
cdef Position usable_on_device(LayeredCache cache, Position end) noexcept
# Splits so that both usable prefixes, and one that only lacks window KV, end at framed nodes.
cdef int cut_ends(LayeredCache cache, Found* found) except -1
# After `cut_ends`, and before anything is evicted.
cdef void note_missed_window(LayeredCache cache, const Found* found) noexcept
# Marks the usable prefixes as just used, after `cut_ends`. With `credit`, by one more request.
cdef void refresh(LayeredCache cache, const Found* found, object namespace, const uint32_t* words, Py_ssize_t pages,
                  bint credit) noexcept
